"""Auto on one-step logs, beside cross-fitted AIPW and self-normalised IPW in plain code.

Errors are root mean squares and widths are means, each over the better baseline's. All logs record
their propensities. The last column is how far `seed` moves the value, in standard errors.
"""

import argparse
from dataclasses import replace

import numpy as np
from joblib import Parallel, delayed
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold

import gym_ope
from gym_ope.benchmark.worlds import draw
from gym_ope.policies import Context, decide

KINDS = ("trial", "observational", "bandit", "rare segment")
SEEDED_LOGS = 5


def aipw(data, chances, ratios, learner):
    contexts, count = data.observations, chances.shape[1]

    def design(rows, actions):
        flags = np.eye(count)[actions]
        if isinstance(learner, RidgeCV):
            crossed = (contexts[rows, :, None] * flags[:, None]).reshape(len(rows), -1)
            return np.hstack([contexts[rows], flags, crossed])
        return np.hstack([contexts[rows], flags])

    q = np.empty(chances.shape)
    for training, held in KFold(5, shuffle=True, random_state=0).split(contexts):
        learner.fit(design(training, data.actions[training]), data.rewards[training])
        for action in range(count):
            q[held, action] = learner.predict(design(held, np.full(len(held), action)))
    scores = (chances * q).sum(axis=1) + ratios * (
        data.rewards - q[np.arange(len(q)), data.actions]
    )
    return scores.mean(), 3.92 * scores.std() / np.sqrt(len(scores))


def trial(kind, seed, repeats):
    world = replace(draw(kind, seed), has_propensities=True)
    data, target = world.log(np.random.default_rng(seed)), world.targets[0]
    chances = decide(target, Context(data.observations, data.steps)).distribution.probabilities
    ratios = chances[np.arange(len(data)), data.actions] / np.exp(data.log_propensities)
    mean = ratios @ data.rewards / ratios.sum()
    estimates = [gym_ope.evaluate(data, target, seed=own) for own in range(repeats)]
    trees = HistGradientBoostingRegressor(max_iter=40, max_leaf_nodes=8, random_state=0)
    found = np.array(
        [
            (estimates[0].value, np.ptp(estimates[0].interval)),
            (mean, 3.92 * np.linalg.norm(ratios * (data.rewards - mean)) / ratios.sum()),
            aipw(data, chances, ratios, RidgeCV(np.geomspace(0.01, 1e4, 13))),
            aipw(data, chances, ratios, trees),
        ]
    )
    returns = world.returns(target, seed + 1)
    moved = np.ptp([each.value for each in estimates]) / estimates[0].standard_error
    return (found - [returns.mean(), 0]) / returns.std(), moved


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    print("| World | Error | Width | Seeds: the greatest range of four |\n|---|---|---|---|")
    for kind in KINDS:
        found, moved = zip(
            *Parallel(arguments.jobs)(
                delayed(trial)(kind, arguments.first_seed + log, 4 if log < SEEDED_LOGS else 1)
                for log in range(arguments.logs)
            ),
            strict=True,
        )
        errors, widths = (
            np.sqrt(np.mean(np.square(found), axis=0))[:, 0],
            np.mean(found, axis=0)[:, 1],
        )
        shares = (own[0] / own[1:].min() for own in (errors, widths))
        print("| {} | {:.2f} | {:.2f} | {:.2f} |".format(kind, *shares, max(moved)), flush=True)


if __name__ == "__main__":
    main()
