"""Small logs and plain loops that the evaluators are held against."""

import numpy as np
from gymnasium import spaces

from gym_ope import Dataset


def log_of(episodes, n_states=None, n_actions=2, horizon=None, cut=(), **extra):
    """Each episode is a list of (state, action, reward, propensity). Those in `cut` run on."""
    rows = [
        (index, *step, episode[min(t + 1, len(episode) - 1)][0], t == len(episode) - 1)
        for index, episode in enumerate(episodes)
        for t, step in enumerate(episode)
    ]
    episode, states, actions, rewards, chances, following, last = map(
        np.array, zip(*rows, strict=True)
    )
    open_ended = np.isin(episode, cut)
    return Dataset.from_arrays(
        episode=episode,
        observations=states,
        actions=actions,
        rewards=rewards,
        next_observations=following,
        terminated=last & ~open_ended,
        truncated=last & open_ended,
        propensities=chances,
        observation_space=spaces.Discrete(n_states or states.max() + 1),
        action_space=spaces.Discrete(n_actions),
        horizon=horizon,
        **extra,
    )


def one_step(observations, actions, rewards, action_space, **extra):
    """A contextual bandit with Box contexts."""
    size = len(rewards)
    return Dataset.from_arrays(
        episode=np.arange(size),
        observations=observations,
        actions=actions,
        rewards=rewards,
        next_observations=observations,
        terminated=np.ones(size, bool),
        truncated=np.zeros(size, bool),
        observation_space=spaces.Box(-np.inf, np.inf, observations.shape[1:], np.float64),
        action_space=action_space,
        **extra,
    )


def random_episodes(rng, behaviour, count, longest):
    n_states, n_actions = behaviour.shape
    episodes = []
    for _ in range(count):
        states = rng.integers(n_states, size=rng.integers(1, longest + 1))
        actions = [rng.choice(n_actions, p=behaviour[state]) for state in states]
        episodes.append(
            [(s, a, rng.normal(), behaviour[s, a]) for s, a in zip(states, actions, strict=True)]
        )
    return episodes


def plain_estimate(episodes, target, gamma, *, whole=False, weighted=False, potential=None):
    """The formula as written, on padded lists. A finished episode keeps its last weight."""
    longest = max(map(len, episodes))
    weights = np.ones((len(episodes), longest))
    terms, starts = np.zeros_like(weights), np.zeros(len(episodes))
    for i, episode in enumerate(episodes):
        phi = [0.0 if potential is None else potential[step[0]] for step in episode] + [0.0]
        starts[i] = phi[0]
        for t, (state, action, reward, chance) in enumerate(episode):
            weights[i, 0 if whole else t :] *= target[state, action] / chance
            terms[i, t] = gamma**t * (reward + gamma * phi[t + 1] - phi[t])
    if weighted:
        weights /= weights.mean(axis=0)
    return starts.mean() + (weights * terms).sum(axis=1).mean()
