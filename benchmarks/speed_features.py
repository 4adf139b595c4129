"""Each question about records and operations, on a small log and on one 20 times as large.

Run `python benchmarks/speed_features.py [patients] [stock] [others]`; all by default.
"""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import records
from operations import Battery, Catalogue, Inventory, Queue
from questions import METRICS
from speed_interfaces import command
from speed_tools import print_head, print_row, timed

import gym_ope
from gym_ope.evaluators import Auto

COLUMNS = {
    "episode": "patient",
    "step": "visit",
    "cluster": "site",
    "action": "dose",
    "outcome": "survived",
}
OBSERVED = [*records.MEASURED, "age"]


def patients(scale, rng, folder):
    """Five visits, with gaps, dropout and sites, and no propensities."""
    table = records.simulate(500 * scale, rng, **records.FLAWS["all together"])[0]
    table.to_csv(path := folder / "visits.csv", index=False)
    data = yield "`from_table`", partial(read_visits, path)
    rule = data.policy_from_rows(records.by_marker)
    yield from questions(data, rule, "age", folder)
    usual = gym_ope.behaviour_policy(data).modified(lambda rows: rows["dose"].clip(upper=1))
    yield "`evaluate`, of modified usual care", partial(gym_ope.evaluate, data, usual)
    yield "`sensitivity`", lambda: repr(gym_ope.sensitivity(data, rule, odds_ratio=1.5))
    options = [word for key, name in COLUMNS.items() for word in (f"--{key}", name)]
    options += "--observations", ",".join(OBSERVED), "--rule", "--report", folder / "page.html"
    source = f"{records.__file__}:by_marker"
    yield "`gym-ope compare --report`", command("compare", path, source, *options)


def read_visits(path):
    return gym_ope.Dataset.from_table(path, observations=OBSERVED, **COLUMNS)


def stock(scale, rng, folder):
    """Years of 52 weekly orders."""
    world, wrong = Inventory(), Inventory(0.8)
    data = world.log(world.base_stock(38, 6, jitter=6), 50 * scale, rng)
    target = world.base_stock(34, 12)
    yield from questions(data, target, "observation_4", folder)
    policies = {"new": target, "lean": world.base_stock(30, 12)}
    yield "`plan_logging`, for two", partial(gym_ope.plan_logging, data, policies, width=10)
    more = partial(gym_ope.compare, replace(data), {"new": target}, metrics=METRICS)
    yield "`compare`, with five metrics", more
    informed = Auto(simulator=lambda seen, acts, rng: (*wrong.step(seen, acts, rng)[:2], False))
    yield "`Auto(simulator=)`", partial(informed.evaluate, data, target)


def questions(data, policy, column, folder):
    comparison = yield "`compare`", partial(gym_ope.compare, data, {"new": policy})
    yield "`report`", partial(comparison.report, folder / "report.html")
    yield "`by`", lambda: repr(comparison.by(column))
    yield "`explain`", partial(comparison.explain, "new")
    yield "A second `evaluate`", partial(gym_ope.evaluate, data, policy)
    yield "`return_distribution`", lambda: repr(gym_ope.return_distribution(data, policy))


def others(scale, rng, folder):
    queue, battery, shop = Queue(), Battery(), Catalogue()
    data = queue.log(queue.admit([1, 2, 3], epsilon=0.3), 1, rng, 2000 * scale)
    average = partial(gym_ope.evaluate, data, queue.admit([0, 2, 4]), average=True)
    yield "`average=True`, on a queue", average
    data, rule = battery.log(battery.timer(0.5, noise=0.5), 40 * scale, rng), battery.timer(0.8)
    yield "`evaluate`, on a battery", partial(gym_ope.evaluate, data, rule)
    yield "The same with `exogenous=`", partial(Auto(exogenous=[1, 2, 3]).evaluate, data, rule)
    data = shop.log(shop.ranker(epsilon=1.0), 2000 * scale, rng)
    described = partial(Auto(action_features=shop.features).evaluate, data, shop.ranker())
    yield "`action_features=`, on 1,000 items", described


def seconds(study, scale):
    """A study yields each name with its work, or with its time, and is sent the work's result."""
    found, result = {}, None
    with tempfile.TemporaryDirectory() as folder:
        steps = study(scale, np.random.default_rng(scale), Path(folder))
        while True:
            try:
                name, work = steps.send(result)
            except StopIteration:
                return found
            found[name], result = timed(work) if callable(work) else (work, None)


def main():
    for study in (patients, stock, others):
        if study.__name__ in sys.argv or not sys.argv[1:]:
            _, small, large = (seconds(study, scale) for scale in (1, 1, 20))  # One warms up.
            print_head(study.__name__, "Small", "20 times as large")
            for name in small:
                print_row(name, f"{small[name]:.2f}", f"{large[name]:.2f}")


if __name__ == "__main__":
    main()
