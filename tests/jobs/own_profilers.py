"""Jobs that use profilers of their own, one after another. Each prints what its trace holds.

Under `flopsight run` every new model is an attempt, with a `--profile` of its own.
"""

import itertools
import threading
from contextlib import nullcontext
from functools import partial

import torch
from torch.autograd import profiler as autograd_profiler
from torch.autograd import profiler_legacy
from torch.profiler import profile, record_function, schedule

STEPS = 18
widths = itertools.count(8)


def new_step():
    width = next(widths)
    model = torch.nn.Linear(width, width)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(before_update=lambda: None):
        model(torch.ones(4, width)).sum().backward()
        before_update()
        optimizer.step()

    return step


def show(profiler):
    events = profiler.key_averages() if hasattr(profiler, "key_averages") else []
    print({e.key: e.count for e in events if e.key == "aten::addmm" or "tep" in e.key}, flush=True)


def scheduled(**phases):
    step = new_step()
    with profile(schedule=schedule(**phases), on_trace_ready=show) as profiler:
        for _ in range(STEPS):
            step()
            profiler.step()


def around_one_step(make_profiler, at):
    step = new_step()
    for index in range(STEPS):
        with make_profiler() if index == at else nullcontext() as profiler:
            step()
        if index == at:
            show(profiler)


def inside_a_range():
    """The range begins under flopsight's profiler, and ends under the job's."""
    step, profiler = new_step(), profile()
    for index in range(STEPS):
        with record_function("iteration"):
            step()
            if index == 4:
                profiler.start()
        if index == 5:
            profiler.stop()
            show(profiler)


def in_another_thread():
    def multiply():
        with profile() as profiler:
            torch.addmm(torch.ones(2), torch.ones(2, 2), torch.ones(2, 2))
        show(profiler)

    step = new_step()
    for index in range(STEPS):
        step()
        if index == 3:
            (thread := threading.Thread(target=multiply)).start()
            thread.join()


def inside_a_teacher(in_a_thread):
    """The job's profiler runs while flopsight's has a range open around the frozen model."""

    def multiply():
        with profile() as profiler:
            torch.addmm(torch.ones(2), torch.ones(2, 2), torch.ones(2, 2))
        show(profiler)

    class Teacher(torch.nn.Linear):
        def forward(self, features, profiles):
            if profiles and in_a_thread:
                (thread := threading.Thread(target=multiply)).start()
                thread.join()
            elif profiles:
                multiply()
            return super().forward(features)

    step, teacher = new_step(), Teacher(4, 4, bias=False).requires_grad_(False)
    for index in range(STEPS):
        step(before_update=partial(teacher, torch.ones(4, 4), index == 4))


scheduled(wait=0, warmup=6, active=2, repeat=1)
for wait in range(1, 9):
    scheduled(wait=wait, warmup=1, active=3, repeat=1)
for at in (3, 4, 5):
    around_one_step(profile, at)
around_one_step(autograd_profiler.profile, 4)
around_one_step(profiler_legacy.profile, 4)
if torch.cuda.is_available():
    around_one_step(autograd_profiler.emit_nvtx, 4)
elif torch.profiler.itt.is_available():
    around_one_step(autograd_profiler.emit_itt, 4)
inside_a_range()
in_another_thread()
inside_a_teacher(in_a_thread=False)
inside_a_teacher(in_a_thread=True)
scheduled(wait=2, warmup=1, active=1, repeat=0)
