"""What an env's exact tables give the suite: good policies, and the least possible error."""

import numpy as np

from gym_ope.batches import Array
from gym_ope.envs.tabular import Tables


def greedy_table(tables: Tables, gamma: float = 0.97) -> Array:
    """(S, A): the optimal stationary policy."""
    values = np.zeros(len(tables.start))
    for _ in range(300):
        q = tables.action_values(gamma * values)
        values = q.max(axis=1)
    return np.asarray(np.eye(q.shape[1])[q.argmax(axis=1)])


def efficiency_bound(
    tables: Tables, behaviour: Array, target: Array, gamma: float, horizon: int
) -> float:
    """n times the least variance of a regular estimator, as the number of episodes n grows.

    It is `Var V_0(s_0) + sum_{s,a} Var(sum_t gamma^t d_t(s, a) (r + gamma V_{t+1}(s'))) / N(s, a)`,
    where N is the behaviour's expected visits in an episode.
    """
    values = [np.zeros(len(tables.start))]
    for _ in range(horizon):
        values.insert(0, (target * tables.action_values(gamma * values[0])).sum(axis=1))
    effects = np.zeros(tables.probabilities.shape)
    for step, mass in enumerate(_occupancies(tables, target, horizon)):
        future = np.where(tables.terminated, 0, values[step + 1][tables.next_states])
        effects += gamma**step * mass[:, :, None] * (tables.rewards + gamma * future)
    visits = np.sum(_occupancies(tables, behaviour, horizon), axis=0)
    spread = _variance(effects, tables.probabilities)[visits > 0] / visits[visits > 0]
    return float(_variance(values[0], tables.start) + spread.sum())


def _occupancies(tables: Tables, policy: Array, horizon: int) -> list[Array]:
    states, masses = tables.start, []
    for _ in range(horizon):
        masses.append(states[:, None] * policy)
        flow = masses[-1][:, :, None] * tables.probabilities * ~tables.terminated
        states = np.bincount(tables.next_states.ravel(), flow.ravel(), len(states))
    return masses


def _variance(values: Array, chances: Array) -> Array:
    mean = (values * chances).sum(axis=-1, keepdims=True)
    return np.asarray(((values - mean) ** 2 * chances).sum(axis=-1))
