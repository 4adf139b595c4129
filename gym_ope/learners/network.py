"""Residual networks that train side by side. Import this module only when one is needed."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import cache, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, layer_norm, pad, silu

from gym_ope.batches import Array
from gym_ope.learners.designs import Design
from gym_ope.parallel import count_workers, spread, torch_threads
from gym_ope.progress import track

_WARM_UP = 0.05  # the share of the updates over which the rate rises; it then falls to 0
_SMALLEST_MAP, _IMAGE_FEATURES = 5, 64
_ROUND, _PATIENCE = 10, 5  # updates between scores, and scores without progress
_NARROW = 64  # units, up to which neither more threads nor fewer bits save time
_EMBEDDING = 4  # numbers for each item
_FURTHEST = 20  # standard deviations, at which inputs are clipped
_CHUNK = 1024  # rows whose activations stay in the processor's cache
_MOMENTUM, _MEMORY = 0.9, 0.99
_WIDEST = 600  # inputs, beyond which the rotation costs more than it saves
_LONGEST_MOVE = 2.0
_TRACKED, _REFRESHED = 4, 100  # updates between looks at the gradients, and between new bases


class Ensemble(nn.Module):
    """`count` networks with a linear path beside each. They start at 0 everywhere.

    Weights are (networks, inputs, outputs) and biases (networks, 1, outputs), so that one batched
    product serves them all. With the (channels, height, width) of an `image`, convolutions add its
    features to the inputs. With `items`, their number and that of the rows, the last input numbers
    an item. It stands for an embedding, which is learned under a standard normal prior.
    """

    input_sizes: Tensor

    @torch.inference_mode(False)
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
        super().__init__()
        self.count, self.design, self.device = count, design, checked_device(device)
        self.rng = rng = np.random.default_rng(seed)
        self._share: slice | None = None  # the networks that a worker trains
        (n_inputs, n_outputs), width, (n_items, self._n_rows) = sizes, design.width, items

        def drawn(fan_in: int, fan_out: int, gain: float) -> nn.Parameter:
            values = rng.normal(0, gain / np.sqrt(fan_in), (count, fan_in, fan_out))
            return nn.Parameter(self.tensor(values))

        self.filters, self._strides = nn.ParameterList(), list[int]()
        channels, *sides = image or (0, 0)
        while max(sides) > _SMALLEST_MAP:
            stride, more = (4 if max(sides) >= 64 else 2), 32 if self._strides else 16
            self.filters.append(drawn(channels * (stride + 2) ** 2, more, 2.0))
            self._strides.append(stride)
            channels, sides = more, [max(side // stride, 1) for side in sides]
        if image:
            self.summary = drawn(channels * math.prod(sides), _IMAGE_FEATURES, 1.0)
            n_inputs += _IMAGE_FEATURES
        self.embedding = drawn(1, n_items * _EMBEDDING, 0.1) if n_items else None
        n_inputs += (_EMBEDDING - 1) * bool(n_items)
        units, gain = (2 * width, 0.3) if design.is_sparse else (width, 0.5)
        self.first, self.first_bias = drawn(n_inputs, units, gain), drawn(1, units, 0.3)
        self.hidden = nn.ModuleList(
            _Residual(drawn(width, width, 0.5), drawn(1, width, 0.1), not design.is_sparse)
            for _ in range(design.depth - 1)
        )
        self.last, self.linear = drawn(width, n_outputs, 0), drawn(n_inputs, n_outputs, 0)
        self.bias = drawn(1, n_outputs, 0)
        self.register_buffer("input_sizes", self.tensor(np.ones((n_inputs, 1))))
        self._is_large = width > _NARROW or bool(image)
        self._precision = _precision(self.device.type) if width > _NARROW else torch.float32

    def tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(np.require(values, np.float32, ["C", "W"])).to(self.device)

    def batches(self, training_rows: Sequence[Array]) -> Tensor:
        """(networks, batch) random rows, each network's from its own `training_rows`."""
        rows = [own[self.rng.integers(len(own), size=self.design.batch)] for own in training_rows]
        return self._own(torch.from_numpy(np.array(rows))).to(self.device)

    def look(self, images: Tensor) -> Tensor:
        """(networks, rows, channels, height, width) to (networks, rows, features)."""
        maps = images.transpose(0, 1).flatten(1, 2)
        for weights, stride in zip(self.filters, self._strides, strict=True):
            kernels = weights.mT.reshape(-1, maps.shape[1] // self.count, stride + 2, stride + 2)
            maps = silu(conv2d(maps, kernels, None, stride, 1, groups=self.count))
        flat = maps.reshape(len(maps), self.count, -1).transpose(0, 1)
        return layer_norm(flat @ self.summary, (_IMAGE_FEATURES,))

    def forward(self, inputs: Tensor) -> Tensor:
        """(networks, rows, inputs) to (networks, rows, outputs)."""
        own, dtype = self._own, self._precision
        if self.embedding is not None:
            offsets = torch.arange(_EMBEDDING, device=self.device)
            places = inputs[..., -1:].long() * _EMBEDDING + offsets
            found = own(self.embedding)[:, 0].gather(1, places.flatten(1)).view_as(places)
            inputs = torch.cat([inputs[..., :-1], found], dim=2)
        inputs = inputs.clamp(-_FURTHEST, _FURTHEST)
        values = torch.baddbmm(own(self.first_bias), inputs, own(self.first)).to(dtype)
        values = torch.mul(*values.chunk(2, dim=2)) if self.design.is_sparse else silu(values)
        for layer in self.hidden:
            values = layer(values)
        curved = (values @ own(self.last).to(dtype)).float()
        if (share := self._share) is not None:  # See `_fit_share`.
            inputs = pad(inputs, (0, 0, 0, 0, share.start, self.count - share.stop))
        return curved + own(torch.baddbmm(self.bias, inputs, self.linear))

    def _own(self, by_network: Tensor) -> Tensor:
        return by_network if self._share is None else by_network[self._share]

    @contextmanager
    def mode(self, *, training: bool) -> Iterator[None]:
        """Gradients only in `training`, and no autocast, whatever the caller has set."""
        kind = self.device.type
        is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        uncast = torch.autocast(kind, enabled=False) if is_cast else nullcontext()
        with torch.inference_mode(not training), uncast:
            yield

    def fit(
        self, loss: Callable[[], Tensor], description: str, score: Callable[[], float] | None = None
    ) -> None:
        """`loss()` sums each network's mean loss on a fresh batch.

        With a held-out `score`, training stops once that stops falling, and the best is kept.
        """
        design, parameters, scores, best = self.design, list(self.parameters()), [], None
        rotation = None if design.is_sparse else self._precision
        optimiser = Soap(parameters, design.rate, design.decay, rotation)
        torch_threads(all_cores=self._is_large and self._share is None)
        with self.mode(training=True):
            for update in track(range(design.updates), description):
                if score is not None and update % _ROUND == 0:
                    scores.append(score())
                    if scores[-1] <= min(scores):
                        best = {name: each.clone() for name, each in self.state_dict().items()}
                    elif len(scores) - np.argmin(scores) > _PATIENCE:
                        break
                total = loss()
                if self.embedding is not None:
                    total = total + self.embedding.square().sum() / (2 * self._n_rows)
                gradients = torch.autograd.grad(total, parameters)
                for weights, gradient in zip(parameters, gradients, strict=True):
                    weights.grad = gradient
                done = (update + 0.5) / design.updates
                if design.is_sparse:
                    self._add_lasso(design.lasso * min(4 * done, 1))
                schedule = min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
                optimiser.param_groups[0]["lr"] = design.rate * schedule
                optimiser.step()
            self.zero_grad()
            if best is not None:
                self.load_state_dict(best)

    def fit_apart(self, loss: Callable[[Self], Tensor], description: str) -> None:
        """`fit` with `loss(networks)`. Each worker takes some, which train as they would here.

        Rounding depends on the number of threads, so networks that would use several stay here.
        """
        torch_threads(all_cores=self._is_large)
        is_threaded = self._is_large and torch.get_num_threads() > 1
        count = min(count_workers(), self.count)
        if count == 1 or is_threaded or self.device.type != "cpu":
            return self.fit(partial(loss, self), description)
        shares = [slice(own[0], own[-1] + 1) for own in np.array_split(range(self.count), count)]
        parts = list(spread(partial(self._fit_share, loss, description), shares))
        for name, weights in self.named_parameters():
            weights.detach().copy_(torch.cat([part[name] for part in parts]))

    @torch.inference_mode(False)
    def _fit_share(
        self, loss: Callable[[Self], Tensor], description: str, share: slice
    ) -> dict[str, Tensor]:
        """The trained weights of a `share` of the networks.

        How BLAS rounds a product depends on how its matrices are aligned in memory, and training
        amplifies that. The hidden layers' sizes keep them aligned. In all other weights, and in
        the linear path's product, each network keeps its place and the others' places stand idle.
        """
        some = deepcopy(self)
        some._share = share
        for weights in some.hidden.parameters():
            weights.data = weights.data[share].clone()
        some.fit(partial(loss, some), description)
        return {
            name: weights.data if name.startswith("hidden") else weights.data[share]
            for name, weights in some.named_parameters()
        }

    def predict(self, inputs: Array, members: Array) -> Array:
        """(N, outputs). Member 0 is the networks' mean, and member m is network m - 1 alone."""
        torch_threads(all_cores=False)
        results, members = np.empty((len(inputs), self.bias.shape[2])), members * (self.count > 1)
        with self.mode(training=False):
            for first in range(0, len(inputs), _CHUNK):
                if len(rows := first + np.flatnonzero(members[first : first + _CHUNK] == 0)):
                    copies = self.tensor(inputs[rows]).expand(self.count, -1, -1)
                    results[rows] = self(copies).mean(dim=0).cpu().numpy()
            if not members.any():
                return results
            # Each network takes its own rows, which are repeated up to one length.
            counts = np.bincount(members, minlength=1 + self.count)
            starts, lengths = counts.cumsum()[:-1, None], counts[1:, None]
            places = starts + np.arange(lengths.max()) % np.maximum(lengths, 1)
            padded = members.argsort(kind="stable").take(places, mode="clip")
            for first in range(0, padded.shape[1], _CHUNK):
                rows, asked = padded[:, first : first + _CHUNK], counts[1:] > 0
                outputs = self(self.tensor(inputs.take(rows, axis=0))).cpu().numpy()
                results[rows[asked]] = outputs[asked]
        return results

    @torch.no_grad()
    def _add_lasso(self, lasso: float) -> None:
        """Adds `lasso * w / |w|`, the penalty's gradient. In the first layer, w is all of an
        input's weights; in the linear path it is each weight alone.

        A rare flag has little gradient, and its linear weight is penalised as little.
        """
        first, linear = self.first, self.linear
        assert first.grad is not None
        assert linear.grad is not None
        first.grad.addcdiv_(first, first.norm(dim=2, keepdim=True).add_(1e-3), value=lasso)
        linear.grad.addcdiv_(linear * self.input_sizes, linear.abs().add_(1e-3), value=lasso)


class _Residual(nn.Module):
    """`x + silu(x W + b)`, where the inner x may be normalised."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter, normalises: bool) -> None:
        super().__init__()
        self.weight, self.bias, self._normalises = weight, bias, normalises

    def forward(self, x: Tensor) -> Tensor:
        inner = layer_norm(x, x.shape[2:]) if self._normalises else x
        return x + silu(torch.baddbmm(self.bias.to(x.dtype), inner, self.weight.to(x.dtype)))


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


class Soap(torch.optim.Optimizer):
    """One-sided SOAP: AdamW in the eigenbasis of a running mean of `G G'`, for gradients G.

    Weights are (networks, inputs, outputs), and a bias has one input and no decay. Correlated
    inputs slow Adam down, and the rotation undoes that correlation. It is made in `precision`;
    with None there is none, which leaves AdamW. SOAP is from Vyas et al., arXiv:2409.11321.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        weight_decay: float,
        precision: torch.dtype | None,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "precision": precision})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The inherited one imports torch's compiler, which takes longer than a small fit."""
        self.param_groups.append(self.defaults | param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            for weights in group["params"]:
                if weights.grad is not None:
                    self._update(weights, weights.grad, group)
        return loss

    def _update(self, weights: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, precision, n_inputs = self.state[weights], group["precision"], weights.shape[1]
        if not state:
            state.update(step=0, mean=torch.zeros_like(weights), square=torch.zeros_like(weights))
            if 1 < n_inputs <= _WIDEST and precision is not None:
                state["gram"] = weights.new_zeros(len(weights), n_inputs, n_inputs)
        state["step"] = count = state["step"] + 1
        if "gram" in state:
            gradient = _rotated(gradient.to(precision), state)
        mean = state["mean"].lerp_(gradient, 1 - _MOMENTUM)
        square = state["square"].lerp_(gradient * gradient, 1 - _MEMORY)
        # A new basis can bring momentum to a direction that has had no gradient.
        move = square.add(1e-24).rsqrt_().mul_(mean).clamp_(-_LONGEST_MOVE, _LONGEST_MOVE)
        if "gram" in state:
            move = (state["basis"].to(precision) @ move.to(precision)).float()
        if n_inputs > 1:
            weights.mul_(1 - group["lr"] * group["weight_decay"])
        unbiased_rate = group["lr"] * (1 - _MEMORY**count) ** 0.5 / (1 - _MOMENTUM**count)
        weights.sub_(move, alpha=unbiased_rate)


def _rotated(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    """The gradient in the eigenbasis, which is renewed at powers of 2 and then regularly."""
    count, gram = state["step"], state["gram"]
    if count % _TRACKED == 0 or count < _REFRESHED // _TRACKED:
        gram.lerp_((gradient @ gradient.mT).float(), 0.1)
    if count % _REFRESHED == 0 or (count < _REFRESHED and count.bit_count() == 1):
        level = gram.diagonal(dim1=1, dim2=2).mean(dim=1)[:, None, None] + 1e-30
        # Uneven, so that unused inputs leave no equal eigenvalues for the solver to fail on.
        jitter = torch.linspace(1e-5, 1e-4, gram.shape[1], dtype=gram.dtype, device=gram.device)
        # NumPy's solver, since the result of torch's depends on its number of threads.
        vectors = np.linalg.eigh((gram / level + jitter.diag()).cpu().numpy())[1]
        basis = torch.from_numpy(vectors).to(gram.device)
        if "basis" in state:
            state["mean"] = basis.mT @ (state["basis"].float() @ state["mean"])
        state["basis"] = basis.to(gradient.dtype)
    rotated: Tensor = state["basis"].to(gradient.dtype).mT @ gradient
    return rotated.float()
