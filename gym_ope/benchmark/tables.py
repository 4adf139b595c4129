"""The suite's results as the Markdown tables of the manual."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binom

from gym_ope.benchmark.tasks import CONTINUOUS, ENOUGH, RANKING, SCARCE

_CELL = ["task", "target"]


def markdown(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    cells = [[f"{x:.3g}" if isinstance(x, float) else str(x) for x in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *cells])


def update_page(page: Path, name: str, text: str) -> None:
    """Rewrite what stands between the page's marks `<!-- name -->` and `<!-- end of name -->`."""
    marked = re.compile(rf"(?s)(?<=<!-- {name} -->\n).*(?=<!-- end of {name} -->)")
    page.write_text(marked.sub(lambda _: f"\n{text}\n\n", page.read_text()))


def report(results: pd.DataFrame) -> str:
    auto = results[results["evaluator"] == "Auto"].set_index(_CELL)
    others = results[results["evaluator"] != "Auto"]
    best = others.sort_values("mse").groupby(_CELL).first()
    cells = auto[auto["group"] != RANKING]
    rows = [
        (*cell, row.truth, row.logs, row.mse, row.coverage, row.width, row.seconds, *rival)
        for cell, row in cells.iterrows()
        for rival in [best.loc[cell, ["evaluator", "mse"]]]
    ]
    header = ["Task", "Target", "Value", "Logs", "MSE", "Coverage", "Width", "Seconds"]
    ranked = results[results["group"] == RANKING].groupby(["task", "evaluator"], sort=False)
    ranks = ranked[["spearman", "regret", "coverage"]].mean().reset_index().to_numpy()
    coverage = results[~results["evaluator"].str.endswith("FQE")].groupby("evaluator", sort=False)
    spread = coverage["coverage"].agg(["size", "mean", "min"]).itertuples()
    tables = {
        "Summary": markdown(["Measure", "Auto"], _summary(auto, others)),
        "Auto in each cell": markdown([*header, "Best baseline", "Its MSE"], rows),
        "Ranking": markdown(["Task", "Evaluator", "Spearman", "Regret", "Coverage"], ranks),
        "Coverage of every evaluator": markdown(["Evaluator", "Cells", "Mean", "Least"], spread),
    }
    return "\n\n".join(f"### {title}\n\n{table}" for title, table in tables.items())


def _summary(auto: pd.DataFrame, others: pd.DataFrame) -> list[tuple[str, str]]:
    def against(group: str, rivals: pd.DataFrame) -> str:
        own = auto[auto["group"] == group]
        return _spread(own["mse"] / rivals.groupby(_CELL)["mse"].min().reindex(own.index))

    enough = auto[auto["group"] == ENOUGH]
    usual = others[others["evaluator"].isin(["WIS", "zero-filled FQE"])]
    cartpole = auto[auto.index.get_level_values("task") == "CartPole 200"]
    short = binom.cdf(np.round(auto["coverage"] * auto["logs"]), auto["logs"], 0.92) < 0.025
    ideal = 2 * 1.96 * np.sqrt(enough["bound"])
    spearman = auto[auto["group"] == RANKING].groupby("task", sort=False)["spearman"].first()
    return [
        ("Enough data: MSE / efficiency bound", _spread(enough["mse"] / enough["bound"])),
        ("Enough data: width / the bound's", _spread(enough["width"] / ideal)),
        ("Scarce data: MSE / better of WIS and zero-filled FQE", against(SCARCE, usual)),
        ("CartPole 200: RMSE / value", _list(cartpole["mse"] ** 0.5 / cartpole["truth"])),
        ("CartPole 200: width / value", _list(cartpole["width"] / cartpole["truth"])),
        ("Continuous states: MSE / best baseline", against(CONTINUOUS, others)),
        ("Ten checkpoints: Spearman", _list(spearman)),
        ("Cells whose coverage is significantly below 0.92", f"{short.sum()} of {len(auto)}"),
    ]


def _spread(ratios: pd.Series) -> str:
    return f"{np.exp(np.log(ratios).mean()):.2g} (worst {ratios.max():.2g})"


def _list(numbers: pd.Series) -> str:
    return ", ".join(f"{number:.2g}" for number in numbers)
