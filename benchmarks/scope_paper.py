"""Draw the five panels of the SCOPE paper's gridworld study, and print their numbers.

python benchmarks/scope_paper.py [--logs 40] [--figure docs/images/scope-paper.png]
"""

import argparse
from dataclasses import dataclass
from functools import cache

import gymnasium as gym
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import gym_ope
from gym_ope.benchmark.tables import markdown
from gym_ope.evaluators import DR, IS, MRDR, PDIS, SCOPE, Auto, Evaluator
from gym_ope.evaluators.base import solve
from gym_ope.evaluators.weighted import weighted_estimate
from gym_ope.nuisance.fitted_q import FittedQ, RidgeQ
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem

GAMMA, EPSILON, EPISODES = 0.98, 0.3, 1000
UP = 0
# The behaviour's greedy policy has not learned these cells, and goes up in them.
MISTAKES = [3, 5, 7]


def coordinates(states):
    return np.column_stack([np.ones(len(states)), *np.divmod(states, 4)])


class LinearLearner(RidgeQ):
    """Q is linear in the row and the column, for each action."""

    def state_basis(self, encoded):
        cells = self.log.encoder.encode(np.arange(12))
        return coordinates((2 * encoded @ cells.T - (cells**2).sum(axis=1)).argmax(axis=1))


@dataclass(frozen=True)
class LinearDR(Evaluator):
    def estimate(self, problem):
        values = FittedQ(problem, problem.log.folds(), LinearLearner)
        return weighted_estimate(problem, values.control, normalised=False)


def papers_scope(share=0.3, **options):
    return SCOPE(train_share=share, baseline=False, **options)


EVALUATORS = {
    "PDIS": PDIS(),
    "WIS": IS(weighted=True),
    "DR, linear": LinearDR(),
    "MRDR, linear": MRDR(features=coordinates, baseline=False),
    "SCOPE, linear": papers_scope(features=coordinates, n_repeats=5),
    "SCOPE, neural": papers_scope(potential="neural", n_repeats=5),
    "SCOPE, default": SCOPE(),
    "DR, tabular": DR(),
    "Auto": Auto(),
}
SHARES = {share: papers_scope(share, features=coordinates) for share in (0.1, 0.3, 0.5, 0.7, 0.9)}


def policies(env):
    safe = env.unwrapped.reference_policies()["safe"]
    mistaken = safe.copy()
    mistaken[MISTAKES] = np.eye(4)[UP]
    behaviour, target = mistaken, (mistaken + safe) / 2
    return [gym_ope.as_policy(table, epsilon=EPSILON) for table in (behaviour, target)]


def errors(evaluators, logs, episodes=EPISODES, density=0.0, horizon=100):
    pits = -5 if density else 0
    env = gym.make(
        "SparseGrid-v0", reward_density=density, pit_reward=pits, max_episode_steps=horizon
    )
    behaviour, target = policies(env)
    truth, values = gym_ope.true_value(env, target, gamma=GAMMA), []
    for seed in range(logs):
        data = gym_ope.collect(env, behaviour, episodes, seed=seed)
        problem = Problem(FittedLog(data, GAMMA, seed), target)
        values.append({name: solve(e, problem).value for name, e in evaluators.items()})
    return ((pd.DataFrame(values) - truth) ** 2).mean()


def panels(logs):
    @cache
    def cell(episodes, density, horizon):
        return errors(EVALUATORS, logs, episodes, density, horizon)

    sizes = (30, 100, 300, EPISODES)
    return {
        ("(a) Sparse", "Episodes"): {size: cell(size, 0.0, 100) for size in sizes},
        ("(b) Dense", "Episodes"): {size: cell(size, 0.9, 100) for size in sizes},
        ("(c) Sparsity", "Share of steps rewarded"): {
            density: cell(EPISODES, density, 100) for density in (0.0, 0.3, 0.6, 0.9)
        },
        ("(d) Split", "Share that fits the potential"): {
            share: {"SCOPE, linear": error} for share, error in errors(SHARES, 4 * logs).items()
        },
        ("(e) Horizon", "Horizon"): {limit: cell(EPISODES, 0.0, limit) for limit in (100, 500)},
    }


def draw(results, path):
    colours = ["#999999", "#000000", "#E69F00", "#D55E00", "#56B4E9", "#CC79A7", "#0072B2"]
    styles = zip([*colours, "#E69F00", "#009E73"], "ov^<>sDPX", strict=True)
    styles = dict(zip(EVALUATORS, styles, strict=True))
    figure = Figure(figsize=(12, 7), layout="constrained")
    *axes, key = figure.subplots(2, 3).ravel()
    for ax, ((title, label), cells) in zip(axes, results.items(), strict=True):
        for name, row in pd.DataFrame(cells).iterrows():
            ax.plot(row, color=styles[name][0], marker=styles[name][1], label=name)
        ax.set(title=title, xlabel=label, ylabel="Mean squared error", yscale="log")
        ax.set_xscale("log" if label == "Episodes" else "linear")
        ax.set_xticks(list(cells), list(map(str, cells)))
    key.legend(*axes[0].get_legend_handles_labels(), loc="center", frameon=False)
    key.set_axis_off()
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=40)
    parser.add_argument("--figure", default="docs/images/scope-paper.png")
    options = parser.parse_args()
    endless = gym.make("SparseGrid-v0", max_episode_steps=5000)
    steps = gym_ope.collect(endless, policies(endless)[0], 5000, seed=0).lengths.mean()
    print(f"The behaviour takes {steps:.0f} steps on average.")
    results = panels(options.logs)
    draw(results, options.figure)
    for (title, label), cells in results.items():
        print(f"\n{title}\n{markdown([label, *map(str, cells)], pd.DataFrame(cells).itertuples())}")
