"""Coverage on simulated patient tables with gaps, dropout and sites.

python benchmarks/records.py --logs 100
python benchmarks/records.py --large
"""

import argparse
import resource
import time
from functools import cache

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.special import expit, softmax

import gym_ope

VISITS, SITES = 5, 20
MEASURED = ["severity", "marker"]
FLAWS = {
    "complete": {},
    "30% missing": {"missing": 0.3},
    "20% dropout": {"dropout": True},
    "20 sites": {"sites": True},
    "all together": {"missing": 0.3, "dropout": True, "sites": True},
}


def usual_care(rows):
    wish = 0.5 * rows["severity"].to_numpy() + 0.3 * rows["marker"].to_numpy()
    return softmax(np.outer(wish, [-1, 0, 1]) + np.array([0.4, 0.2, -0.4]), axis=1)


def by_marker(rows):
    """The drug helps those with a high marker, and harms the rest."""
    return np.digitize(rows["marker"], [-0.3, 0.4])


def simulate(n, rng, rule=None, missing=0.0, dropout=False, sites=False, visits=VISITS):
    """A table, and the share who survive. Doctors and rules see each value as last measured."""
    count = SITES if rule is None and n < 100_000 else n
    site = rng.integers(count, size=n)
    mix, care = rng.normal(0, 0.4 * sites, (2, count))[:, site]
    age = rng.normal(65, 10, n).round()
    true = np.column_stack([rng.normal(size=n) + mix, rng.normal(size=n)])
    seen, tables = np.zeros_like(true), []
    alive, followed = np.ones((2, n), bool)
    for visit in range(visits):
        is_missing = rng.random(true.shape) < missing
        seen = np.where(is_missing, seen, true)
        rows = pd.DataFrame(seen, columns=MEASURED)
        dose = (usual_care(rows).cumsum(axis=1) < rng.random((n, 1))).sum(axis=1)
        dose = dose if rule is None else rule(rows)
        rows[MEASURED] = np.where(is_missing, np.nan, true)
        severity = 0.85 * true[:, 0] - 0.3 * dose * np.tanh(true[:, 1]) + rng.normal(0, 0.5, n)
        dies = rng.random(n) < expit(-3 + 1.1 * severity + 0.03 * (age - 65) + care)
        ends = dies | (visit == visits - 1)
        leaves = rng.random(n) < dropout * expit(-3.2 + 1.1 * seen[:, 0] + 0.2 * dose)
        rows = rows.assign(patient=np.arange(n), visit=visit, site=site, age=age, dose=dose)
        tables.append(rows.assign(survived=np.where(ends, ~dies, np.nan))[alive & followed])
        alive, followed = alive & ~dies, followed & ~leaves
        true = np.column_stack([severity, 0.8 * true[:, 1] + rng.normal(0, 0.6, n)])
    return pd.concat(tables, ignore_index=True), alive.mean()


@cache
def truths(flaw):
    rng = np.random.default_rng(0)
    usual, rule = (simulate(1_000_000, rng, each, **FLAWS[flaw])[1] for each in (None, by_marker))
    return {"usual care": usual, "rule": rule, "gain": rule - usual}


def read(table, flaw, more=()):
    return gym_ope.Dataset.from_dataframe(
        table,
        episode="patient",
        step="visit",
        observations=[*MEASURED, "age", *more],
        action="dose",
        outcome="survived",
        cluster="site" if FLAWS[flaw].get("sites") else None,
    )


def trial(flaw, patients, seed):
    table, _ = simulate(patients, np.random.default_rng([1, seed]), **FLAWS[flaw])
    data, started = read(table, flaw), time.process_time()
    found = gym_ope.compare(data, {"rule": data.policy_from_rows(by_marker)})
    seconds, lost = time.process_time() - started, 1 - data.finished.mean()
    answers = {
        "usual care": found.behaviour,
        "rule": found["rule"],
        "gain": found.difference("rule"),
    }
    return [
        {"table": flaw, "of": name, "value": each.value, "lost": lost, "seconds": seconds}
        | dict(zip(("low", "high"), each.interval, strict=True))
        for name, each in answers.items()
    ]


def large(rng):
    """Time and memory for 20,000 patients, 30 visits and 45 columns, with every flaw."""
    flaw = "all together"
    table, _ = simulate(20_000, rng, visits=30, **FLAWS[flaw])
    labs = [f"lab_{k}" for k in range(42)]
    for lab in labs:
        noisy = 0.3 * table["severity"].fillna(0) + rng.normal(size=len(table))
        table[lab] = noisy.mask(rng.random(len(table)) < 0.3)
    started = time.process_time()
    data = read(table, flaw, labs)
    print(gym_ope.compare(data, {"rule": data.policy_from_rows(by_marker)}))
    seconds, peak = time.process_time() - started, resource.getrusage(0).ru_maxrss / 1e6
    truth = simulate(300_000, rng, by_marker, visits=30, **FLAWS[flaw])[1]
    print(f"{len(table):,} rows: {seconds:.0f} CPU s, {peak:.2f} GB. The rule's truth: {truth:.3f}")


def summary(trials):
    """From columns "value", "low", "high" and "truth"."""
    errors = trials["value"] - trials["truth"]
    return pd.Series(
        {
            "truth": trials["truth"].mean(),
            "bias": errors.mean(),
            "error": np.sqrt(np.mean(errors**2)),
            "worst": errors.abs().max(),
            "covered": trials["truth"].between(trials["low"], trials["high"]).mean(),
            "width": (trials["high"] - trials["low"]).median(),
        }
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    parser.add_argument("--patients", type=int, default=1000)
    parser.add_argument("--tables", nargs="*", default=list(FLAWS))
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--large", action="store_true", help=large.__doc__)
    options = parser.parse_args()
    if options.large:
        return large(np.random.default_rng(options.first))
    seeds = range(options.first, options.first + options.logs)
    for flaw in options.tables:
        logs = Parallel(options.jobs)(delayed(trial)(flaw, options.patients, k) for k in seeds)
        trials = pd.DataFrame([row for rows in logs for row in rows])
        trials["truth"] = trials["of"].map(truths(flaw))
        lost, seconds = trials[["lost", "seconds"]].median()
        print(f"\n{flaw}: {lost:.0%} lost, {seconds:.1f} CPU seconds a log")
        print(trials.groupby("of", sort=False).apply(summary).round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
