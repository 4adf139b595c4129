"""How large a network is, how long it trains, and where. Nothing here imports torch."""

from typing import NamedTuple

import numpy as np

_USUAL_INPUTS = 40


class Training(NamedTuple):
    """`effort` multiplies the number of updates."""

    effort: float = 1.0
    device: str = "cpu"


class Design(NamedTuple):
    """A residual network and its schedule.

    With a `lasso` on its inputs, its first layer multiplies pairs of linear terms, so that an
    interaction or a parabola costs few weights.
    """

    name: str
    width: int
    depth: int
    batch: int
    updates: int
    rate: float
    decay: float
    lasso: float = 0.0

    @property
    def is_sparse(self) -> bool:
        return self.lasso > 0


def sparse_design(n_rows: int, training: Training) -> Design:
    """For noisy outcomes, which depend on a few of many columns."""
    updates = training.effort * np.clip(n_rows / 25, 300, 20 * np.sqrt(n_rows) / 3 + 300)
    return Design("small networks", 48, 2, 256, int(updates) + 1, 1e-2, 0.1, 0.25 / np.sqrt(n_rows))


def index_design(training: Training) -> Design:
    """For one noisy outcome, which is a curve of a few sums of many columns."""
    return Design("a small network", 16, 2, 256, int(600 * training.effort) + 1, 1e-2, 0.1, 2e-3)


def deep_design(n_rows: int, n_inputs: int, n_outputs: int, training: Training) -> Design:
    """For physics, where what a smaller model leaves is its own error."""
    is_small = n_rows < 30_000 and (n_inputs <= 16 or n_outputs <= 4)
    width = 64 if is_small else 128 if n_inputs <= 160 else 192
    batch = 256 if n_rows < 30_000 else 512
    # Wide states cost more an update, and get fewer.
    updates = training.effort * 14 * np.sqrt(n_rows * min(_USUAL_INPUTS / n_inputs, 1))
    return Design("deep networks", width, 5, batch, int(updates) + 1, 0.015, 0.02)


def value_design(n_rows: int, span: float, has_images: bool, training: Training) -> Design:
    """For a Q-function, whose values must also travel back over a `span` of steps."""
    updates = (
        training.effort * max(800, 8 * np.sqrt(n_rows), 30 * min(span, 300)) / (1 + has_images)
    )
    batch, rate = (64, 2e-3) if has_images else (1024, 1e-3) if n_rows >= 30_000 else (256, 2e-3)
    return Design("a network", 64, 4, batch, int(updates) + 1, rate, 0.02)


POTENTIAL = Design("a network", 64, 2, 64, 400, 3e-3, 0.0)
