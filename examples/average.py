"""Fits a line to data that is spread over the ranks, with the collectives library and NumPy.

rankwatch run -- torchrun --nproc-per-node 2 examples/average.py
"""

import numpy as np

import rankwatch
from rankwatch import collectives

with collectives.init(backend="gloo") as comm:
    inputs = np.random.default_rng(comm.rank).normal(size=(256, 3))
    targets = inputs @ [2.0, -1.0, 0.5]
    weights = np.zeros(3)
    for _ in range(100):
        rankwatch.step()
        gradient = inputs.T @ (inputs @ weights - targets) / len(inputs)
        weights -= 0.2 * comm.all_reduce(gradient, op="avg")
    comm.barrier(timeout=30)
    if comm.rank == 0:
        print("weights:", weights.round(3))
