"""Models that a dataset or a collator calls. Counts are by hand."""

import time

import pytest
import torch
from support.metering import ROWS, components, descend, linear, metered, mlp, sgd
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from flopsight import Meter

STEPS = 120
TRAINED_CALL = linear(16, 4, passes=2)
ENCODED_ROW = linear(8, 16, passes=1, rows=1)


def encoding_loader(encoder, batches):
    def collate(rows):
        blurred = torch.stack(rows) @ torch.ones(8, 8)
        return encoder(blurred) @ torch.ones(16, 16)

    return DataLoader(torch.randn(batches * ROWS, 8), ROWS, collate_fn=collate)


def one_batch_ahead(loader):
    batches = iter(loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("wrap", [iter, one_batch_ahead])
def test_a_frozen_encoder_in_a_collator(wrap, validates):
    with metered() as job:
        model, encoder = mlp(16, 4), mlp(8, 16).requires_grad_(False)
        optimizer = sgd(model)
        for step, batch in enumerate(wrap(encoding_loader(encoder, STEPS))):
            descend(optimizer, model.train()(batch))
            if validates and step % 25 == 24:
                with torch.no_grad():
                    for held_out in wrap(encoding_loader(encoder, 7)):
                        model.eval()(held_out)
    assert job.report.mfu_range is None
    assert components(job.report) == {
        ("Sequential", "trained"): STEPS * TRAINED_CALL,
        ("Sequential 2", "frozen"): STEPS * ROWS * ENCODED_ROW,
    }


def test_a_buffer_that_a_dataset_refills():
    class Activations(IterableDataset):
        def __iter__(self):
            for _ in range(STEPS // 40):
                with torch.no_grad():
                    buffer = torch.cat([encoder(torch.randn(20, 8)) for _ in range(2 * ROWS)])
                yield from buffer[torch.randperm(len(buffer))]

    with metered() as job:
        model, encoder = mlp(16, 4), mlp(8, 16)
        optimizer = sgd(model)
        for batch in DataLoader(Activations(), ROWS):
            descend(optimizer, model(batch))
    assert job.totals[::2] == (STEPS, STEPS * (TRAINED_CALL + ROWS * ENCODED_ROW))


@pytest.mark.parametrize("with_gradients", [False, True])
def test_an_agent_that_acts_inside_its_dataset(with_gradients):
    class Experience(IterableDataset):
        def __iter__(self):
            states = torch.randn(10 * ROWS, 16)
            with torch.set_grad_enabled(with_gradients):
                for state in states:
                    policy(state)
            yield from states

    with metered() as job:
        policy = mlp(16, 4)
        optimizer = sgd(policy)
        for _ in range(STEPS // 10):
            for batch in DataLoader(Experience(), ROWS):
                descend(optimizer, policy(batch))
    assert components(job.report) == {
        ("Sequential", "trained"): STEPS * TRAINED_CALL,
        ("Sequential", "frozen"): STEPS * linear(16, 4, passes=1),
    }


def test_a_pass_over_the_loader_before_training_is_start_up():
    with metered() as job:
        model, encoder = mlp(16, 4), mlp(8, 16).requires_grad_(False)
        optimizer, loader = sgd(model), encoding_loader(encoder, STEPS)
        mean = torch.cat(list(loader)).mean()
        for batch in loader:
            descend(optimizer, model(batch - mean))
    assert components(job.report)["Sequential 2", "frozen"] == STEPS * ROWS * ENCODED_ROW


@pytest.mark.parametrize("calls_the_model", [False, True])
def test_a_pass_over_another_loader_between_a_load_and_its_step(calls_the_model):
    with metered() as job:
        model, encoder = mlp(16, 4), mlp(8, 16).requires_grad_(False)
        optimizer = sgd(model)
        for step, batch in enumerate(encoding_loader(encoder, STEPS)):
            for held_out in encoding_loader(encoder, 6) if step % 10 == 9 else ():
                if calls_the_model:
                    with torch.no_grad():
                        model.eval()(held_out)
            descend(optimizer, model.train()(batch))
    assert job.totals[::2] == (STEPS, STEPS * (TRAINED_CALL + ROWS * ENCODED_ROW))


def test_a_short_pass_over_another_loader_after_each_epoch():
    with metered() as job:
        model, encoder = mlp(16, 4), mlp(8, 16).requires_grad_(False)
        optimizer = sgd(model)
        for _ in range(STEPS // 10):
            for batch in DataLoader(torch.randn(10 * ROWS, 16), ROWS):
                descend(optimizer, model(batch))
            list(encoding_loader(encoder, 2))
    assert job.totals[::2] == (STEPS, STEPS * TRAINED_CALL)


def test_loaders_that_are_zipped():
    with metered() as job:
        model, encoder = mlp(16, 4), mlp(8, 16).requires_grad_(False)
        optimizer = sgd(model)
        for batches in zip(*(encoding_loader(encoder, STEPS) for _ in range(6)), strict=True):
            descend(optimizer, model(sum(batches)))
    assert job.totals[::2] == (STEPS, STEPS * (TRAINED_CALL + 6 * ROWS * ENCODED_ROW))


def test_what_a_loader_computes_inside_forward_is_not_the_models():
    class Reading(nn.Linear):
        def forward(self):
            return super().forward(next(batches))

    with metered() as job:
        model, batches = Reading(16, 4), iter(encoding_loader(lambda x: x.repeat(1, 2), STEPS))
        optimizer = sgd(model)
        for _ in range(STEPS):
            descend(optimizer, model())
    assert job.totals[::2] == (STEPS, STEPS * TRAINED_CALL)


class SlowEncoder(nn.Linear):
    def forward(self, rows):
        time.sleep(0.03)
        return super().forward(rows)


def assert_time_is_the_encoders(report):
    lost = {part.name: part.seconds for part in report.lost_time}
    (encoder,) = (each for each in report.components if each.role == "frozen")
    assert encoder.model_flops == 20 * ROWS * ENCODED_ROW
    assert lost.get("data", 0) < 0.5 * 0.03 * report.steady_steps


def test_the_models_time_is_no_wait_for_data():
    with metered() as job:
        model, encoder = mlp(16, 4), SlowEncoder(8, 16).requires_grad_(False)
        optimizer = sgd(model)
        for batch in encoding_loader(encoder, 20):
            descend(optimizer, model(batch))
    assert_time_is_the_encoders(job.report)


def test_nor_is_it_for_a_meter_in_the_loop():
    model, encoder = mlp(16, 4), SlowEncoder(8, 16).requires_grad_(False)
    optimizer = sgd(model)
    with Meter(model, peak_tflops=1, out=None) as meter:
        for batch in meter.iter(encoding_loader(encoder, 20)):
            descend(optimizer, model(batch))
            meter.step()
    assert_time_is_the_encoders(meter.report())
