"""Our answers on public tables, beside the published ones and DoubleML's.

pip install causaldata; pip download --no-deps obp
python benchmarks/public_data.py obp-0.4.1-py3-none-any.whl
"""

import sys
import tempfile
from zipfile import ZipFile

import numpy as np
import pandas as pd
from causaldata import nhefs, nsw_mixtape
from speed_tools import peer, print_head, print_row

import gym_ope

NHEFS = [
    "sex",
    "race",
    "age",
    "education",
    "smokeintensity",
    "smokeyrs",
    "exercise",
    "active",
    "wt71",
]
NSW = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]


def text(value, low, high, digits):
    return "{:,.{d}f} [{:,.{d}f}, {:,.{d}f}]".format(value, low, high, d=digits)


def effect(table, observations, action, outcome):
    data = gym_ope.Dataset.from_dataframe(
        table, episode=None, observations=observations, action=action, outcome=outcome
    )
    arms = {arm: data.policy_from_rows(lambda rows, arm=arm: arm) for arm in (0, 1)}
    gap = gym_ope.compare(data, arms).difference(1, 0, simultaneous=False)
    return gap.value, *gap.interval


def doubleml(table, observations, action, outcome, learners):
    """It takes no missing outcome, so those rows are left out."""
    table = table.dropna(subset=outcome)
    columns = pd.get_dummies(table[observations]).to_numpy(float)
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(
            file.name, x=columns, y=table[outcome].to_numpy(float), d=table[action].to_numpy(float)
        )
        return peer("doubleml_irm", file.name, learners)


def open_bandit(wheel):
    """From the uniform log, a policy that shows items as often as Thompson sampling did."""
    with ZipFile(wheel) as files:
        uniform, thompson = (
            pd.read_csv(files.open(f"obp/dataset/obd/{name}/all/all.csv"))
            for name in ("random", "bts")
        )
    shares = pd.crosstab(thompson["position"], thompson["item_id"], normalize="index")
    data = gym_ope.Dataset.from_dataframe(
        uniform,
        episode=None,
        observations=["position", *(f"user_feature_{k}" for k in range(4))],
        action="item_id",
        outcome="click",
        propensity="propensity_score",
    )
    found = gym_ope.evaluate(
        data,
        data.policy_from_rows(lambda rows: shares.loc[rows["position"]].reset_index(drop=True)),
    )
    weights = 80 * shares.to_numpy()[uniform["position"] - 1, uniform["item_id"]]
    plain = weights @ uniform["click"] / weights.sum()
    margin = 1.96 * np.linalg.norm(weights * (uniform["click"] - plain)) / weights.sum()
    print_head("Clicks in 1,000", "Thompson sampling's own log", "gym_ope", "Self-normalised IPW")
    print_row(
        "Open Bandit",
        f"{1000 * thompson['click'].mean():.1f}",
        text(*(1000 * np.array([found.value, *found.interval])), 1),
        text(*(1000 * np.array([plain, plain - margin, plain + margin])), 1),
    )


def main():
    studies = {
        "NHEFS, kg": ((nhefs.load_pandas().data, NHEFS, "qsmk", "wt82_71"), "3.4 to 3.5", 2),
        "NSW, dollars": ((nsw_mixtape.load_pandas().data, NSW, "treat", "re78"), "1,794", 0),
    }
    print_head("Effect", "Published", "gym_ope", "DoubleML, linear", "DoubleML, boosted trees")
    for name, (study, published, digits) in studies.items():
        theirs = (text(*doubleml(*study, each)[:3], digits) for each in ("linear", "trees"))
        print_row(name, published, text(*effect(*study), digits), *theirs)
    open_bandit(sys.argv[1])


if __name__ == "__main__":
    main()
