"""Jobs that do uncommon things: they run as they would unmetered, and are still counted."""

import random
import sys
import weakref
from collections import ChainMap, UserDict
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from support.metering import components, descend, linear, metered, mlp, sgd
from torch import nn
from torch._dynamo import compiled_autograd
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from flopsight import Meter
from flopsight.meter.live.observation import observer

STEPS, ROWS, WIDTH = 8, 4, 8
STEP_FLOPS = linear(WIDTH, WIDTH, 2)


def features():
    return torch.ones(ROWS, WIDTH)


def assert_trains_exactly(model, forward, before=lambda: None, midway=lambda: None):
    with metered() as job:
        before()
        optimizer = sgd(model)
        for step in range(STEPS):
            descend(optimizer, forward())
            if step == STEPS // 2:
                midway()
    assert (job.report.total_steps, job.report.total_model_flops) == (STEPS, STEPS * STEP_FLOPS)
    assert job.report.mfu_range is None


@pytest.mark.parametrize("holds_forward", [False, True])
def test_compiled_autograd_compiles_no_hook_of_the_meter(holds_forward):
    torch.compiler.reset()
    model, graphs = mlp(WIDTH, WIDTH), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    with metered() as job:
        optimizer = sgd(model)
        for _ in range(STEPS):
            loss = None if holds_forward else model(features()).sum()
            with compiled_autograd._enable(torch.compile(backend=backend, fullgraph=True)):
                (model(features()).sum() if holds_forward else loss).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert len(graphs) == 1
    assert job.report.total_model_flops == STEPS * STEP_FLOPS


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("compiles_forward", [False, True])
def test_compiled_autograd_gives_each_model_its_own_gradients(backend, compiles_forward):
    torch.compiler.reset()
    rng, rows = random.Random(0), 0
    first, second = mlp(WIDTH, 20, 12), nn.Linear(12, 30, bias=False)
    run_first = torch.compile(first, backend=backend, dynamic=True) if compiles_forward else first
    with metered() as job:
        optimizer = sgd(nn.ModuleList([first, second]))
        for _ in range(60):
            batch = torch.ones(rng.randint(2, 50), WIDTH)
            loss = second(run_first(batch)).sum()
            with compiled_autograd._enable(torch.compile(backend=backend)):
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            rows += len(batch)
    assert components(job.report) == {
        ("Sequential", "trained"): linear(WIDTH, 20, 2, rows) + linear(20, 12, 3, rows),
        ("Linear", "trained"): linear(12, 30, 3, rows),
    }


def compiled_backward(loss):
    with compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()


def test_compiled_autograd_with_two_passes_and_models_of_one_shape():
    class TwoHeads(nn.ModuleList):
        def forward(self, batch):
            return [head(batch) for head in self]

    torch.compiler.reset()
    heads, late = TwoHeads([mlp(WIDTH, WIDTH), mlp(WIDTH, 5)]), nn.Linear(WIDTH, WIDTH)
    with metered() as job:
        optimizer = sgd(nn.ModuleList([heads, late]))
        for step in range(100):
            first, second = heads(features())
            compiled_backward((late(first) if step >= 50 else first).sum())
            compiled_backward(second.sum())
            optimizer.step()
    assert components(job.report) == {
        ("TwoHeads", "trained"): 100 * linear(WIDTH, WIDTH + 5, 2),
        ("Linear", "trained"): 50 * linear(WIDTH, WIDTH),
    }


def test_compiled_autograd_meets_no_hook_on_a_call_of_an_earlier_step():
    torch.compiler.reset()
    generator, critic = mlp(WIDTH, WIDTH), mlp(WIDTH, 1)
    with metered():
        optimizer = sgd(critic)
        fake = generator(features())
        for _ in range(3):
            descend(optimizer, critic(fake.detach()))
        compiled_backward(fake.sum())
    assert generator[0].weight.grad is not None


def test_a_module_does_not_look_compiled():
    """PEFT's hotswapping and DeepSpeed refuse a module whose `_compiled_call_impl` is set."""

    def check():
        other = mlp(WIDTH, WIDTH)
        assert model._compiled_call_impl is other._compiled_call_impl is None
        other.compile(backend="eager")
        assert other._compiled_call_impl is not None
        del other._compiled_call_impl
        assert other._compiled_call_impl is None

    model = mlp(WIDTH, WIDTH)
    assert_trains_exactly(model, lambda: model(features()), before=check, midway=check)


class TakesABatch(nn.Linear):
    def __init__(self, read):
        super().__init__(WIDTH, WIDTH, bias=False)
        self.read = read

    def forward(self, batch, settings=None):
        return super().forward(self.read(batch))


class WrappedMapping(Mapping):
    __slots__ = ("_items",)

    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Chained(ChainMap):
    def __init__(self, **items):
        super().__init__({}, items)


@pytest.mark.parametrize("base", [dict, UserDict, WrappedMapping, Chained])
def test_a_batch_that_computes_its_items_is_read_by_the_job_alone(base):
    reads = []

    class Augmenting(base):
        __slots__ = ()

        def __getitem__(self, key):
            reads.append(key)
            return super().__getitem__(key)

    model = TakesABatch(lambda batch: batch["x"])
    with metered() as job:
        optimizer = sgd(model)
        for rows in range(1, 60):
            batch = Augmenting(x=torch.ones(rows, WIDTH), unused=torch.ones(3))
            descend(optimizer, model(batch, settings=Augmenting(scale=torch.ones(1))))
    assert reads == ["x"] * 59
    assert job.report.total_model_flops == pytest.approx(linear(WIDTH, WIDTH, 2, sum(range(60))))


class ItemsOrNone(dict):
    __getattr__ = dict.get


class ItemsOrKeyError(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize(
    "make",
    [
        ItemsOrNone,
        ItemsOrKeyError,
        lambda x: SimpleNamespace(x=x, shape=None),
        lambda x: SimpleNamespace(x=x, shape=x.size),
    ],
)
def test_an_argument_may_answer_oddly_for_its_shape(make):
    model = TakesABatch(lambda batch: batch.x)
    assert_trains_exactly(model, lambda: model(make(x=features()), make(x=torch.ones(1))))


def trace_with_fx():
    torch.fx.symbolic_trace(nn.Sequential(mlp(WIDTH, WIDTH)))


def trace_with_symbolic_shapes():
    model = mlp(WIDTH, WIDTH)
    trace = make_fx(
        lambda weights, batch: torch.func.functional_call(model, weights, batch),
        tracing_mode="symbolic",
    )
    trace(dict(model.named_parameters()), features())


def run_on_the_meta_device():
    with torch.device("meta"):
        mlp(WIDTH, 99)(features()).sum().backward()


def run_on_fake_tensors():
    with FakeTensorMode():
        mlp(WIDTH, 99)(features()).sum().backward()


@pytest.mark.parametrize("when", ["before", "midway"])
@pytest.mark.parametrize(
    "dry_run",
    [trace_with_fx, trace_with_symbolic_shapes, run_on_the_meta_device, run_on_fake_tensors],
)
def test_a_call_that_computes_nothing_is_no_work(dry_run, when):
    model = mlp(WIDTH, WIDTH)
    assert_trains_exactly(model, lambda: model(features()), **{when: dry_run})


def test_a_loss_may_be_a_dataclass():
    @dataclass
    class Scaled(nn.Module):
        scale: float

        def __post_init__(self):
            super().__init__()

        def forward(self, output):
            return self.scale * output

    model, loss = mlp(WIDTH, WIDTH), Scaled(2)
    assert_trains_exactly(model, lambda: loss(model(features())))


def test_an_unused_output_may_be_a_view_of_a_changed_tensor():
    class Chunked(nn.Linear):
        def forward(self, batch):
            output = super().forward(batch)
            half, _ = output.chunk(2, -1)
            return output.relu_(), half

    model = Chunked(WIDTH, WIDTH)
    assert_trains_exactly(model, lambda: model(features())[0])


def test_a_recursive_model_needs_few_more_stack_frames():
    class Tree(nn.Linear):
        def forward(self, batch, levels):
            if levels:
                return self(super().forward(batch), levels - 1)
            frame, self.frames = sys._getframe(), 0
            while frame := frame.f_back:
                self.frames += 1
            return batch

    model = Tree(WIDTH, WIDTH)
    model(features(), 150)
    plain_frames = model.frames
    with metered() as job:
        descend(sgd(model), model(features(), 150))
    assert model.frames - plain_frames < 30
    assert job.report.total_model_flops == linear(WIDTH, WIDTH, 3 * 150 - 1)


def test_a_layer_that_is_dropped_inside_a_call_is_freed_at_once():
    class Copying(nn.Linear):
        def forward(self, batch):
            copy = deepcopy(self.template)
            copy(batch)
            reference = weakref.ref(copy)
            del copy
            alive.append(reference() is not None)
            return super().forward(batch)

    model, alive = Copying(WIDTH, WIDTH), []
    model.template = nn.LayerNorm(WIDTH)
    assert_trains_exactly(model, lambda: model(features()))
    assert alive == [False] * STEPS


def test_observing_ends_in_a_call_with_too_many_matmuls(monkeypatch):
    class Looped(nn.Sequential):
        def forward(self, batch):
            for _ in range(200):
                batch = self[0](batch)
            return batch

    entered = []
    monkeypatch.setattr(observer, "_MOST_MATMULS_IN_A_CALL", 20)
    with metered() as job:
        monkeypatch.setattr(job._tracker.observer, "enter_module", lambda _: entered.append(None))
        model = Looped(nn.Linear(WIDTH, WIDTH))
        descend(sgd(model), model(features()))
    assert len(entered) == 21
    assert job.report.mfu is None
    assert any("of one model call" in gap for gap in job.report.gaps)


def test_a_compiled_function_still_names_what_it_wraps():
    def check():
        assert torch.compile(features, backend="eager").__wrapped__ is features

    model = mlp(WIDTH, WIDTH)
    assert_trains_exactly(model, lambda: model(features()), before=check)


def test_an_optimizer_that_has_no_hash_ends_steps():
    class Comparable(torch.optim.SGD):
        __hash__ = None

    model = mlp(8, 4)
    with metered() as job:
        optimizer = Comparable(model.parameters(), 1e-3)
        for _ in range(5):
            descend(optimizer, model(torch.ones(ROWS, 8)))
    assert job.totals == (5, None, 5 * linear(8, 4, passes=2))


@pytest.mark.parametrize("item", ["yes", 7])
def test_lists_of_answers_in_a_batch_make_no_new_kinds_of_call(item):
    class Answering(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["features"])

    model, rng, steps = Answering(8, 4), random.Random(0), 600
    with metered() as job:
        optimizer = sgd(model)
        for _ in range(steps):
            answers = [[item] * rng.randint(1, 6) for _ in range(ROWS)]
            descend(optimizer, model({"features": torch.ones(ROWS, 8), "answers": answers}))
    assert job.report.total_model_flops == pytest.approx(steps * linear(8, 4, passes=2))
    assert job.report.count_check.steps < steps / 3


@pytest.mark.parametrize("form", ["nested", "object"])
def test_ids_are_found_inside_a_batch_and_in_an_object(form):
    class Reading(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.layer = nn.Embedding(9, 8), nn.Linear(8, 4)

        def forward(self, batch):
            ids = batch["inputs"]["input_ids"] if form == "nested" else batch.input_ids
            return self.layer(self.embedding(ids))

    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
    text = {"input_ids": 3 * mask, "attention_mask": mask}
    batch = (
        {"inputs": text, "labels": torch.ones(2)} if form == "nested" else SimpleNamespace(**text)
    )
    model = Reading()
    with metered() as job, Meter(model, peak_tflops=1) as meter:
        optimizer = sgd(model)
        for _ in range(50):
            descend(optimizer, model(batch))
            meter.step(batch)
    for report in (job.report, meter.report()):
        assert (report.total_tokens, report.total_model_flops) == (350, linear(8, 4, rows=350))
        assert "work-unread" not in [finding.code for finding in report.findings]


def test_a_list_of_images_is_priced_by_their_padded_shape():
    class Detector(nn.Conv2d):
        def forward(self, images):
            height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
            padding = [(0, width - each.shape[2], 0, height - each.shape[1]) for each in images]
            return super().forward(torch.stack(list(map(nn.functional.pad, images, padding))))

    model, rng, by_hand, steps = Detector(3, 8, 1), random.Random(0), 0, 600
    with metered() as job:
        optimizer = sgd(model)
        for _ in range(steps):
            sizes = [(rng.randint(8, 40), rng.randint(8, 40)) for _ in range(ROWS)]
            descend(optimizer, model([torch.ones(3, *size) for size in sizes]))
            heights, widths = zip(*sizes, strict=True)
            by_hand += linear(3, 8, passes=2, rows=ROWS * max(heights) * max(widths))
    assert (job.report.total_model_flops, job.report.mfu_range) == (pytest.approx(by_hand), None)
    assert job.report.count_check.steps < steps / 3
