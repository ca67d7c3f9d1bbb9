"""Trains a two-stage pipeline on the carrier, and checks its gradients against one process's.

    rankwatch run -- torchrun --nproc-per-node 2 examples/pipeline_1f1b.py

Each stage alternates one forward and one backward pass (1F1B). Nothing spells that order out: it
follows from how many micro-batches may wait between a stage's two passes.
"""

import argparse
import copy
import time

import torch
from torch import nn

from rankwatch.collectives.carrier import Carrier, Graph

MICRO_STEPS = 8
BATCH = 128


def loss_of(predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(predictions, targets, reduction="sum") / BATCH


def pipeline(model: nn.Sequential, inputs: torch.Tensor, targets: torch.Tensor) -> Graph:
    first, second = model

    def forward1(activation, target):
        activation.requires_grad_()  # it came from rank 0, without its history
        return activation, loss_of(second(activation), target)

    def backward1(activation_and_loss):
        activation, loss = activation_and_loss
        loss.backward()
        return activation.grad

    graph = Graph()
    graph.source("batch", lambda _: inputs, micro_steps=1, rank=0)
    graph.amplifier("split", lambda batch: batch.chunk(MICRO_STEPS), gives=MICRO_STEPS, rank=0)
    graph.source(
        "targets", lambda index: targets.chunk(MICRO_STEPS)[index], micro_steps=MICRO_STEPS, rank=1
    )
    graph.compute("forward0", first, rank=0)
    graph.compute("forward1", forward1, rank=1)
    graph.compute("backward1", backward1, rank=1)
    graph.sink("backward0", lambda activation, gradient: activation.backward(gradient), rank=0)
    graph.sink("loss", lambda activation_and_loss: activation_and_loss[1].item(), rank=1)

    graph.connect("batch", "split", "forward0", "forward1")
    graph.connect("targets", "forward1", "loss")
    graph.connect("forward0", "backward0", capacity=2)  # the stages from here to the end
    graph.connect("forward1", "backward1", capacity=1)
    graph.connect("backward1", "backward0")
    return graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--stall-rank", type=int, help="this rank sleeps for 30 s at step 10")
    options = parser.parse_args()

    torch.manual_seed(0)  # both ranks build the same model and data, and each trains its half
    model = nn.Sequential(
        nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh()),
        nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1)),
    )
    whole = copy.deepcopy(model)  # the same training in one process, to compare with
    inputs = torch.randn(BATCH, 32)
    targets = inputs[:, :4].sum(-1, keepdim=True)

    with Carrier(pipeline(model, inputs, targets)) as carrier:
        stage, reference = model[carrier.rank], whole[carrier.rank]
        for step in range(options.steps):
            if (carrier.rank, step) == (options.stall_rank, 10):
                time.sleep(30)
            results = carrier.run()
            loss_of(whole(inputs), targets).backward()
            for ours, theirs in zip(stage.parameters(), reference.parameters(), strict=True):
                torch.testing.assert_close(ours.grad, theirs.grad)
            with torch.no_grad():
                for parameter in (*stage.parameters(), *whole.parameters()):
                    parameter -= 0.02 * parameter.grad
                    parameter.grad = None
            if "loss" in results:
                print(f"step {step}: loss {sum(results['loss']):.4f}")
        print(f"stage {carrier.rank}: the gradients equal one process's in {options.steps} steps")


if __name__ == "__main__":
    main()
