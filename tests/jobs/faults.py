"""Two Gloo ranks, profiled once for each named fault. Each leaves what the fault cost, by its own
clock, in OUT/FAULT.txt.

usage: torchrun --nproc-per-node 2 faults.py OUT WIDTH STEPS FAULT...
"""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.utils.checkpoint import checkpoint

ROWS, LENGTH, LAYERS, MICRO_BATCHES = 12, 64, 2, 3
spent = []


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.up(x).relu())


class Checkpointed(Block):
    def forward(self, x):
        calls = []

        def timed(x):
            start = time.perf_counter()
            try:
                return Block.forward(self, x)
            finally:
                spent.extend([time.perf_counter() - start] * len(calls))
                calls.append(1)

        with torch.utils.checkpoint.set_checkpoint_early_stop(False):
            return checkpoint(timed, x, use_reentrant=False)


def pause(seconds):
    start = time.perf_counter()
    time.sleep(seconds)
    spent.append(time.perf_counter() - start)


class Data(torch.utils.data.IterableDataset):
    def __init__(self, delay_s):
        self.delay_s, self.batch = delay_s, torch.randn(ROWS, LENGTH, WIDTH)

    def __iter__(self):
        while True:
            pause(self.delay_s) if self.delay_s else None
            yield self.batch


def network(block=Block):
    torch.manual_seed(0)
    return nn.Sequential(*(block(WIDTH) for _ in range(LAYERS)))


def data_parallel(fault, usual_s):
    model = network(Checkpointed if fault == "recompute" else Block)
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    loader = iter(torch.utils.data.DataLoader(Data(usual_s / 2 * (fault == "loader")), None))
    large = torch.zeros(int(usual_s * 1.5e8) if fault == "all-reduce" else 0)

    def step():
        loss = model(next(loader)).mean()
        if fault == "straggler" and dist.get_rank() == 1:
            pause(usual_s / 2)
        loss.backward()
        if fault == "all-reduce":
            start = time.perf_counter()
            dist.all_reduce(large)
            spent.append(time.perf_counter() - start)
        optimizer.step()
        optimizer.zero_grad()

    return step


def pipeline():
    model, rank = network(), dist.get_rank()
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, MICRO_BATCHES, loss_fn=lambda out, _: out.mean())
    optimizer, batch = torch.optim.SGD(model.parameters(), 1e-6), Data(0).batch

    def step():
        schedule.step(*[batch] * (rank == 0), target=batch)
        optimizer.step()
        optimizer.zero_grad()

    return step


def usual_step_s():
    step = data_parallel("healthy", 0)
    for _ in range(3):
        start = time.perf_counter()
        step()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds)
    return seconds.item() / 2


def profile(fault, usual_s):
    folder = Path(OUT, fault)
    folder.mkdir(parents=True, exist_ok=True)
    step = pipeline() if fault == "bubble" else data_parallel(fault, usual_s)
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=STEPS, repeat=1)
    with torch.profiler.profile(record_shapes=True, schedule=schedule) as profiler:
        for number in range(STEPS + 2):
            if number == 2:
                spent.clear()
                start = time.perf_counter()
            step()
            window_s = time.perf_counter() - start if number >= 2 else 0
            profiler.step()
    profiler.export_chrome_trace(str(folder / f"rank{dist.get_rank()}.json"))
    # A step of p equal stages takes m + p - 1 turns, and each stage works in m of them.
    own = torch.tensor(window_s / (MICRO_BATCHES + 1) if fault == "bubble" else float(sum(spent)))
    dist.all_reduce(own)
    seconds = own.item() / (1 if fault == "straggler" else 2)
    if dist.get_rank() == 0:
        Path(OUT, f"{fault}.txt").write_text(json.dumps(seconds))


if __name__ == "__main__":
    OUT, WIDTH, STEPS, FAULTS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    usual = usual_step_s()
    for name in FAULTS:
        profile(name, usual)
    dist.destroy_process_group()
