"""Train d3rlpy's default FQE, with standardised observations, for each target of a zoo task.

Arguments: the pickled task, and gamma.
"""

import json
import pickle
import sys
from pathlib import Path

import d3rlpy
import numpy as np
import torch
from speed_tools import timed

UPDATES = 30_000

(observations, actions, *rest), offsets, targets = pickle.loads(Path(sys.argv[1]).read_bytes())
observations, is_discrete = observations.astype(np.float32), actions.ndim == 1
rest[2] = rest[2] & ~rest[1]
buffer = d3rlpy.dataset.MDPDataset(observations, actions, *rest)
mean, deviation = observations.mean(axis=0), observations.std(axis=0)
scaler = d3rlpy.preprocessing.StandardObservationScaler(mean, deviation, eps=0.0)
starts = observations[offsets[:-1]]


def value(target):
    d3rlpy.seed(0)
    holder = (d3rlpy.algos.DQNConfig if is_discrete else d3rlpy.algos.DDPGConfig)().create()
    holder.build_with_dataset(buffer)

    def act(standard):
        return torch.from_numpy(target(standard.numpy() * deviation + mean))

    holder.impl.inner_predict_best_action = act
    config = d3rlpy.ope.FQEConfig(gamma=float(sys.argv[2]), observation_scaler=scaler)
    fqe = (d3rlpy.ope.DiscreteFQE if is_discrete else d3rlpy.ope.FQE)(holder, config)
    fqe.build_with_dataset(buffer)
    for _ in range(UPDATES):
        fqe.update(buffer.sample_transition_batch(fqe.batch_size))
    return float(fqe.predict_value(starts, target(starts)).mean())


print(json.dumps(timed(lambda: [value(target) for target in targets])))
