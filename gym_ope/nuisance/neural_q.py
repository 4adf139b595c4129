"""Fitted Q evaluation by a network. Import this module only when one is needed."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from gym_ope.batches import Array, chunks, leaf_spaces, leaves, some_rows, take
from gym_ope.learners.cross_fitting import Split
from gym_ope.learners.designs import value_design
from gym_ope.learners.encoder import WIDEST, Encoder
from gym_ope.learners.network import Ensemble
from gym_ope.nuisance.features import narrow_encoder, telling_columns, time_basis
from gym_ope.nuisance.values import Fitted, empty_control

if TYPE_CHECKING:
    from gym_ope.nuisance.problem import Problem

_DRAWS = 8  # of a random target's actions, at each point
_TIME_SCALES = 6
_STEPS_A_ROW = 4
_SMALLEST_IMAGE = 8  # pixels a side


class Observations:
    """The log's points as a network reads them: encoded numbers, and perhaps an image."""

    def __init__(self, problem: Problem) -> None:
        log, data = problem.log, problem.data
        arrays, kinds = leaves(log.points), list(leaf_spaces(data.observation_space))
        self.images: Array | None = None
        if places := [place for place, leaf in enumerate(arrays) if _is_image(leaf)]:
            images, _ = arrays.pop(places[0]), kinds.pop(places[0])
            images = images if images.ndim == 4 else images[:, None]
            self.images = np.moveaxis(images, 3, 1) if images.shape[3] < images.shape[1] else images
            sample = self.images[:: len(images) // 256 + 1].astype(np.float32)
            self._background = sample.mean(axis=0)
            self._contrast = float((sample - self._background).std()) or 1.0
        count = len(problem.context.steps)
        columns = [np.zeros((count, 0))]
        if arrays:
            sample = take(tuple(arrays), some_rows(count, 10_000, log.rng("encoder")))
            screen = None if places else partial(telling_columns, log)
            columns.append(
                Encoder(sample, spaces.Tuple(kinds), screen=screen).encode(tuple(arrays))
            )
        if problem.policy.uses_memory or problem.remembered is not None:
            columns.append(problem.state_inputs(np.arange(count))[:, log.encoder.width :])
        if problem.policy.uses_step:
            columns.append(4 * problem.context.steps[:, None] / data.horizon - 2)
        self.numbers = np.hstack(columns, dtype=np.float32)

    def __call__(self, networks: Ensemble, points: Array) -> Tensor:
        """The inputs for (networks, rows) points."""
        numbers = networks.tensor(self.numbers[points])
        if self.images is None:
            return numbers
        pixels = networks.tensor((self.images[points] - self._background) / self._contrast)
        return torch.cat([numbers, networks.look(pixels)], dim=2)


class NeuralQ(Fitted):
    """`Q_t(s, a) = sum_j b_j(t) f_j(s, a)`, where each b_j rises from 0 at the horizon.

    One network f serves all steps, and descends the squared temporal difference. A logged row
    trains every step, unless the target reads the step or has memory.
    """

    def __init__(self, problem: Problem, split: Split) -> None:
        log, data = problem.log, problem.data
        self._problem, self._split, self._observations = problem, split, Observations(problem)
        images = self._observations.images
        self.name = "a neural network" if images is None else "a convolutional network"
        self._encode = narrow_encoder(data.actions, data.action_space, log.rng("actions")).encode
        rng, target = log.rng("neural q"), problem.target_at_points
        self._wanted = np.stack([target.sample(rng) for _ in range(_DRAWS)])
        if (self._wanted == self._wanted[0]).all():
            self._wanted = self._wanted[:1]
        # Each curve is scaled to the discounted steps that it spans, and the network to rewards.
        curves = time_basis(log, np.arange(data.horizon + 1), _TIME_SCALES)
        spans = np.geomspace(1, log.discounts.sum(), curves.shape[1])
        self._mean = float(data.rewards.mean()) * np.r_[np.cumsum(log.discounts)[::-1], 0]
        size = max(log.returns.deviation, float(np.abs(data.rewards).mean() * spans[-1]) / 4)
        self._scale = size or 1.0
        self._curves = curves * np.sqrt(spans / spans.sum())
        width = self._observations.numbers.shape[1] + self._encode(data.actions[:1]).shape[1]
        design = value_design(data.n_steps, spans[-1], images is not None, log.training)
        self._networks = Ensemble(
            split.training.shape[1],
            (width, curves.shape[1]),
            design,
            log.training.device,
            log.seed,
            None if images is None else images.shape[1:],
        )
        self._train()
        self._score()

    def action_values(self, rows: Array, actions: Array) -> Array:
        """Q for one action at each logged row, by the network that has not seen its episode."""
        data = self._problem.data
        found = self._held_out(rows, data.episodes[rows], data.steps[rows], actions[None])
        return found.ravel()

    def _outputs(self, seen: Tensor, actions: Array) -> Tensor:
        """f, as (networks, rows, curves), for observations and actions by network and row."""
        encoded = self._encode(actions.reshape(-1, *actions.shape[2:]))
        own = self._networks.tensor(encoded).unflatten(0, actions.shape[:2])
        outputs: Tensor = self._networks(torch.cat([own, seen], dim=2))
        return outputs

    def _train(self) -> None:
        log, data, policy = self._problem.log, self._problem.data, self._problem.policy
        networks, rng, tensor = self._networks, self._networks.rng, self._networks.tensor
        training_rows = self._split.take(data.episodes).training_rows()
        # Steps near the horizon, where Q changes fastest, are drawn as often as the rest.
        left = np.r_[np.arange(data.horizon), np.geomspace(1, data.horizon, data.horizon) - 1]

        def loss() -> Tensor:
            rows = networks.batches(training_rows).cpu().numpy()
            steps = data.steps[rows, None]
            if not (policy.uses_step or policy.uses_memory):
                steps = data.horizon - 1 - rng.choice(left, (*rows.shape, _STEPS_A_ROW)).astype(int)
            after = log.successors[rows]
            with torch.no_grad():
                wanted = self._wanted[rng.integers(len(self._wanted)), after]
                outputs = self._outputs(self._observations(networks, after), wanted)
                onward = self._values(outputs.cpu().numpy(), steps + 1)
            targets = data.rewards[rows, None] + log.gamma * (after >= 0)[..., None] * onward
            outputs = self._outputs(self._observations(networks, rows), data.actions[rows])
            guesses = (outputs[:, :, None] * tensor(self._curves[steps])).sum(dim=3)
            train_mask = np.where(
                steps < data.horizon - 1, *(x[rows, None] for x in log.step_masks)
            )
            errors = guesses - tensor((targets - self._mean[steps]) / self._scale)
            return (tensor(train_mask) * errors**2).mean(dim=(1, 2)).sum()

        networks.fit(loss, "Fitting Q")

    def _values(self, outputs: Array, steps: Array) -> Array:
        """(networks, rows, K) values at K steps a row, within the possible range."""
        returns = self._problem.log.returns
        standard = (outputs[:, :, None] * self._curves[steps]).sum(axis=3)
        values = self._mean[steps] + self._scale * standard
        return np.asarray(values.clip(returns.low[steps], returns.high[steps]))

    def _held_out(self, points: Array, episodes: Array, steps: Array, choices: Array) -> Array:
        """(choices, points) values of several choices of actions, by each episode's scorer."""
        networks, found = self._networks, np.empty(choices.shape[:2])
        size = sum(leaf[0].size for leaf in leaves(self._problem.data.observations))
        with networks.mode(training=False):
            for part in chunks(len(points), networks.count * max(size, 1024)):
                seen = self._observations(networks, np.tile(points[part], (networks.count, 1)))
                for own, actions in zip(found, choices[:, part], strict=True):
                    copies = np.broadcast_to(actions, (networks.count, *actions.shape))
                    outputs = self._outputs(seen, copies).cpu().numpy()
                    values = self._values(outputs, steps[None, part, None])
                    own[part] = self._split.own(values[:, :, 0].T, episodes[part])
        return found

    def _score(self) -> None:
        log, data = self._problem.log, self._problem.data
        self.control = q, v, cut = empty_control(log)
        choices = np.concatenate([data.actions[None], self._wanted[:, : data.n_steps]])
        found = self._held_out(np.arange(data.n_steps), data.episodes, data.steps, choices)
        q[:], v[:] = found[0], found[1:].mean(axis=0)
        episodes, points = log.unfinished, log.cut_points
        found = self._held_out(points, episodes, data.lengths[episodes], self._wanted[:, points])
        cut[episodes] = found.mean(axis=0)


def _is_image(leaf: Array) -> bool:
    sides = sorted(leaf.shape[1:])[-2:]
    return leaf.ndim in (3, 4) and leaf[0].size > WIDEST and sides[0] >= _SMALLEST_IMAGE
