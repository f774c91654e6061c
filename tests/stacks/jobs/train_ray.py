"""A driver that trains a small policy in two of Ray's workers, which form a Gloo group.

    python train_ray.py RESULTS CASE ...

The actors follow verl's worker groups (`single_controller/ray/base.py`): the ranks come through
`runtime_env`, and the driver calls one method at a time. Each round scores a batch with a frozen
reference model in one call, and takes several optimizer steps on it in another. verl's own actors
are async ones. The cluster is the one at $RAY_ADDRESS, or else a new local one.
"""

import asyncio
import json
import os
import socket
import sys
from pathlib import Path

import ray

RANKS, ROUNDS, STEPS_PER_ROUND, ROWS, WIDTH = 2, 10, 4, 8, 64


class Worker:
    def __init__(self):
        import torch

        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        hidden, output = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        policy = torch.nn.Sequential(hidden, torch.nn.Tanh(), output)
        self.policy = torch.nn.parallel.DistributedDataParallel(policy)
        self.reference = torch.nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        self.optimizer = torch.optim.SGD(policy.parameters(), 0.1)
        torch.manual_seed(torch.distributed.get_rank())

    def score(self):
        import torch

        self.batch = torch.randn(STEPS_PER_ROUND, ROWS, WIDTH)
        with torch.no_grad():
            self.targets = self.reference(self.batch)

    def update(self):
        losses = []
        for rows, targets in zip(self.batch, self.targets, strict=True):
            loss = (self.policy(rows) - targets).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses


class AsyncWorker(Worker):
    """One async method makes Ray run them all in an event loop, on a thread of its own."""

    async def update_weights(self):
        pass


class OffloadingWorker(Worker):
    """It scores in the event loop's thread, and trains in another."""

    async def update(self):
        return await asyncio.to_thread(super().update)


# Each case's class, and its options for Ray.
ACTORS = {
    "plain": (Worker, {}),
    "async": (AsyncWorker, {}),
    "threaded": (Worker, {"max_concurrency": 3}),
    "offloading": (OffloadingWorker, {}),
}


def train_in_actors(case):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    group = {"WORLD_SIZE": str(RANKS), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    kind, options = ACTORS[case]
    workers = []
    for rank in range(RANKS):
        runtime_env = {"env_vars": group | {"RANK": str(rank)}}
        workers.append(ray.remote(kind).options(runtime_env=runtime_env, **options).remote())
    losses = []
    for _ in range(ROUNDS):
        ray.get([worker.score.remote() for worker in workers])
        losses += ray.get([worker.update.remote() for worker in workers])[0]
    return workers, losses


def train_with_ray_train(results):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    def train():
        worker, losses = Worker(), []
        for _ in range(ROUNDS):
            worker.score()
            losses += worker.update()
        if ray.train.get_context().get_world_rank() == 0:
            (results / "train.json").write_text(json.dumps(losses))

    storage = RunConfig(storage_path=str(results / "storage"))
    TorchTrainer(train, scaling_config=ScalingConfig(num_workers=RANKS), run_config=storage).fit()


def main(results, *cases):
    results = Path(results).absolute()
    results.mkdir()
    runtime_env = json.loads(os.environ.get("RUNTIME_ENV", "{}"))
    if "RAY_ADDRESS" in os.environ:
        ray.init(runtime_env=runtime_env)
    else:
        size = {"num_cpus": RANKS + 1, "object_store_memory": 10**8}
        ray.init("local", include_dashboard=False, runtime_env=runtime_env, **size)
    for case in cases:
        if case == "train":
            train_with_ray_train(results)
            continue
        workers, losses = train_in_actors(case)
        # The last case's actors are left to die with the driver.
        if case != cases[-1]:
            for worker in workers:
                ray.kill(worker)
        (results / f"{case}.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    main(*sys.argv[1:])
