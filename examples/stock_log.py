"""Should a chain of shops order less? From a CSV of its orders to a decision.

The shops are simulated, so the true answer is known too.
"""

import numpy as np
import pandas as pd

import gym_ope


def order_up_to(rows, days):
    """Crates of two units, which bring the stock to so many days of demand."""
    return np.clip(np.round((days * rows["footfall"] - rows["stock"]) / 2), 0, 5).astype(int)


def trade(shops, days, slips, rng):
    """Two weeks. In a share `slips` of days, the manager orders at random."""
    rows, tables = pd.DataFrame({"stock": 4.0, "footfall": rng.uniform(2, 6, shops)}), []
    for day in range(14):
        slipped = rng.random(shops) < slips
        crates = np.where(slipped, rng.integers(6, size=shops), order_up_to(rows, days))
        chance = slips / 6 + (1 - slips) * (crates == order_up_to(rows, days))
        stock, demand = rows["stock"] + 2 * crates, rng.gamma(6, rows["footfall"] / 6)
        sold = np.minimum(stock, demand)
        waste = 0.3 * (stock - sold)
        tables.append(
            rows.assign(shop=np.arange(shops), day=day, crates=crates, propensity=chance).assign(
                profit=2 * sold - 3 * waste, waste=waste, unmet=demand - sold
            )
        )
        rows = rows.assign(stock=stock - sold - waste)
    return pd.concat(tables)


rng = np.random.default_rng(0)
trade(1000, days=1.9, slips=0.5, rng=rng).to_csv("orders.csv", index=False)

data = gym_ope.Dataset.from_table(
    "orders.csv",
    episode="shop",
    step="day",
    observations=["stock", "footfall"],
    action="crates",
    reward="profit",
    infos=["waste", "unmet"],
)
rules = {
    "lean": data.policy_from_rows(lambda rows: order_up_to(rows, 1.3)),
    "as written": data.policy_from_rows(lambda rows: order_up_to(rows, 1.9)),
}
comparison = gym_ope.compare(data, rules, metrics=["waste", "unmet"])
print(comparison)  # Which rule, and at what cost?
print(comparison.by("footfall"))  # For which shops?
print(comparison.explain("lean"))  # Why?
print(gym_ope.return_distribution(data, rules["lean"]))  # How bad is a bad fortnight?
print(comparison.conclusion)
comparison.report("decision.html", by="footfall")

truth = trade(100_000, days=1.3, slips=0, rng=rng)[["profit", "waste", "unmet"]].sum() / 100_000
print(f"The lean rule's true totals are {truth.round(2).to_dict()}.")
