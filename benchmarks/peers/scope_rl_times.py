"""Time SCOPE-RL's PDIS interval and DR value on the arrays in an .npz file."""

import json
import sys
from functools import partial

import numpy as np
from speed_tools import allocated_megabytes, best_times

np.bool8 = np.bool_

from scope_rl.ope.discrete import DoublyRobust, PerDecisionImportanceSampling  # noqa: E402

inputs = dict(np.load(sys.argv[1]))
inputs |= {name: inputs[name].item() for name in ("step_per_trajectory", "gamma")}
pdis = partial(PerDecisionImportanceSampling().estimate_interval, random_state=0, **inputs)
dr = partial(DoublyRobust().estimate_policy_value, **inputs)
results = {
    "PDIS": [*best_times(pdis, repeats=3), allocated_megabytes(pdis), pdis()["mean"]],
    "DR": [*best_times(dr), allocated_megabytes(dr), dr()],
}
print(json.dumps(results))
