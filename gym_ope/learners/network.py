"""Residual networks that train side by side. Import this module only when one is needed."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d, layer_norm, silu

from gym_ope.batches import Array
from gym_ope.learners.designs import Design
from gym_ope.parallel import count_workers, spread, torch_threads
from gym_ope.progress import track

_WARM_UP = 0.05  # the share of the updates over which the rate rises; it then falls to 0
_SMALLEST_MAP, _IMAGE_FEATURES = 5, 64
_ROUND, _PATIENCE = 10, 5  # updates between scores, and scores without progress
_NARROW = 64  # units, up to which neither more threads nor fewer bits save time
_TRAITS = 4
_FURTHEST = 20  # standard deviations, at which inputs are clipped
_CHUNK = 1024  # rows whose activations stay in the processor's cache
_MOMENTUM, _MEMORY = 0.9, 0.99
_WIDEST = 600  # inputs, beyond which the rotation costs more than it saves
_LONGEST_MOVE = 2.0
_TRACKED, _REFRESHED = 4, 100  # updates between looks at the gradients, and between new bases


class Ensemble:
    """`count` networks with a linear path beside each. They start at 0 everywhere.

    With the (channels, height, width) of an `image`, convolutions add its features to the inputs.
    With `items`, their number and that of the rows, the last input numbers an item. It stands for
    a few traits, which are learned under a standard normal prior.
    """

    def __init__(
        self,
        count: int,
        sizes: tuple[int, int],
        design: Design,
        device: str,
        seed: int,
        image: tuple[int, ...] | None = None,
        items: tuple[int, int] = (0, 1),
    ) -> None:
        self.count, self.design, self.device = count, design, checked_device(device)
        self._members = np.arange(count)  # of the whole ensemble
        self.rng = rng = np.random.default_rng(seed)
        (n_inputs, n_outputs), width = sizes, design.width

        def drawn(fan_in: int, fan_out: int, gain: float) -> Tensor:
            values = rng.normal(0, gain / np.sqrt(fan_in), (count, fan_in, fan_out))
            return self.tensor(values).requires_grad_()

        self._filters: list[tuple[Tensor, int]] = []
        channels, *sides = image or (0, 0)
        while max(sides) > _SMALLEST_MAP:
            stride, more = (4 if max(sides) >= 64 else 2), 32 if self._filters else 16
            self._filters.append((drawn(channels * (stride + 2) ** 2, more, 2.0), stride))
            channels, sides = more, [max(side // stride, 1) for side in sides]
        self._summary = [drawn(channels * math.prod(sides), _IMAGE_FEATURES, 1.0)] if image else []
        n_inputs += _IMAGE_FEATURES * len(self._summary)
        self._traits = [drawn(1, items[0] * _TRAITS, 0.1)] if items[0] else []
        self._n_rows, n_inputs = items[1], n_inputs + (_TRAITS - 1) * len(self._traits)
        units, gain = (2 * width, 0.3) if design.is_sparse else (width, 0.5)
        self._first = drawn(n_inputs, units, gain), drawn(1, units, 0.3)
        self._hidden = [
            (drawn(width, width, 0.5), drawn(1, width, 0.1)) for _ in range(design.depth - 1)
        ]
        self._last, self._linear = drawn(width, n_outputs, 0), drawn(n_inputs, n_outputs, 0)
        self.levels = drawn(1, n_outputs, 0)
        hidden = (part for layer in self._hidden for part in layer)
        seeing = [*(weights for weights, _ in self._filters), *self._summary, *self._traits]
        self.weights = [*self._first, *hidden, *seeing, self._last, self._linear, self.levels]
        self.input_sizes = self.tensor(np.ones((n_inputs, 1)))
        self._precision = _precision(self.device.type) if width > _NARROW else torch.float32

    def tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(np.require(values, np.float32, ["C", "W"])).to(self.device)

    def batches(self, training_rows: Sequence[Array]) -> Tensor:
        """(count, batch) random rows, each network's from its own `training_rows`."""
        rows = [own[self.rng.integers(len(own), size=self.design.batch)] for own in training_rows]
        return torch.from_numpy(np.array(rows)[self._members]).to(self.device)

    def look(self, images: Tensor) -> Tensor:
        """(networks, rows, channels, height, width) to (networks, rows, features)."""
        maps = images.transpose(0, 1).flatten(1, 2)
        for weights, stride in self._filters:
            kernels = weights.mT.reshape(-1, maps.shape[1] // self.count, stride + 2, stride + 2)
            maps = silu(conv2d(maps, kernels, None, stride, 1, groups=self.count))
        flat = maps.reshape(len(maps), self.count, -1).transpose(0, 1)
        return layer_norm(flat @ self._summary[0], (_IMAGE_FEATURES,))

    def forward(self, inputs: Tensor) -> Tensor:
        """(networks, rows, inputs) to (networks, rows, outputs)."""
        kind = self._precision
        for traits in self._traits:
            places = inputs[..., -1:].long() * _TRAITS + torch.arange(_TRAITS, device=self.device)
            found = traits[:, 0].gather(1, places.flatten(1)).view_as(places)
            inputs = torch.cat([inputs[..., :-1], found], dim=2)
        inputs = inputs.clamp(-_FURTHEST, _FURTHEST)
        values = torch.baddbmm(self._first[1], inputs, self._first[0]).to(kind)
        values = torch.mul(*values.chunk(2, dim=2)) if self.design.is_sparse else silu(values)
        for weights, biases in self._hidden:
            normed = values if self.design.is_sparse else layer_norm(values, values.shape[2:])
            values = values + silu(torch.baddbmm(biases.to(kind), normed, weights.to(kind)))
        curved = (values @ self._last.to(kind)).float()
        return curved + torch.baddbmm(self.levels, inputs, self._linear)

    def fit(
        self, loss: Callable[[], Tensor], description: str, score: Callable[[], float] | None = None
    ) -> None:
        """`loss()` sums each network's mean loss on a fresh batch.

        With a held-out `score`, training stops once that stops falling, and the best is kept.
        """
        design, scores, best = self.design, [], self.weights
        optimiser = Soap(self.weights, None if design.is_sparse else self._precision)
        torch_threads(all_cores=design.width > _NARROW or bool(self._filters))
        with torch.enable_grad():
            for update in track(range(design.updates), description):
                if score is not None and update % _ROUND == 0:
                    scores.append(score())
                    if scores[-1] <= min(scores):
                        best = [each.detach().clone() for each in self.weights]
                    elif len(scores) - np.argmin(scores) > _PATIENCE:
                        break
                prior = sum(each.square().sum() / (2 * self._n_rows) for each in self._traits)
                gradients = torch.autograd.grad(loss() + prior, self.weights)
                done = (update + 0.5) / design.updates
                if design.is_sparse:
                    self._penalise(gradients, design.lasso * min(4 * done, 1))
                rate = design.rate * min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
                optimiser.step(gradients, rate, design.decay)
        for weights, kept in zip(self.weights, best, strict=True):
            weights.data = kept.data

    def fit_apart(self, loss: Callable[[Self], Tensor], description: str) -> None:
        """`fit` with `loss(networks)`. Each worker takes some, which train as they would here."""
        count = min(count_workers(), self.count) if self.device.type == "cpu" else 1
        if count == 1:
            return self.fit(partial(loss, self), description)
        train = partial(self._fit_some, loss, description)
        parts = spread(train, np.array_split(self._members, count))
        for weights, *shares in zip(self.weights, *parts, strict=True):
            weights.data = torch.cat(shares)

    def _fit_some(
        self, loss: Callable[[Self], Tensor], description: str, members: Array
    ) -> list[Tensor]:
        some = deepcopy(self)
        some.count, some._members = len(members), members
        for weights in some.weights:
            weights.data = weights.data[members]
        some.fit(partial(loss, some), description)
        return [weights.data for weights in some.weights]

    @torch.no_grad()
    def __call__(self, inputs: Array, members: Array) -> Array:
        """Member 0 is the networks' mean, and member m is network m - 1 alone."""
        torch_threads(all_cores=False)
        results = np.empty((len(inputs), self.levels.shape[2]))
        for first in range(0, len(inputs), _CHUNK):
            own = members[first : first + _CHUNK] * (self.count > 1)
            if len(rows := first + np.flatnonzero(own == 0)):
                copies = self.tensor(inputs[rows]).expand(self.count, -1, -1)
                results[rows] = self.forward(copies).mean(dim=0).cpu().numpy()
        # Each network takes its own rows, which are padded to one length.
        shares = [np.flatnonzero(members == 1 + place) for place in range(self.count)]
        longest = max(map(len, shares)) * (self.count > 1)
        padded = np.array([np.resize(share, longest) for share in shares])
        for first in range(0, longest, _CHUNK):
            rows = padded[:, first : first + _CHUNK]
            outputs = self.forward(self.tensor(inputs[rows])).cpu().numpy()
            for share, places, found in zip(shares, rows, outputs, strict=True):
                if len(share):
                    results[places] = found
        return results

    @torch.no_grad()
    def _penalise(self, gradients: Sequence[Tensor], lasso: float) -> None:
        """Each input's weights as a group, and each linear weight alone.

        A rare flag has little gradient, and its linear weight is penalised as little.
        """
        first, linear = self._first[0], self._linear
        sizes = first.norm(dim=2, keepdim=True).add_(1e-3), linear.abs().add_(1e-3)
        gradients[0].addcdiv_(first, sizes[0], value=lasso)
        gradients[-2].addcdiv_(linear * self.input_sizes, sizes[1], value=lasso)


def checked_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(
            f'torch cannot use device={name!r} here ({error}). Use device="cpu", or install a '
            "build of torch for that device."
        ) from error


@cache
def _precision(device: str) -> torch.dtype:
    """bfloat16 where the hardware multiplies it."""
    if device == "cpu":
        from llvmlite.binding import get_host_cpu_features

        is_native = get_host_cpu_features().get("avx512bf16", False)
    else:
        is_native = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_native else torch.float32


class Soap:
    """Updates (members, inputs, outputs) `weights`, which decay. A bias has one input.

    Correlated inputs slow Adam down, and the rotation undoes that correlation. It is made in
    `precision`; with None there is none, which leaves AdamW.
    """

    def __init__(self, weights: Sequence[Tensor], precision: torch.dtype | None) -> None:
        self._weights, self._precision, self._count = weights, precision, 0
        self._means = [torch.zeros_like(each) for each in weights]
        self._squares = [torch.zeros_like(each) for each in weights]
        self._grams = {
            place: each.new_zeros(len(each), each.shape[1], each.shape[1])
            for place, each in enumerate(weights)
            if 1 < each.shape[1] <= _WIDEST and precision is not None
        }
        self._bases: dict[int, Tensor] = {}

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], rate: float, decay: float) -> None:
        self._count += 1
        size = rate * (1 - _MEMORY**self._count) ** 0.5 / (1 - _MOMENTUM**self._count)
        for place, (weights, gradient) in enumerate(zip(self._weights, gradients, strict=True)):
            if is_matrix := place in self._grams:
                gradient = self._rotated(place, gradient.to(self._precision))
            mean = self._means[place].lerp_(gradient, 1 - _MOMENTUM)
            square = self._squares[place].lerp_(gradient * gradient, 1 - _MEMORY)
            # A new basis can bring momentum to a direction that has had no gradient.
            move = square.add(1e-24).rsqrt_().mul_(mean).clamp_(-_LONGEST_MOVE, _LONGEST_MOVE)
            if is_matrix:
                move = (self._bases[place] @ move.to(self._precision)).float()
            if weights.shape[1] > 1:
                weights.mul_(1 - rate * decay)
            weights.sub_(move, alpha=size)

    def _rotated(self, place: int, gradient: Tensor) -> Tensor:
        count, gram = self._count, self._grams[place]
        if count % _TRACKED == 0 or count < _REFRESHED // _TRACKED:
            gram.lerp_((gradient @ gradient.mT).float(), 0.1)
        if count % _REFRESHED == 0 or (count < _REFRESHED and count.bit_count() == 1):
            level = gram.diagonal(dim1=1, dim2=2).mean(dim=1)[:, None, None] + 1e-30
            # Uneven, so that unused inputs leave no equal eigenvalues for the solver to fail on.
            jitter = torch.linspace(1e-5, 1e-4, gram.shape[1], device=gram.device).diag()
            # NumPy's solver, since the result of torch's depends on its number of threads.
            vectors = np.linalg.eigh((gram / level + jitter).cpu().numpy())[1]
            basis = torch.from_numpy(vectors).to(gram.device)
            if place in self._bases:
                self._means[place] = basis.mT @ (self._bases[place].float() @ self._means[place])
            self._bases[place] = basis.to(self._precision)
        return (self._bases[place].mT @ gradient).float()
