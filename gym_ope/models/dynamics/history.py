"""Whether the past still predicts what a model gets wrong, and a log that remembers one step."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from gym_ope.batches import Array
from gym_ope.data import Dataset
from gym_ope.models.dynamics.base import Dynamics
from gym_ope.models.dynamics.learned import LearnedDynamics
from gym_ope.models.dynamics.transitions import Transitions
from gym_ope.models.log import Log
from gym_ope.policies import Context, Decision, Policy

_PROBES = 3000
_MOST_COLUMNS = 16
_SIGNIFICANT = 4.0  # in standard errors


def history_dependence(model: Dynamics) -> float:
    """The share of a step that the one before, or the clock, predicts and the model does not.

    It is the largest such share among the coordinates and the reward. Hidden state makes it
    large, and so does model error that persists along an episode.
    """
    transitions, data = model.transitions, model.transitions.log.data
    rows = transitions.some((data.steps > 0) & transitions.has_successor, _PROBES)
    if len(rows) < 4 * _MOST_COLUMNS:
        return 0.0
    (steps, errors), (_, earlier) = (
        _steps_and_errors(model, rows),
        _steps_and_errors(model, rows - 1),
    )
    actions = transitions.before(rows - 1).actions[:, :_MOST_COLUMNS]
    shares = []
    for column, own in enumerate(errors.T):
        past = np.column_stack([earlier[:, column], actions, data.steps[rows] / data.horizon])
        past, own = past - past.mean(axis=0), own - own.mean()
        explained = past @ np.linalg.lstsq(past, own)[0]
        chance = own.var() * (past.shape[1] + _SIGNIFICANT**2) / len(rows)
        size = np.abs(steps[:, column] - steps[:, column].mean()).mean()
        real = np.sqrt(max(1 - chance / (explained.var() + 1e-300), 0.0))
        shares.append(real * np.abs(explained).mean() / size if size > 1e-9 else 0.0)
    return float(max(shares))


def unexplained_endings(model: Dynamics) -> float:
    """The share of episodes that end by surprise, if the surprises follow the clock.

    Chance alone would not, so something unobserved builds up, and may do so at the target's pace.
    """
    if not isinstance(model, LearnedDynamics):
        return 0.0
    data, ending = model.transitions.log.data, model.rules.usual.ending
    weights, misses = ending.weights, ending.fit.residuals[:, 0]
    steps = np.log1p(data.steps[ending.rows])
    trend = weights * misses * (steps - np.average(steps, weights=weights))
    evidence = abs(trend.sum()) / max(np.linalg.norm(trend), 1e-12)
    surprised = weights[misses > 0.5].sum() / len(data)
    return float(surprised * np.clip(evidence - _SIGNIFICANT + 1, 0, 1))


def _steps_and_errors(model: Dynamics, rows: Array) -> tuple[Array, Array]:
    """Changes of state and rewards, and their held-out errors, with outliers held in."""
    transitions, rewards = model.transitions, model.transitions.log.data.rewards
    query, after = model.held_out(rows), transitions.after(rows)
    scale, some = rewards.std() or 1.0, slice(_MOST_COLUMNS)
    steps = (after - transitions.before(rows).states)[:, some], rewards[rows] / scale
    misses = (after - model.mean_states(query))[:, some]
    errors = np.column_stack([misses, (rewards[rows] - model.predict(query).rewards) / scale])
    return np.column_stack(steps), errors.clip(*np.quantile(errors, [0.01, 0.99], axis=0))


def with_last_step(log: Log) -> Log:
    """The log with observations (observation, recent), where recent describes the step before.

    It holds that step's change of state and action, and a flag that there was such a step.
    """
    data, transitions = log.data, log.shared(Transitions, None)
    rows = np.arange(data.n_steps)
    inputs = transitions.before(rows)
    latest = np.column_stack([transitions.after(rows) - inputs.states, inputs.actions, rows >= 0])
    earlier = np.roll(latest, 1, axis=0) * (data.steps > 0)[:, None]
    recent = spaces.Box(-np.inf, np.inf, latest.shape[1:], np.float64)
    widened = replace(
        data,
        observations=(data.observations, earlier),
        next_observations=(data.next_observations, latest),
        observation_space=spaces.Tuple((data.observation_space, recent)),
    )
    return Log(widened, log.gamma, log.seed)


def without_last_step(trajectories: Dataset, like: Dataset) -> Dataset:
    return replace(
        trajectories,
        observations=trajectories.observations[0],
        next_observations=trajectories.next_observations[0],
        observation_space=like.observation_space,
    )


class Forgetful(Policy):
    """A policy in a log `with_last_step`, which is shown the observation alone."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self.action_space = policy, policy.action_space
        self.uses_step, self.uses_mask = policy.uses_step, policy.uses_mask
        self.uses_memory = policy.uses_memory

    def decide(self, context: Context) -> Decision:
        return self._policy.decide(replace(context, observations=context.observations[0]))
