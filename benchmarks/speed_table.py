"""A treatment effect from a one-step table of 100,000 rows, beside DoubleML with boosted trees.

Each world draws 8 to 30 covariates, and its own functions for the chance of treatment, the outcome
and the effect. No propensities are given. Errors and widths are in the outcome's noise deviations.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from speed_tools import peer, print_head, print_row, timed

import gym_ope

TERMS = {
    "linear": [lambda x, y: x],
    "smooth": [lambda x, y: x, lambda x, y: np.sin(2 * x), lambda x, y: np.tanh(x * y)],
    "products": [lambda x, y: x, lambda x, y: x * y, lambda x, y: x**2],
    "steps": [lambda x, y: x > 0.5, lambda x, y: (x > 0) & (y < 0.3), lambda x, y: abs(x) > 1],
}


def draw(kind: str, seed: int, n_rows: int = 100_000) -> tuple[pd.DataFrame, float]:
    """The table, and its mean effect. The three functions share terms, which confounds them."""
    rng = np.random.default_rng(seed)
    width = int(rng.integers(8, 31))
    x = rng.normal(size=(n_rows, width)) + 0.5 * rng.normal(size=(n_rows, 1))
    terms = np.array(
        [TERMS[kind][k % len(TERMS[kind])](*x[:, rng.choice(width, 2, False)].T) for k in range(6)]
    ).astype(float)
    terms = (terms - terms.mean(axis=1, keepdims=True)) / terms.std(axis=1, keepdims=True)
    logits, base, effect = rng.normal(size=(3, 6)) * [[0.35], [0.6], [0.15]] @ terms
    treated = rng.random(n_rows) < 0.03 + 0.94 * expit(logits)
    outcome = base + treated * (0.5 + effect) + rng.normal(size=n_rows)
    return pd.DataFrame(x).add_prefix("x").assign(treated=1 * treated, outcome=outcome), 0.5


def ours(table: pd.DataFrame) -> tuple[float, float, float]:
    data = gym_ope.Dataset.from_dataframe(
        table, episode=None, observation=list(table)[:-2], action="treated", outcome="outcome"
    )
    policies = {
        arm: gym_ope.as_policy(
            lambda rows, arm=arm: np.full(len(rows), arm), data.action_space, batched=True
        )
        for arm in (0, 1)
    }
    effect = gym_ope.compare(data, policies).difference(1, 0)
    return effect.value, *effect.interval


def doubleml(table: pd.DataFrame) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.npz")
        np.savez(path, x=table.iloc[:, :-2], d=table["treated"], y=table["outcome"])
        return peer("doubleml_irm", path, "trees")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logs", type=int, default=6)
    parser.add_argument("--first-seed", type=int, default=10_000)
    arguments = parser.parse_args()
    ours(draw("linear", 0, 2000)[0])  # loads the libraries, as the peer's imports do
    print_head("World", "Method", "Error", "Worst", "Covered", "Width", "Seconds", "Times as fast")
    for place, kind in enumerate(TERMS):
        results = []
        for log in range(arguments.logs):
            table, truth = draw(kind, arguments.first_seed + 1000 * place + log)
            seconds, found = timed(lambda table=table: ours(table))
            results.append(np.array([[*found, seconds], doubleml(table)]) - [*[truth] * 3, 0])
        own, theirs = np.transpose(results, (1, 2, 0))
        for method, (errors, low, high, seconds) in {"gym_ope": own, "DoubleML": theirs}.items():
            ratios = theirs[3] / seconds
            print_row(
                kind,
                method,
                f"{np.sqrt(np.mean(errors**2)):.4f}",
                f"{np.abs(errors).max():.4f}",
                f"{np.sum((low < 0) & (high > 0))}/{len(low)}",
                f"{np.mean(high - low):.3f}",
                f"{seconds.mean():.2f}",
                f"{ratios.mean():.1f} ({ratios.min():.1f})" * (method == "gym_ope"),
            )


if __name__ == "__main__":
    main()
