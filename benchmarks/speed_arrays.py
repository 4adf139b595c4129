"""The kernel, PDIS and DR on 10,000 episodes of 100 steps, beside SCOPE-RL and a plain read."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from gymnasium.spaces import Discrete
from speed_tools import allocated_megabytes, best_times, peer, print_head, print_row

import gym_ope
from gym_ope.evaluators import PDIS, dr_value
from gym_ope.inference.kernel import Control, episode_scores

EPISODES, STEPS, STATES, ACTIONS, GAMMA = 10_000, 100, 100, 4, 0.98


def random_log(lengths, rng, n_states=STATES, horizon=None):
    """Random states, a random behaviour table, and a target table near it."""
    behaviour, other = rng.dirichlet(np.full(ACTIONS, 20), (2, n_states))
    episode = np.repeat(np.arange(len(lengths)), lengths)
    states = rng.integers(n_states, size=len(episode) + 1)
    actions = (behaviour.cumsum(axis=1)[states[:-1], :-1] < rng.random((len(episode), 1))).sum(1)
    data = gym_ope.Dataset.from_arrays(
        episode=episode,
        observations=states[:-1],
        actions=actions,
        rewards=rng.random(len(episode)) + 0.1 * actions,
        next_observations=states[1:],
        terminated=np.diff(episode, append=-1) != 0,
        truncated=np.zeros(len(episode), bool),
        propensities=behaviour[states[:-1], actions],
        observation_space=Discrete(n_states),
        action_space=Discrete(ACTIONS),
        horizon=horizon,
    )
    return data, 0.8 * behaviour + 0.2 * other


def read(*arrays):
    """`max` is NumPy's quickest pass over an array: about twice as quick as `sum`."""
    return [array.max() for array in arrays]


def scope_rl(data, probabilities, q_values):
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            path := Path(folder) / "log.npz",
            step_per_trajectory=STEPS,
            action=data.actions,
            reward=data.rewards,
            pscore=np.exp(data.log_propensities),
            evaluation_policy_action_dist=probabilities,
            state_action_value_prediction=q_values,
            gamma=GAMMA,
        )
        return peer("scope_rl_times", path)


def main():
    rng = np.random.default_rng(0)
    data, target = random_log([STEPS] * EPISODES, rng)
    given = target[data.observations], rng.random((data.n_steps, ACTIONS))
    weights, q, v = rng.random((3, data.n_steps))
    control, factors = Control(q, v, np.zeros(EPISODES)), GAMMA ** np.arange(STEPS)
    runs = {
        "Kernel": partial(
            episode_scores, data.offsets, weights, factors, data.rewards, control, GAMMA
        ),
        "One read of the kernel's inputs": partial(read, weights, data.rewards, q, v),
        # A fresh copy of the log has none of its derived columns.
        "PDIS": lambda: PDIS().evaluate(replace(data), target, gamma=GAMMA).interval,
        "DR": lambda: dr_value(replace(data), *given, gamma=GAMMA),
        "One read of DR's inputs": partial(
            read, *given, data.actions, data.rewards, data.log_propensities
        ),
    }
    times = dict(zip(runs, best_times(*runs.values()), strict=True))
    theirs = scope_rl(data, *given)
    low, high = runs["PDIS"]()
    assert low < theirs["PDIS"][2] < high
    assert np.isclose(theirs["DR"][2], runs["DR"](), rtol=1e-6)
    print_head("Work", "ms", "MB", "SCOPE-RL, ms", "SCOPE-RL, MB", "Times as fast")
    for name, seconds in times.items():
        cells = ["", "", ""]
        if name in theirs:
            slow, megabytes, _ = theirs[name]
            cells = [f"{slow * 1e3:,.0f}", f"{megabytes:.0f}", f"{slow / seconds:.1f}"]
        print_row(name, f"{seconds * 1e3:.2f}", f"{allocated_megabytes(runs[name]):.0f}", *cells)


if __name__ == "__main__":
    main()
