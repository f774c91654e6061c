"""A metered job can tell nothing of the meter: not by its results, instruments or checkpoints."""

import gc
import queue
import subprocess
import sys
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import ModuleType

import pytest
import torch
from support import launching, tiny
from support.metering import metered, mlp
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from flopsight import Meter
from flopsight.meter.auto.job import Job
from flopsight.meter.auto.plan import Plan
from flopsight.meter.frameworks import torchtitan
from flopsight.meter.hooks import operator_hooks
from flopsight.meter.live.observation import observer

STEPS = 5
# Of a [4, 8] batch through mlp(8, 16, 2): the first layer needs no gradient for its input.
STEP_FLOPS = 2 * 4 * (2 * 8 * 16 + 3 * 16 * 2)


@pytest.fixture(params=["run", "Meter"])
def metering(request):
    """A context in which a model is metered. It gives the function that ends a step."""

    @contextmanager
    def under_run(model):
        with metered():
            yield lambda: None

    @contextmanager
    def under_a_meter(model):
        with Meter(model, peak_tflops=1) as meter:
            yield meter.step

    return under_run if request.param == "run" else under_a_meter


def train(model, end_step):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
        end_step()


def test_a_forward_that_takes_from_a_queue_gets_each_item_once(metering):
    scales = queue.Queue()
    for number in range(STEPS + 1):
        scales.put(number)
    taken = []

    class Scaled(nn.Linear):
        def forward(self, features):
            taken.append(scales.get_nowait())
            return super().forward(features) * taken[-1]

    model = Scaled(8, 2)
    with metering(model) as end_step:
        train(model, end_step)
    assert taken == list(range(STEPS))


def test_the_jobs_instruments_see_its_own_work_alone(metering):
    model, calls = mlp(8, 16, 2), []
    hook = nn.modules.module.register_module_forward_hook(lambda *_: calls.append(None))
    with hook, metering(model) as end_step:
        with FlopCounterMode(display=False) as counter:
            train(model, end_step)
        assert counter.get_total_flops() == STEPS * STEP_FLOPS
        assert len(calls) == STEPS * 3

    with metering(model) as end_step, torch.profiler.profile() as profiler:
        train(model, end_step)
    assert sum(event.name == "aten::mm" for event in profiler.events()) == STEPS * 5


def test_the_jobs_instruments_see_no_operator_of_the_meters():
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen[operator] += 1
            return operator(*args, **(kwargs or {}))

    counts = []
    for meter in (nullcontext(), metered()):
        model, seen = tiny.model(), Counter()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        batch, validation = tiny.batch(5, 9), tiny.batch(4, 7)
        with meter, torch.profiler.profile() as profiler, Operators():
            for _ in range(STEPS):
                model.train()(**batch).loss.backward()
                optimizer.step()
                with torch.no_grad():
                    model.eval()(**validation)
        names = (event.name for event in profiler.events())
        counts.append((seen, Counter(name for name in names if name.startswith("aten::"))))
    for plain, with_meter in zip(*counts, strict=True):
        assert dict(with_meter - plain) == dict(plain - with_meter) == {}


def test_the_locals_that_a_method_holds_are_left_alone(metering):
    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            self.part = mlp(8, 2)

        def encode(self, features):
            arguments = locals()
            self.part(features).sum().backward()
            return sorted(arguments)

    model = Holder()
    with metering(model):
        assert {"features", "self"} <= set(model.encode(torch.ones(4, 8)))


def test_a_phase_that_outlasts_the_meter_leaves_no_hook():
    model = mlp(8, 16, 2)
    watchers = operator_hooks._hooks.watchers
    meter = Meter(model, peak_tflops=1)
    with meter.phase("evaluation"):
        meter.close()
    assert operator_hooks._hooks.watchers == watchers


def test_a_long_analysis_after_training_is_not_watched(monkeypatch):
    monkeypatch.setattr(observer, "_MOST_MATMULS_BETWEEN_CALLS", 100)
    model = mlp(8, 16, 2)
    with metered() as job:
        train(model, lambda: None)
        for _ in range(200):
            torch.ones(2, 2) @ torch.ones(2, 2)
        assert job._tracker.observer not in operator_hooks._hooks.watchers
    assert (job.report.total_model_flops, job.report.mfu_range) == (STEPS * STEP_FLOPS, None)


@pytest.mark.parametrize("has_backward", [False, True])
def test_no_batch_is_kept_alive(metering, has_backward):
    model, batches = mlp(8, 16, 2), []
    with metering(model):
        for _ in range(50):
            batch = torch.randn(4, 8)
            batches.append(weakref.ref(batch))
            loss = model(batch).sum()
            if has_backward:
                loss.backward()
        del batch, loss
        assert not any(batch() is not None for batch in batches)


def test_a_model_that_the_job_drops_is_freed():
    with metered():
        model = mlp(8, 16, 2)
        train(model, lambda: None)
        weight = weakref.ref(model[0].weight)
        del model
        gc.collect()
        assert weight() is None


def test_a_compiled_function_can_be_compiled_again():
    model = mlp(8, 16, 2)
    with metered() as job:
        once = torch.compile(lambda batch: model(batch), backend="eager")
        twice = torch.compile(once, backend="eager")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(STEPS):
            twice(torch.ones(4, 8)).sum().backward()
            optimizer.step()
    assert job.report.total_model_flops == STEPS * STEP_FLOPS


def test_a_timed_loader_has_the_loaders_attributes():
    loader = torch.utils.data.DataLoader(torch.ones(6, 8), batch_size=2)
    with Meter(mlp(8, 2), peak_tflops=1) as meter:
        assert meter.iter(loader).dataset is loader.dataset


def test_a_class_that_is_pickled_by_value_loads_without_flopsight(tmp_path):
    pytest.importorskip("cloudpickle")
    saves = """
import cloudpickle

class Own(torch.nn.Linear):
    pass

model = Own(4, 4)
for _ in range(3):
    model(torch.ones(2, 4)).sum().backward()
with open("model.pickle", "wb") as file:
    cloudpickle.dump(model, file)
"""
    launching.finish(launching.start("--", *launching.python(saves), cwd=tmp_path))
    loads = "import sys, pickle; sys.modules['flopsight'] = None; "
    loads += "pickle.load(open('model.pickle', 'rb'))"
    subprocess.run([sys.executable, "-c", loads], cwd=tmp_path, check=True)


def test_a_job_that_needs_no_compiler_does_not_wait_for_its_import(tmp_path):
    job = launching.python("train(8, 5); print('torch._dynamo' in sys.modules)")
    assert launching.finish(launching.start("--", *job, cwd=tmp_path))["printed"] == ["False"]


def test_a_torchtitan_whose_padding_has_another_name_gets_no_figure(tmp_path):
    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(9, 4)

        def forward(self, tokens, is_pad=None, scale=None):
            return self.embed(tokens).sum()

    Decoder.__module__ = "torchtitan.models.common.decoder"
    model, tokens = Decoder(), torch.ones(6, dtype=torch.long)
    job = Job(Plan(options={"peak_tflops": 1, "out": tmp_path}))
    model(tokens, scale=torch.ones(1)).backward()
    by_name = torchtitan.batch_arguments(model, {"positions": torch.arange(6), "tokens": tokens})
    assert by_name["input_ids"] is tokens
    with pytest.warns(RuntimeWarning, match="not understand .* `is_pad` in torchtitan"):
        model(tokens, is_pad=tokens == 0).backward()
    job.close()
    assert job.meter.report().mfu is None


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("emptied", ["verl", "verl.workers.rollout"])
def test_a_verl_whose_rollouts_cannot_be_found_is_named(emptied, by_hand, monkeypatch, tmp_path):
    package = ModuleType(emptied)
    package.__path__ = [str(tmp_path)]
    monkeypatch.setitem(sys.modules, emptied, package)
    model = mlp(8, 8)
    meter = Meter(model, peak_tflops=1) if by_hand else Job(Plan(options={"out": None}))
    with pytest.warns(RuntimeWarning, match="not understand the rollouts in verl"):
        model(torch.ones(4, 8)).sum().backward()
    assert vars(nn.Module)["_compiled_call_impl"] is None
    meter.close()


def test_weights_can_be_swapped_as_fsdp2_and_quantized_layers_move_them(metering, monkeypatch):
    """`swap_tensors` refuses a tensor that has a weak reference, or any other user."""
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model = mlp(8, 16, 2)
    with metering(model) as end_step:
        train(model, end_step)
        model.double()
        model.load_state_dict(model.state_dict())
        model.float()
        train(model, end_step)
    assert model.double()[0].weight.dtype == torch.float64
