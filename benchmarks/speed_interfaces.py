"""The same work through Python, the command line and the callbacks, on a small and a large log."""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from speed_start import seconds_of
from speed_tools import allocated_megabytes, best_times, print_head, print_row, timed
from stable_baselines3 import PPO

import gym_ope

ENV, GAMMA, SIZES = "CartPole-v1", 0.99, (100, 20_000)


def command(*arguments):
    return seconds_of([Path(sys.executable).with_name("gym-ope"), *map(str, arguments)])


def callback_seconds(data, model):
    """The second evaluation, since the first also fits the dynamics."""
    callback = gym_ope.OffPolicyEvalCallback(data, eval_freq=1, gamma=GAMMA, verbose=0)
    callback.init_callback(model)
    callback.on_step()
    return timed(callback.on_step)[0]


def times(folder, model, n_episodes):
    agent, log, page = folder / "agent.zip", folder / f"log-{n_episodes}", folder / "report.html"
    model.save(agent)
    behaviour = gym_ope.as_policy(model, epsilon=0.3)
    greedy = gym_ope.as_policy(model, deterministic=True)
    collect = partial(gym_ope.collect, ENV, behaviour, n_episodes, seed=0)
    collecting, data = timed(collect)
    print(
        f"`collect` holds up to {allocated_megabytes(collect):.0f} MB for {data.n_steps:,} steps."
    )
    comparison = gym_ope.compare(data, [greedy], gamma=GAMMA)
    logging = "--epsilon", 0.3, "--episodes", n_episodes, "--seed", 0, "--out", log
    scoring = log, agent, "--deterministic", "--gamma", GAMMA
    return data.n_steps, {
        "`collect`": collecting,
        "`gym-ope collect`": command("collect", ENV, agent, *logging),
        "`gym-ope inspect`": command("inspect", log),
        "`evaluate`": timed(partial(gym_ope.evaluate, replace(data), greedy, gamma=GAMMA))[0],
        "`OffPolicyEvalCallback`, after its first call": callback_seconds(data, model),
        "`gym-ope evaluate`": command("evaluate", *scoring),
        "`comparison.report`": best_times(partial(comparison.report, page), repeats=2)[0],
        "`gym-ope compare --report`": command("compare", *scoring, "--report", page),
    }


def recording_training():
    def learn(recorded):
        callback = gym_ope.RecordTraining() if recorded else None
        PPO("MlpPolicy", ENV, seed=0).learn(4096, callback=callback)

    bare, recorded = best_times(partial(learn, False), partial(learn, True), repeats=3)
    print(f"\nPPO's `learn` takes {recorded / bare:.2f} times as long with `RecordTraining`.")


def main():
    model = PPO("MlpPolicy", ENV, seed=0).learn(4096)
    with tempfile.TemporaryDirectory() as folder:
        sizes, columns = zip(*(times(Path(folder), model, size) for size in SIZES), strict=True)
    print_head("Seconds", *(f"{size:,} steps" for size in sizes))
    for name in columns[0]:
        print_row(name, *(f"{column[name]:.2f}" for column in columns))
    recording_training()


if __name__ == "__main__":
    main()
