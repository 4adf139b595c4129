"""Score an evaluator on fresh draws of worlds. Run `python -m gym_ope.benchmark.harness`."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer
from joblib import delayed

from gym_ope import evaluators
from gym_ope.benchmark.tables import markdown, update_page
from gym_ope.benchmark.worlds import KINDS, draw
from gym_ope.evaluators import Evaluator, compare
from gym_ope.inference.comparison import BEHAVIOUR
from gym_ope.parallel import pool
from gym_ope.progress import track

FIRST_SEED = 10_000
_MISS_PENALTY = 2 / 0.05
_COLUMNS = {
    "logs": "Logs",
    "error": "Error",
    "coverage": "Coverage",
    "misled": "Reliable and missed",
    "reliable": "Reliable",
    "width": "Width",
    "score": "Interval score",
    "infinite": "Infinite",
    "gain_coverage": "Gains covered",
    "wrong_beats": 'Wrong "beats"',
    "seconds": "Seconds",
}
_SHARES = ("coverage", "misled", "reliable", "infinite", "gain_coverage", "wrong_beats")


def run_worlds(
    evaluator: Evaluator[Any] | None = None,
    kinds: Iterable[str] | None = None,
    *,
    n_logs: int = 100,
    first_seed: int = FIRST_SEED,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Draw `n_logs` worlds of each kind, log each once, and compare its two targets.

    A row is one target's value, or one difference. `scale` is the standard deviation of the
    returns of the targets and the behaviour together. `summarise_worlds` makes the figures.

    >>> trials = run_worlds(kinds=["table"], n_logs=2)
    >>> len(trials), int(summarise_worlds(trials).loc["table", "logs"])
    (10, 2)
    """
    draws = [(kind, first_seed + log) for kind in kinds or KINDS for log in range(n_logs)]
    found = pool(n_jobs)(delayed(_trial)(evaluator, *each) for each in draws)
    return pd.DataFrame(
        [row for _, rows in zip(track(draws, "Worlds"), found, strict=True) for row in rows]
    )


def summarise_worlds(trials: pd.DataFrame) -> pd.DataFrame:
    """A row for each kind. Errors (root mean square), widths and scores (medians) are in scales.

    The interval score is the width plus 40 times any distance to the truth. `infinite` counts the
    infinite intervals of worlds that are answerable; each of those is a miss too.
    """
    low, high, truth, scale = (trials[name] for name in ("low", "high", "truth", "scale"))
    fails = np.isinf(high - low) & trials["answerable"]
    miss = (low - truth).clip(lower=0) + (truth - high).clip(lower=0)
    marked = trials.assign(
        error=((trials["value"] - truth) / scale) ** 2,
        coverage=(miss == 0) & ~fails,
        reliable=trials["verdict"] == "reliable",
        misled=(trials["verdict"] == "reliable") & (miss > 0),
        width=(high - low) / scale,
        score=(high - low + _MISS_PENALTY * miss) / scale,
        infinite=fails,
        wrong_beats=((low > 0) & (truth <= 0)) | ((high < 0) & (truth >= 0)),
    )
    values, gains = (
        marked[marked["is_gain"] == flag].groupby("kind", sort=False) for flag in (False, True)
    )
    means = dict.fromkeys(
        ("error", "coverage", "misled", "reliable", "infinite", "seconds"), "mean"
    )
    table = values.agg({"seed": "nunique", "width": "median", "score": "median", **means})
    wrong = marked[marked["is_gain"]].groupby(["kind", "seed"])["wrong_beats"].any()
    return table.assign(
        logs=table["seed"],
        error=np.sqrt(table["error"]),
        gain_coverage=gains["coverage"].mean(),
        wrong_beats=wrong.groupby("kind").mean(),
    )[list(_COLUMNS)]


def report(summary: pd.DataFrame) -> str:
    """The summary as Markdown, with the mean and the worst of each column."""
    worst = summary.max()
    for name in ("logs", "coverage", "reliable", "gain_coverage"):
        worst[name] = summary[name].min()
    rows = {**dict(summary.iterrows()), "**Mean**": summary.mean(), "**Worst**": worst}
    cells = (
        [
            kind,
            f"{row['logs']:.0f}",
            *(f"{x:.1%}" if name in _SHARES else f"{x:.2f}" for name, x in row[1:].items()),
        ]
        for kind, row in rows.items()
    )
    return markdown(["World", *_COLUMNS.values()], cells)


def _trial(evaluator: Evaluator[Any] | None, kind: str, seed: int) -> list[dict[str, Any]]:
    world = draw(kind, seed)
    data, targets = (
        world.log(np.random.default_rng(seed)),
        dict(zip("AB", world.targets, strict=True)),
    )
    started = time.process_time()
    found = compare(data, targets, seed=seed, evaluator=evaluator)
    seconds = time.process_time() - started
    policies = {**targets, BEHAVIOUR: world.behaviour}
    returns = {name: world.returns(policy, seed + 1) for name, policy in policies.items()}
    truths = {name: float(own.mean()) for name, own in returns.items()}
    answers: list[tuple[str, Any, float]] = [(name, found[name], truths[name]) for name in targets]
    for one, other in (("A", "B"), ("A", BEHAVIOUR), ("B", BEHAVIOUR)):
        answers.append(
            (f"{one} - {other}", found.difference(one, other), truths[one] - truths[other])
        )
    shared = {
        "kind": kind,
        "seed": seed,
        "answerable": world.answerable,
        "scale": float(np.std(list(returns.values()))),
        "seconds": seconds,
    }
    return [
        {
            **shared,
            "question": name,
            "is_gain": name not in targets,
            "truth": truth,
            "value": answer.value,
            "low": answer.interval[0],
            "high": answer.interval[1],
            "verdict": answer.verdict,
            "reason": answer.reason,
        }
        for name, answer, truth in answers
    ]


def main(
    kinds: Annotated[list[str] | None, typer.Argument(help="All of them by default.")] = None,
    evaluator: Annotated[str, typer.Option(help="A class in gym_ope.evaluators.")] = "Auto",
    logs: Annotated[int, typer.Option(min=1, help="For each kind.")] = 100,
    first_seed: Annotated[int, typer.Option(help="Change it for fresh draws.")] = FIRST_SEED,
    page: Annotated[Path | None, typer.Option(help="A Markdown page to update.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Keeps every answer.")] = None,
    jobs: Annotated[int | None, typer.Option(help="Worker processes.")] = None,
) -> None:
    """Measure error, coverage and misleading verdicts on fresh draws of worlds."""
    chosen = getattr(evaluators, evaluator)()
    trials = run_worlds(chosen, kinds, n_logs=logs, first_seed=first_seed, n_jobs=jobs)
    if csv is not None:
        trials.to_csv(csv, index=False)
    typer.echo(text := report(summarise_worlds(trials)))
    if page is not None:
        update_page(page, "worlds", text)


if __name__ == "__main__":
    typer.run(main)
