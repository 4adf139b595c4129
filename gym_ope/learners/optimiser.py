"""Adam in the eigenbasis of each layer's gradients: one-sided SOAP."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_MOMENTUM, _MEMORY = 0.9, 0.99
_WIDEST = 600  # inputs, beyond which the rotation costs more than it saves
_LONGEST_MOVE = 2.0
_TRACKED, _REFRESHED = 4, 100  # updates between looks at the gradients, and between new bases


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
