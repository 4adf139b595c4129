"""Error and coverage of SCOPE and its relatives on the sparse grid.

python benchmarks/scope_grid.py
"""

from functools import partial

import gymnasium as gym

from gym_ope import reference_policy
from gym_ope.benchmark import Task, run
from gym_ope.benchmark.tables import markdown
from gym_ope.evaluators import DR, IS, PDIS, SCOPE, Auto

EVALUATORS = {
    "PDIS": PDIS(),
    "WIS": IS(weighted=True),
    "SCOPE, 30/70 split": SCOPE(train_share=0.3, baseline=False),
    "SCOPE": SCOPE(),
    "DR": DR(),
    "Auto": Auto(),
}
SETTINGS = [(0.3, 0.1, 1000), (0.7, 0.3, 1000), (1.0, 0.3, 1000), (0.3, 0.0, 200)]

if __name__ == "__main__":
    env = gym.make("SparseGrid-v0")
    safe = partial(reference_policy, env, "safe")
    tasks = {
        f"{logged} / {target}, {size}": Task(
            env, safe(epsilon=logged), {"target": safe(epsilon=target)}, size, 0.98
        )
        for logged, target, size in SETTINGS
    }
    rows = [
        [task, *(f"{row.mse:.3g} ({row.coverage:.0%})" for row in cells.itertuples())]
        for task, cells in run(EVALUATORS, tasks, n_logs=200).groupby("task", sort=False)
    ]
    print(markdown(["Behaviour / target epsilon, episodes", *EVALUATORS], rows))
