"""Trains tiny.py's model under each named layout in turn, on the same global batch.

usage: torchrun --nproc-per-node N ranks.py OUT outside|inside LAYOUT...
"""

import gc
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import flopsight
from flopsight.meter.auto.job import Job
from flopsight.meter.auto.plan import Plan

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import tiny

STEPS = 8
WIDTH = 16
BATCH = {name: part.roll(1, 1) for name, part in tiny.batch(*[WIDTH] * 4).items()}
PLAN = {
    "self_attn.[qkv]_proj": ColwiseParallel,
    "self_attn.o_proj": RowwiseParallel,
    "mlp.gate_proj": ColwiseParallel,
    "mlp.up_proj": ColwiseParallel,
    "mlp.down_proj": RowwiseParallel,
}


def rows(index, parts):
    return {name: part.chunk(parts)[index] for name, part in BATCH.items()}


def usual(model, batch, pause=0.0):
    def step():
        time.sleep(pause)
        model(**batch).loss.backward()

    return model, batch, step, {}


def ddp(pause=0.0):
    return usual(nn.parallel.DistributedDataParallel(tiny.model()), rows(RANK, WORLD), pause)


def equal():
    return ddp(0.1)


def straggler():
    return ddp(0.1 + 0.1 * (RANK == 1))


def fsdp(model=None, mesh=None, pause=0.0):
    model, mesh = model or tiny.model(), mesh or init_device_mesh("cpu", (WORLD,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    return usual(model, rows(mesh.get_local_rank(), mesh.size()), pause)


def fsdp_straggler():
    return fsdp(pause=0.1 + 0.1 * (RANK == 0))


def split(mesh):
    model = tiny.model()
    for layer in model.model.layers:
        parallelize_module(layer, mesh, {name: style() for name, style in PLAN.items()})
    return model


def tp():
    return usual(split(init_device_mesh("cpu", (WORLD,))), BATCH)


def fsdp_tp():
    mesh = init_device_mesh("cpu", (WORLD // 2, 2), mesh_dim_names=("dp", "tp"))
    return fsdp(split(mesh["tp"]), mesh["dp"])


def cp():
    """torch has no CPU kernel for context parallelism, so the sequences are cut by hand.

    Keys are not exchanged: the meter sees what it would see in a real job, a slice of each row.
    """
    batch = {name: part.chunk(WORLD, 1)[RANK].contiguous() for name, part in BATCH.items()}
    return *usual(nn.parallel.DistributedDataParallel(tiny.model()), batch)[:3], {"cp": WORLD}


class Stage(nn.Module):
    def __init__(self, whole, index):
        super().__init__()
        self.embed = whole.model.embed_tokens if index == 0 else None
        self.layer, self.rotary = whole.model.layers[index], whole.model.rotary_emb
        self.head = nn.Sequential(whole.model.norm, whole.lm_head) if index else nn.Identity()

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        angles = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        return self.head(self.layer(x, position_embeddings=angles))


def pp():
    mesh = init_device_mesh("cpu", (WORLD // 2, 2), mesh_dim_names=("dp", "pp"))
    index, batch = mesh["pp"].get_local_rank(), rows(mesh["dp"].get_local_rank(), WORLD // 2)
    module = Stage(tiny.model(), index)
    stage = PipelineStage(module, index, 2, torch.device("cpu"), group=mesh.get_group("pp"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=lambda logits, _: logits.mean())
    ids = batch["input_ids"]
    return module, batch, lambda: schedule.step(*[ids] * (index == 0), target=ids), {}


@contextmanager
def outside(model, options):
    job = Job(Plan(options=options))
    yield lambda batch: None
    job.close()


@contextmanager
def inside(model, options):
    with flopsight.Meter(model, **options) as meter:
        yield meter.step


def train(name):
    model, batch, step, options = globals()[name]()
    options |= {"out": Path(OUT, name), "peak_tflops": 1}
    with globals()[WAY](model, options) as stepped:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(STEPS):
            step()
            optimizer.step()
            optimizer.zero_grad()
            stepped(batch)


if __name__ == "__main__":
    OUT, WAY, *layouts = sys.argv[1:]
    dist.init_process_group("gloo")
    RANK, WORLD = dist.get_rank(), dist.get_world_size()
    for layout in layouts:
        train(layout)
        dist.barrier()
        gc.collect()
    dist.destroy_process_group()
