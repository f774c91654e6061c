"""A job that is metered from outside, in this process."""

import itertools
from contextlib import contextmanager

import torch
from torch import nn

from flopsight.meter.auto.job import Job
from flopsight.meter.auto.plan import Plan
from support import tiny

STEPS = 6
ROWS = 4
BATCH = tiny.batch(5, 9)
ONE = tiny.exact(5, 9)


@contextmanager
def metered(out=None, options=None, **plan):
    job = Job(Plan(options={"peak_tflops": 1, "out": out, **(options or {})}, **plan))
    try:
        yield job
    finally:
        job.close()
    job.report = job.meter.report()
    job.lost = {part.name: part.seconds for part in job.report.lost_time}
    job.totals = job.report.total_steps, job.report.total_tokens, job.report.total_model_flops
    assert "meter-stopped" not in tiny.codes(job.report), job.report.findings


def train(model, optimizers=None, steps=STEPS, micro=1, batch=BATCH, after=lambda step: None):
    optimizers = optimizers or [torch.optim.AdamW(model.parameters())]
    losses = []
    for step in range(steps):
        for _ in range(micro):
            loss = model(**batch).loss
            loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        after(step)
    return losses


def mlp(*sizes):
    return nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in itertools.pairwise(sizes)))


def linear(inputs, outputs, passes=3, rows=ROWS):
    """The FLOPs of a linear layer: forward, and the gradients of its weight and its input."""
    return 2 * rows * inputs * outputs * passes


def descend(optimizer, output):
    output.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 1e-3)


def components(report):
    return {(each.name, each.role): each.model_flops for each in report.components}
