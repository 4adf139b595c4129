"""Score methods on the corpus: `python -m benchmarks.corpus [NAME or PART ...]`.

The parts are "development" and "aside", which hold plants, and "robots". Tune nothing on the
systems that are set aside. docs/systems.md says what to install.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import pandas as pd

from benchmarks.corpus.figures import study, study_ridge
from benchmarks.corpus.generated import dosing, plant
from benchmarks.corpus.plants import PLANTS
from benchmarks.corpus.robots import ROBOTS, robot
from benchmarks.speed_tools import print_head, print_row
from gym_ope.evaluators import Auto, MCTSMoE

GENERATED = [
    *(
        plant(trait, seed)
        for trait in ("dead-time", "drift", "traits", "seasons")
        for seed in (1, 2)
    ),
    *(plant(trait, 101) for trait in ("dead-time", "seasons", "jumps", "wear")),
    *map(dosing, (1, 2, 101)),
]
SYSTEMS = {system.name: system for system in (*PLANTS, *GENERATED)}
ASIDE = ["pendulum", "tanks", "hiv", *(name for name in SYSTEMS if name.endswith("-101"))]
ROBOTS_ASIDE = ["Walker2d-pooled", "BipedalWalker-pooled", "BipedalWalker-deployed"]
PARTS = {
    "development": [name for name in SYSTEMS if name not in ASIDE],
    "aside": ASIDE,
    "robots": list(ROBOTS),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["development", "aside"])
    parser.add_argument(
        "--methods", nargs="+", choices=["Auto", "ridge", "MCTSMoE"], default=["Auto"]
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--steps", type=int, help="In each log, in place of the system's own.")
    parser.add_argument("--zoo", type=Path, help="A clone of DLR-RM/rl-trained-agents, for robots.")
    parser.add_argument("--cache", type=Path, default=Path(".corpus_cache"))
    parser.add_argument("--csv", type=Path, help="Gains a row for each log.")
    parser.add_argument("--effort", type=float, default=1.0)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    evaluators = {
        "Auto": Auto(effort=arguments.effort, device=arguments.device),
        "MCTSMoE": MCTSMoE(),
    }
    figures = "error", "gain error", "Spearman", "covered", "width", "settled", "wrong", "seconds"
    print_head("system", "method", "seed", *figures)
    for name in (name for each in arguments.names for name in PARTS.get(each, [each])):
        system = SYSTEMS.get(name) or robot(arguments.zoo, name)
        system = replace(system, cache=arguments.cache)
        for method, seed in ((m, s) for m in arguments.methods for s in arguments.seeds):
            if method == "ridge":
                found = study_ridge(system, seed, arguments.steps)
            else:
                found = study(system, seed, evaluators[method], arguments.steps)
            cells = (f"{found[x]:.2f}" if x in found else "" for x in figures)
            print_row(name, method, str(seed), *cells)
            if (path := arguments.csv) is not None:
                part = "aside" if name in ASIDE + ROBOTS_ASIDE else "development"
                row = {"system": name, "part": part, "method": method, "seed": seed}
                row |= {x: found.get(x) for x in figures}
                pd.DataFrame([row]).round(3).to_csv(
                    path, mode="a", header=not path.exists(), index=False
                )


if __name__ == "__main__":
    main()
