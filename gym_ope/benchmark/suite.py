"""Run evaluators on many logs of each task, and measure their errors."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import delayed

from gym_ope.benchmark.tasks import TASKS, Task
from gym_ope.evaluators import Evaluator
from gym_ope.evaluators.base import solve
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.parallel import pool
from gym_ope.recording import collect


def run(
    evaluators: Mapping[str, Evaluator[Any]],
    tasks: Iterable[str] | Mapping[str, Task] | None = None,
    *,
    n_logs: int = 20,
    first_seed: int = 1000,
    agents: str | Path = "benchmark-agents",
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """One row for each task, target and evaluator.

    The columns are the true value, `mse`, `coverage` and median `width` of the 95% intervals, CPU
    `seconds`, and over a task's targets the mean `spearman` and the `regret` of the top pick.

    Args:
        tasks: Names from `task_names()`, or your own `Task`s by name. All built-in ones by default.
        agents: Where the agents that tasks train are kept.

    >>> from gym_ope.evaluators import DR
    >>> table = run({"DR": DR()}, ["SparseGrid 1000"], n_logs=3)
    >>> table["target"].tolist(), bool(table["mse"].iloc[0] < 0.1)
    (['near', 'far'], True)
    """
    if not isinstance(tasks, Mapping):
        tasks = {name: built_in(name, agents) for name in (TASKS if tasks is None else tasks)}
    seeds = range(first_seed, first_seed + n_logs)
    trials = [run_trials(name, task, evaluators, seeds, n_jobs) for name, task in tasks.items()]
    return summarise(pd.concat(trials))


def built_in(name: str, agents: str | Path) -> Task:
    if name not in TASKS:
        raise ValueError(f"There is no task {name!r}. Choose among {list(TASKS)}.")
    return TASKS[name](Path(agents))


def run_trials(
    name: str,
    task: Task,
    evaluators: Mapping[str, Evaluator[Any]],
    seeds: range,
    n_jobs: int | None,
) -> pd.DataFrame:
    """One row for each seed, target and evaluator."""
    datasets = (collect(task.env, task.behaviour, task.n_episodes, seed=seed) for seed in seeds)
    logs = pool(n_jobs)(
        delayed(_trial)(
            FittedLog(data, task.gamma, seed), task.targets, evaluators, seed, seed == seeds[0]
        )
        for seed, data in zip(seeds, datasets, strict=True)
    )
    trials = pd.DataFrame([row for rows in logs for row in rows])
    targets = trials["target"]
    return trials.assign(
        task=name, group=task.group, truth=targets.map(task.truths), bound=targets.map(task.bounds)
    )


def summarise(trials: pd.DataFrame) -> pd.DataFrame:
    trials = trials.reset_index(drop=True).assign(
        mse=lambda t: (t["value"] - t["truth"]) ** 2,
        coverage=lambda t: (t["low"] <= t["truth"]) & (t["truth"] <= t["high"]),
        width=lambda t: t["high"] - t["low"],
    )
    summaries = dict.fromkeys(("truth", "bound"), "first") | {"seed": "size", "width": "median"}
    summaries |= dict.fromkeys(("mse", "coverage", "seconds"), "mean")
    cells = trials.groupby(["task", "group", "target", "evaluator"], sort=False).agg(summaries)
    choices = trials.groupby(["task", "evaluator", "seed"])[["value", "truth"]].apply(_choice)
    ranking = choices.groupby(["task", "evaluator"]).mean().reset_index()
    cells = cells.rename(columns={"seed": "logs"}).reset_index()
    return cells.merge(ranking, how="left", on=["task", "evaluator"])


def _choice(trial: pd.DataFrame) -> pd.Series:
    values, truths = trial["value"], trial["truth"]
    varies = values.nunique() > 1 and truths.nunique() > 1
    spearman = values.corr(truths, method="spearman") if varies else 0.0
    return pd.Series({"spearman": spearman, "regret": truths.max() - truths[values.idxmax()]})


def _trial(
    log: FittedLog,
    targets: Mapping[str, Any],
    evaluators: Mapping[str, Evaluator[Any]],
    seed: int,
    timed: bool,
) -> list[dict[str, Any]]:
    """Evaluators share what they fit, except in the one trial that times them."""
    rows = []
    for target, policy in targets.items():
        shared = Problem(log, policy)
        for name, evaluator in evaluators.items():
            started = time.process_time()
            problem = Problem(FittedLog(log.data, log.gamma, seed), policy) if timed else shared
            estimate = solve(evaluator, problem)
            seconds = time.process_time() - started if timed else np.nan
            low, high = estimate.interval
            labels = {"seed": seed, "target": target, "evaluator": name, "seconds": seconds}
            rows.append({**labels, "value": estimate.value, "low": low, "high": high})
        shared.close()
    log.close()
    return rows
