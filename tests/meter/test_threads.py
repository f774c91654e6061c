"""The meter follows the thread that trains, whichever called a model first. Counts are by hand."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.metering import ROWS, descend, linear, metered, mlp, sgd
from torch import nn

STEPS = 12
STEP_FLOPS = linear(8, 16, passes=2) + linear(16, 4)


def train(model, after_forward=lambda: None):
    optimizer = sgd(model)
    for _ in range(STEPS):
        output = model(torch.ones(ROWS, 8))
        after_forward()
        descend(optimizer, output)


def assert_counted(job, steps):
    assert (job.report.total_steps, job.report.total_model_flops) == (steps, steps * STEP_FLOPS)
    assert job.report.mfu_range is None


def test_a_model_that_is_tried_in_the_main_thread_trains_in_another():
    model = mlp(8, 16, 4)
    with metered() as job, ThreadPoolExecutor(1) as worker:
        model(torch.ones(2, 8))
        worker.submit(train, model).result()
    assert_counted(job, STEPS)


def test_a_thread_that_augments_data_with_gradients_on_is_first():
    model, augment = mlp(8, 16, 4), nn.Linear(8, 8)
    with metered() as job, ThreadPoolExecutor(1) as worker:
        worker.submit(augment, torch.ones(2, 8)).result()
        train(model)
    assert_counted(job, STEPS)


@pytest.mark.parametrize("calls_a_model", [False, True])
def test_a_thread_that_takes_gradients_of_its_inputs_in_every_step(calls_a_model):
    scorer = nn.Linear(8, 8) if calls_a_model else torch.sin

    def saliency():
        features = torch.ones(2, 8, requires_grad=True)
        torch.autograd.grad(scorer(features).sum(), features)

    with metered() as job, ThreadPoolExecutor(1) as worker:
        train(mlp(8, 16, 4), after_forward=lambda: worker.submit(saliency).result())
    assert_counted(job, STEPS - 2 if calls_a_model else STEPS)


def test_the_first_step_is_lost_if_that_thread_begins_inside_it():
    model, augment = mlp(8, 16, 4), nn.Linear(8, 8)
    with metered() as job, ThreadPoolExecutor(1) as worker:
        train(model, after_forward=lambda: worker.submit(augment, torch.ones(2, 8)).result())
    assert_counted(job, STEPS - 1)


def test_the_first_step_is_lost_if_that_thread_is_inside_a_call():
    has_begun, may_end = threading.Event(), threading.Event()

    class Slow(nn.Linear):
        def forward(self, features):
            has_begun.set()
            may_end.wait(60)
            return super().forward(features)

    with metered() as job, ThreadPoolExecutor(1) as worker:
        worker.submit(Slow(8, 8), torch.ones(2, 8))
        has_begun.wait(60)
        train(mlp(8, 16, 4))
        may_end.set()
    assert_counted(job, STEPS - 1)
