"""Names that look like markup, and a table that has them."""

import numpy as np
import pandas as pd

import gym_ope

NAMES = ["<script>alert(1)</script>", r"$\frac{ & 5$ {{7*7}}", "_hidden"]
COST, WARD, WARDS = "<b>cost $x^$</b>", r"ward $\oops$", ["$a_$", "<i>icu"]


def odd_table():
    rng, rows = np.random.default_rng(0), np.arange(240)
    cost, action = rng.normal(size=240), rng.integers(2, size=240)
    frame = pd.DataFrame({"episode": rows // 3, "step": rows % 3, "action": action, COST: cost})
    frame = frame.assign(reward=cost + action, propensity=0.5, **{WARD: rng.choice(WARDS, 240)})
    return gym_ope.Dataset.from_dataframe(frame, observations=[COST, WARD], action_labels=[0, 1, 2])


def keyed(ax):
    """Each legend entry's text."""
    return [text.get_text() for text in ax.get_legend().get_texts()]
