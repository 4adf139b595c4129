"""Small random logs, and a comparison of every field."""

from dataclasses import fields

import numpy as np
from gymnasium import spaces

from gym_ope.batches import leaves, stack
from gym_ope.data import Dataset

NESTED = spaces.Dict(
    velocity=spaces.Box(np.float32([-np.inf, -1]), np.float32([np.inf, 2])),
    camera=spaces.Box(0, 255, (4, 5, 3), np.uint8),
    parts=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
)
SPACES = {
    "discrete": (spaces.Discrete(5, start=2), spaces.Discrete(3, start=-1)),
    "box": (spaces.Box(-1, 1, (2, 3)), spaces.Box(-2, 2, (1,), np.float64)),
    "scalar": (spaces.Box(-1, 1, ()), spaces.MultiBinary(3)),
    "nested": (NESTED, spaces.MultiDiscrete([2, 3], start=[1, 0])),
    "image": (spaces.Box(0, 255, (32, 32, 3), np.uint8), spaces.Discrete(2)),
}


def columns(lengths=(3, 1, 2), kind="discrete", seed=0, **changes):
    """Keywords for `Dataset.from_arrays`: episodes that all terminate."""
    observation_space, action_space = SPACES[kind]
    observation_space.seed(seed)
    action_space.seed(seed + 1)
    rng, n_steps = np.random.default_rng(seed), sum(lengths)
    paths = [[observation_space.sample() for _ in range(length + 1)] for length in lengths]
    return {
        "episode": np.repeat(np.arange(len(lengths)), lengths),
        "observations": stack([o for path in paths for o in path[:-1]], observation_space),
        "actions": stack([action_space.sample() for _ in range(n_steps)], action_space),
        "rewards": rng.normal(size=n_steps),
        "next_observations": stack([o for path in paths for o in path[1:]], observation_space),
        "terminated": np.isin(np.arange(n_steps), np.cumsum(lengths) - 1),
        "truncated": np.zeros(n_steps, bool),
        "propensities": rng.uniform(0.1, 1, n_steps),
        "observation_space": observation_space,
        "action_space": action_space,
        **changes,
    }


def random_log(*args, **changes):
    return Dataset.from_arrays(**columns(*args, **changes))


def full_log():
    """A log that sets every optional field."""
    return random_log(
        episode=["007", "007", "007", "7", "é", "é"],
        terminated=[0, 0, 1, 1, 0, 0],
        truncated=[0, 0, 0, 0, 0, 1],
        propensities=None,
        behaviour_probabilities=[[0.2, 0.3, 0.5]] * 4 + [[np.nan] * 3] * 2,
        reference_log_propensities=[-1.0, -2.0, np.nan, -0.5, np.nan, np.nan],
        masks=[[True, True, True]] * 5 + [[True, False, True]],
        infos={"cost": np.arange(6) / 4, "ward": list("aabbcc"), "visits": np.arange(6)},
        horizon=4,
        env_id="Clinic-v0",
        reward_range=(-10, np.inf),
    )


def assert_same(first, second, ignore=()):
    for name in {field.name for field in fields(Dataset)} - set(ignore):
        ours, theirs = getattr(first, name), getattr(second, name)
        if not isinstance(ours, np.ndarray | dict) and "observations" not in name.split("_")[-1]:
            assert (ours is theirs) if ours is None else (ours == theirs), name
            continue
        assert not isinstance(ours, dict) or set(ours) == set(theirs), name
        for left, right in zip(leaves(ours), leaves(theirs), strict=True):
            assert left.shape == right.shape, name
            assert left.dtype == right.dtype or left.dtype.kind == right.dtype.kind == "U", name
            if name == "log_propensities":
                np.testing.assert_allclose(left, right, rtol=1e-12, err_msg=name)
            else:
                np.testing.assert_array_equal(left, right, err_msg=name)
