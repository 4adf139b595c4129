"""Train d3rlpy's default FQE until its value is within 5% of the truth, or its steps run out.

Arguments: the log as .npz, the target as TorchScript, gamma and the true value.
"""

import json
import sys

import d3rlpy
import numpy as np
import torch
from speed_tools import process_megabytes, timed

STEPS_BETWEEN_CHECKS, MOST_STEPS = 500, 60_000

log, network = dict(np.load(sys.argv[1])), torch.jit.load(sys.argv[2])
gamma, truth = map(float, sys.argv[3:])
starts = log.pop("starts")
d3rlpy.seed(0)
buffer = d3rlpy.dataset.MDPDataset(**log)
target = d3rlpy.algos.DQNConfig().create()
target.build_with_dataset(buffer)
target.impl.inner_predict_best_action = lambda observations: network(observations).argmax(dim=1)
fqe = d3rlpy.ope.DiscreteFQE(target, d3rlpy.ope.FQEConfig(gamma=gamma))
fqe.build_with_dataset(buffer)


def train():
    for _ in range(STEPS_BETWEEN_CHECKS):
        fqe.update(buffer.sample_transition_batch(fqe.batch_size))


seconds, value = 0.0, np.inf
while abs(value / truth - 1) > 0.05 and fqe.grad_step < MOST_STEPS:
    seconds += timed(train)[0]
    value = float(fqe.predict_value(starts, target.predict(starts)).mean())
print(json.dumps([seconds, process_megabytes(), value, fqe.grad_step]))
