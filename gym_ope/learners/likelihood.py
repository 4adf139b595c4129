"""Networks that give each column of a table its own likelihood."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from gym_ope.batches import Array
from gym_ope.learners.designs import Design
from gym_ope.learners.network import Ensemble

_LOW, _HIGH = -6.0, 2.0  # the range of log deviations
_LARGEST_LOGIT = 30.0
_OUTLIER = 20.0  # deviations, beyond which an error does not raise the deviation any faster


class Columns:
    """Fits standardised `numbers` (N, K) and 0/1 `flags` (N, F). NaN is unknown.

    A number is Gaussian with a deviation of its own. Its loss is weighted by that deviation, so
    that rows which are hard to fit are not given up as noise. Flags with the same `entries` are
    one category, and a flag alone is binary. Each network has its own `training_rows`.
    """

    def __init__(
        self,
        inputs: Array,
        numbers: Array,
        flags: Array,
        entries: Array,
        training_rows: Sequence[Array],
        design: Design,
        device: str,
        seed: int,
        n_items: int = 0,
    ) -> None:
        self._width = width = numbers.shape[1]
        sizes = inputs.shape[1], 2 * width + flags.shape[1]
        self._arguments = (
            len(training_rows),
            sizes,
            design,
            device,
            seed,
            None,
            (n_items, len(inputs)),
        )
        self._networks = networks = Ensemble(*self._arguments)
        self._same = entries[:, None] == np.unique(entries)
        self._is_binary = self._same.sum(axis=0) == 1
        same, is_binary = networks.tensor(self._same), networks.tensor(self._is_binary)
        shares = (np.nansum(flags, axis=0) + 0.5) / ((flags == flags).sum(axis=0) + 1)
        priors = np.where(self._same @ self._is_binary, logit(shares), np.log(shares))
        networks.bias.data[:, 0, 2 * width :] = networks.tensor(priors)
        x, y = networks.tensor(inputs), networks.tensor(np.hstack([numbers, flags]))
        count = inputs.shape[1] - bool(n_items)
        networks.input_sizes[:count, 0] = x[:, :count].std(dim=0, correction=0).clamp(0.05, 1)

        def gradients(outputs: Tensor, wanted: Tensor) -> Tensor:
            """The loss's gradient in each output.

            With z = (y - mean) / s, a number's loss is `s * (log s + z^2 / 2)`, the first s held
            fixed. Its slope is -z in the mean, and `s * (1 - z^2)` in log s, which is a sigmoid of
            the output. A flag's cross-entropy has the slope `chance - flag` in its logit.
            """
            means, spreads, logits = outputs.split([width, width, flags.shape[1]], dim=2)
            known, wanted = (wanted == wanted).float(), wanted.nan_to_num()
            sigmoid = torch.sigmoid(1 + spreads / 2)
            inverses = (-_LOW - (_HIGH - _LOW) * sigmoid).exp()
            z = (wanted[..., :width] - means) * inverses * known[..., :width]
            in_log = (known[..., :width] - z.square().clamp(max=_OUTLIER**2)) / inverses
            parts = [-z, in_log * ((_HIGH - _LOW) / 2) * (1 - sigmoid) * sigmoid]
            if flags.shape[1]:
                odds = logits.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT).exp()
                chances = odds / ((odds @ same + is_binary) @ same.T)
                parts.append(chances * known[..., width:] - wanted[..., width:])
            return torch.cat(parts, dim=2)

        def loss(networks: Ensemble) -> Tensor:
            """Linear in the outputs, with those gradients, which spares autograd the likelihood."""
            rows = networks.batches(training_rows)
            outputs: Tensor = networks(_taken(x, rows))
            return (outputs * (gradients(outputs.detach(), _taken(y, rows)) / design.batch)).sum()

        networks.fit_apart(loss, f"Training {design.name}")

    def __call__(self, inputs: Array, members: Array) -> tuple[Array, Array, Array]:
        """The numbers' (N, K) means and deviations, and the flags' (N, F) chances."""
        outputs = self._networks.predict(inputs, members)
        means, spreads, logits = np.split(outputs, [self._width, 2 * self._width], axis=1)
        deviations = np.exp(_LOW + (_HIGH - _LOW) * expit(1 + spreads / 2))
        odds = np.exp(logits.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT))
        return means, deviations, odds / ((odds @ self._same + self._is_binary) @ self._same.T)

    def __getstate__(self) -> dict[str, Any]:
        weights = {name: each.cpu().numpy() for name, each in self._networks.state_dict().items()}
        return vars(self) | {"_networks": weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        networks, weights = Ensemble(*state["_arguments"]), state["_networks"]
        networks.load_state_dict({name: networks.tensor(each) for name, each in weights.items()})
        vars(self).update(state, _networks=networks)


def _taken(table: Tensor, rows: Tensor) -> Tensor:
    return torch.index_select(table, 0, rows.flatten()).reshape(*rows.shape, table.shape[1])
