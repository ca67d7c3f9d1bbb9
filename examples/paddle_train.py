"""Data-parallel training in PaddlePaddle, on CPUs. It knows nothing of rankwatch.

    export PADDLE_DISTRI_BACKEND=gloo GLOO_SOCKET_IFNAME=lo
    rankwatch run -- python -m paddle.distributed.launch --nproc_per_node 2 --host 127.0.0.1 \\
        examples/paddle_train.py --stall-rank 1
"""

import argparse
import time

import paddle
import paddle.distributed as dist


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--stall-rank", type=int, help="this rank sleeps for 20 s at step 10")
    options = parser.parse_args()

    dist.init_parallel_env()
    rank = dist.get_rank()
    paddle.seed(rank)
    layers = [paddle.nn.Linear(16, 64), paddle.nn.ReLU(), paddle.nn.Linear(64, 1)]
    model = paddle.DataParallel(paddle.nn.Sequential(*layers))
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    for step in range(options.steps):
        if (rank, step) == (options.stall_rank, 10):
            time.sleep(20)
        inputs = paddle.randn([32, 16])
        loss = paddle.nn.functional.mse_loss(model(inputs), inputs.sum(axis=1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
