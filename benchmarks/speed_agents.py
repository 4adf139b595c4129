"""`evaluate` on CartPole beside d3rlpy's FQE, and `compare` on 20 checkpoints beside `evaluate`."""

import copy
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from speed_tools import (
    in_new_process,
    peer,
    print_head,
    print_row,
    process_megabytes,
    timed,
)
from stable_baselines3 import PPO

import gym_ope

ENV, GAMMA, N_STEPS = "CartPole-v1", 0.99, 50_000


def checkpoints(env=ENV):
    model, policies = PPO("MlpPolicy", env, n_steps=1024, seed=0), []
    for _ in range(20):
        model.learn(1024, reset_num_timesteps=False)
        policies.append(copy.copy(model))
        policies[-1].policy = PPO("MlpPolicy", env).policy
        policies[-1].policy.load_state_dict(model.policy.state_dict())
    return policies


def greedy(model):
    return gym_ope.as_policy(model, deterministic=True)


def ours(data, target):
    """The first call loads the compiled code, as the peer's imports do."""
    gym_ope.evaluate(data[:20], target, gamma=GAMMA)
    seconds, estimate = timed(partial(gym_ope.evaluate, data, target, gamma=GAMMA))
    return seconds, process_megabytes(), estimate.value


def d3rlpy(data, model, truth):
    network = torch.nn.Sequential(model.policy.mlp_extractor.policy_net, model.policy.action_net)
    with tempfile.TemporaryDirectory() as folder:
        log, target = Path(folder) / "log.npz", Path(folder) / "target.pt"
        torch.jit._trace.trace(network, torch.zeros(1, 4)).save(target)
        np.savez(
            log,
            observations=data.observations,
            actions=data.actions,
            rewards=data.rewards,
            terminals=data.terminated,
            timeouts=data.truncated,
            starts=data.observations[data.offsets[:-1]],
        )
        return peer("d3rlpy_fqe", log, target, GAMMA, truth)


def against_d3rlpy(data, models):
    print_head("Target", "True value", "`evaluate`", "d3rlpy", "Its updates", "Times as fast")
    for name, model in {"First checkpoint": models[0], "Last checkpoint": models[-1]}.items():
        truth = float(gym_ope.true_value(ENV, greedy(model), gamma=GAMMA))
        own = in_new_process(ours, data, greedy(model))
        *theirs, updates = d3rlpy(data, model, truth)
        cells = [
            f"{seconds:.2f} s, {megabytes:.0f} MB, error {abs(value / truth - 1):.1%}"
            for seconds, megabytes, value in (own, theirs)
        ]
        print_row(name, f"{truth:.1f}", *cells, f"{updates:,}", f"{theirs[0] / own[0]:.0f}")


def comparing(name, data, targets):
    """Against 20 calls that each fit their own models, which cost 20 times the last target's."""
    gym_ope.evaluate(data[:20], targets[0], gamma=GAMMA)
    alone = replace(data)
    first, later = (
        timed(partial(gym_ope.evaluate, alone, target, gamma=GAMMA))[0]
        for target in (targets[-1], targets[len(targets) // 2])
    )
    together, comparison = timed(partial(gym_ope.compare, data, targets, gamma=GAMMA))
    with tempfile.TemporaryDirectory() as folder:
        report = timed(partial(comparison.report, Path(folder, "report.html")))[0]
    cells = (f"{seconds:.2f} s" for seconds in (first, later, together, report))
    print_row(name, *cells, f"{len(targets) * first / together:.1f}")


def comparing_with_networks(env="Hopper-v5"):
    models = checkpoints(env)
    data = gym_ope.collect(env, models[-1], 1200, seed=0)
    data = data[: np.searchsorted(data.offsets, 2 * N_STEPS)]
    comparing(f"Hopper, {data.n_steps:,} steps, by networks", data, list(map(greedy, models)))


def comparing_tables():
    safe = partial(gym_ope.reference_policy, "SparseGrid-v0", "safe")
    data = gym_ope.collect("SparseGrid-v0", safe(epsilon=0.5), 50_000, seed=0)
    comparing("The sparse grid, by a table", data, [safe(epsilon=i / 40) for i in range(20)])


def main():
    models = checkpoints()
    data = gym_ope.collect(ENV, gym_ope.as_policy(models[-1], epsilon=0.3), 2000, seed=0)
    data = data[: np.searchsorted(data.offsets, N_STEPS)]
    print(f"\n{data}")
    against_d3rlpy(data, models)
    first, later = "A first `evaluate`", "A later one, or callback"
    print_head("20 policies", first, later, "`compare`", "Its report", "Times as fast")
    comparing("CartPole, by a polynomial", data, list(map(greedy, models)))
    comparing_with_networks()
    comparing_tables()


if __name__ == "__main__":
    main()
