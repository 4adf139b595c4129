"""Run the suite on `Auto` and its baselines, and write the tables."""

from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer

from gym_ope.benchmark.baselines import WEIGHTED, NeuralFQE, ZeroFilledFQE
from gym_ope.benchmark.suite import built_in, run_trials, summarise
from gym_ope.benchmark.tables import report, update_page
from gym_ope.benchmark.tasks import CONTINUOUS, ENOUGH, RANKING, SCARCE, task_names
from gym_ope.evaluators import Auto, Evaluator
from gym_ope.progress import track

_FIRST_SEED = 1000


def main(
    tasks: Annotated[list[str] | None, typer.Argument(help="All of them by default.")] = None,
    logs: Annotated[
        int, typer.Option(min=1, help="For each task; five times as many if finite.")
    ] = 12,
    neural_logs: Annotated[int, typer.Option(min=0, help="Neural FQE is slow.")] = 2,
    agents: Annotated[Path, typer.Option(help="Keeps trained agents.")] = Path("benchmark-agents"),
    page: Annotated[Path | None, typer.Option(help="A Markdown page to update.")] = None,
    jobs: Annotated[int | None, typer.Option(help="Worker processes.")] = None,
) -> None:
    """Measure the accuracy and coverage of Auto and its baselines."""
    trials = []
    for name in track(tasks or task_names(), "Tasks"):
        task = built_in(name, agents)
        evaluators: dict[str, Evaluator[Any]] = {"Auto": Auto(), **WEIGHTED}
        count = 5 * logs if task.group in (ENOUGH, SCARCE) else logs
        if task.group in (ENOUGH, SCARCE):
            evaluators["zero-filled FQE"] = ZeroFilledFQE()
        if task.group == RANKING:
            evaluators, count = {"Auto": Auto(), "WIS": WEIGHTED["WIS"]}, max(logs // 4, 1)
        seeds = range(_FIRST_SEED, _FIRST_SEED + count)
        trials.append(run_trials(name, task, evaluators, seeds, jobs))
        if task.group == CONTINUOUS and neural_logs:
            trials.append(
                run_trials(name, task, {"neural FQE": NeuralFQE()}, seeds[:neural_logs], jobs)
            )
    text = report(summarise(pd.concat(trials)))
    typer.echo(text)
    if page is not None:
        update_page(page, "results", text)


if __name__ == "__main__":
    typer.run(main)
