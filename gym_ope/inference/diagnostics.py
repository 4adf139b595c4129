"""What importance weights say about the overlap of a log and a policy."""

from math import ceil, sqrt
from typing import Any

import numpy as np

from gym_ope.batches import Array
from gym_ope.inference.estimate import Concern
from gym_ope.inference.weights import Weights

ENOUGH_EPISODES = 30
TOO_FEW_EPISODES = 5
TOO_MUCH_OUTSIDE = 0.25
_HEAVY_TAIL = 0.7
_NEGLIGIBLE_DISCOUNT = 0.01


def weight_diagnostics(weights: Weights, discounts: Array, missing: Array) -> dict[str, Any]:
    """Summaries over the steps that discounting leaves any say."""
    last = np.count_nonzero(discounts >= _NEGLIGIBLE_DISCOUNT) - 1
    return {
        "effective_sample_size": float(weights.effective_size[: last + 1].min()),
        "effective_sample_size_by_step": weights.effective_size,
        "mean_weight": float(weights.mean[last]),
        "weight_tail_shape": tail_shape(weights.final),
        "mass_outside_data": float(missing[last if last < len(discounts) - 1 else -1]),
    }


def tail_shape(weights: Array) -> float:
    """Hill's estimate of k in P(w > x) ~ x^(-1/k). Above 0.5 the variance is infinite."""
    positive = weights[weights > 0]
    size = int(min(len(positive) / 5, 3 * sqrt(len(positive))))
    if size < 2:
        return 0.0
    tail = np.log(np.partition(positive, -size - 1)[-size - 1 :])
    return float(tail[1:].mean() - tail[0])


def overlap_concerns(diagnostics: dict[str, Any], n_episodes: int) -> tuple[Concern, ...]:
    concerns = [
        *size_concerns(diagnostics["effective_sample_size"], n_episodes),
        *outside_concerns(diagnostics["mass_outside_data"]),
    ]
    shape = diagnostics["weight_tail_shape"]
    if shape > _HEAVY_TAIL and diagnostics["effective_sample_size"] < 10 * ENOUGH_EPISODES:
        text = (
            f"The weights are heavy-tailed (shape {shape:.2f}), so a few episodes decide the "
            "value. Log with a policy nearer the target."
        )
        concerns.append(Concern("caution", text))
    return tuple(concerns)


def size_concerns(effective_size: float, n_episodes: int) -> list[Concern]:
    if effective_size >= ENOUGH_EPISODES - 1e-6:
        return []
    remedy = "Log with a policy nearer the target."
    if effective_size >= min(2, n_episodes):
        more = ceil(n_episodes * (ENOUGH_EPISODES / effective_size - 1) - 1e-6)
        wanted = "1 more episode" if more == 1 else f"{more:,} more episodes"
        remedy = f"Log about {wanted}, or use a behaviour policy nearer the target."
    subject = "The one episode is" if n_episodes == 1 else f"The {n_episodes:,} episodes are"
    text = f"{subject} worth {effective_size:.1f} of the target's. {remedy}"
    return [Concern("unsupported" if effective_size < TOO_FEW_EPISODES else "caution", text)]


def outside_concerns(mass: float) -> list[Concern]:
    if mass < 0.02:
        return []
    text = (
        f"About {min(mass, 1):.0%} of the target's episodes go where the log does not. "
        "Log more episodes, with a policy that explores there."
    )
    return [Concern("unsupported" if mass > TOO_MUCH_OUTSIDE else "caution", text)]
