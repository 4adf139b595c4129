"""Small stored logs that are cut into many pieces."""

import numpy as np

import gym_ope
from gym_ope.data import LogWriter
from gym_ope.data.pieces import plan_pieces
from gym_ope.nuisance.stream import Stream

GAMMA = 0.97


def grid_policy(epsilon):
    return gym_ope.reference_policy("DenseGrid-v0", "safe", epsilon=epsilon)


def grid_log(n_episodes=600, horizon=None):
    return gym_ope.collect("DenseGrid-v0", grid_policy(0.5), n_episodes, seed=0, horizon=horizon)


def cut_short(data, episodes, length):
    """The log with these episodes cut off after `length` steps."""
    kept = ~np.isin(data.episodes, episodes) | (data.steps < length)
    names = "observations actions rewards next_observations terminated truncated log_propensities"
    return gym_ope.Dataset.from_arrays(
        episode=data.episodes[kept],
        observation_space=data.observation_space,
        action_space=data.action_space,
        horizon=data.horizon,
        **{name: getattr(data, name)[kept] for name in names.split()},
    )


def stored(data, path, n_parts=6):
    for episodes in np.array_split(np.arange(len(data)), n_parts):
        LogWriter(path).append(data[episodes])
    return path


def stream_of(path, n_pieces=4, *, whole_sample=True):
    n_steps = sum(piece.n_steps for piece in plan_pieces(path))
    pieces = plan_pieces(path, -(-n_steps // n_pieces))
    assert len(pieces) > 1
    return Stream(pieces, GAMMA, 0, n_steps if whole_sample else None)
