"""The one formula behind every weighted evaluator."""

from functools import partial
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, read_only
from gym_ope.compiled import compiled


class Control(NamedTuple):
    """A control variate: q (N,) for the logged actions and v (N,), its mean under the target.

    `cut` (n,) is v after each episode's last logged step: 0 unless the episode is unfinished.
    """

    q: Array
    v: Array
    cut: Array

    def plus(self, other: Control | None) -> Control:
        if other is None:
            return self
        return Control(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    def times(self, by_episode: Array, episodes: Array) -> Control:
        """Scaled by a number for each episode; `episodes` gives each row's."""
        by_row = by_episode[episodes]
        return Control(self.q * by_row, self.v * by_row, self.cut * by_episode)


def episode_scores(
    offsets: Array,
    weights: Array,
    factors: Array,
    rewards: Array,
    control: Control | None,
    gamma: float,
) -> tuple[Array, Array]:
    """Each episode's `v_0 + sum_t factors[t] * w_t * (r_t + gamma * v_{t+1} - q_t)`.

    `factors` (T,) holds the discount and the weights' scale. Also returns, for each step, the
    sum over episodes of the term without its factor.
    """
    scores, step_sums = np.empty(len(offsets) - 1), np.zeros(len(factors))
    # Numba would compile once for each mix of writeable and read-only arrays.
    offsets, weights, factors, rewards = map(read_only, (offsets, weights, factors, rewards))
    control = control and Control(*map(read_only, control))
    _add_terms(offsets, weights, factors, rewards, control, float(gamma), scores, step_sums)
    return scores, step_sums


@partial(compiled, fastmath={"reassoc", "contract"})
def _add_terms(
    offsets: Array,
    weights: Array,
    factors: Array,
    rewards: Array,
    control: Control | None,
    gamma: float,
    scores: Array,
    step_sums: Array,
) -> None:
    for episode in range(len(scores)):
        start, stop = offsets[episode], offsets[episode + 1]
        w, r, last = weights[start:stop], rewards[start:stop], stop - start - 1
        score, final = 0.0, r[last]
        if control is not None:
            q, next_v = control.q[start:stop], control.v[start + 1 : stop]
            score = control.v[start]
            final += gamma * control.cut[episode] - q[last]
        for step in range(last):
            residual = r[step]
            if control is not None:
                residual += gamma * next_v[step] - q[step]
            step_sums[step] += w[step] * residual
            score += factors[step] * (w[step] * residual)
        step_sums[last] += w[last] * final
        scores[episode] = score + factors[last] * (w[last] * final)
