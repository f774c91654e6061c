"""Timing on an accelerator. Without one, only its events are faked."""

import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch
from pytest import approx
from support import tiny
from support.metering import BATCH, ONE, metered

from flopsight import Meter, report
from flopsight.meter import batches, device_events
from flopsight.meter.live.routine import host_masks
from flopsight.meter.recorder import BLOCKED

# A tensor's methods that read no value and allocate nothing.
METADATA = {"size", "dim", "numel", "stride", "storage_offset", "is_floating_point"}


class Queue:
    """A device that works through what the host has queued."""

    def __init__(self, host):
        self.host, self.free_at, self.waits = host, host(), 0
        self.is_capturing = False

    def launch(self, seconds):
        self.free_at = max(self.free_at, self.host()) + seconds

    def synchronize(self):
        event = Event()
        event.record()
        event.synchronize()


class Event:
    """`torch.cuda.Event`."""

    queue: Queue

    def __init__(self, enable_timing=False):
        self.is_timed = enable_timing

    def record(self, stream=None):
        if self.queue.is_capturing:
            pytest.fail("An event was recorded during a capture, and became part of the graph.")
        self.at = max(self.queue.free_at, self.queue.host())

    def query(self):
        if self.queue.is_capturing:
            pytest.fail("An event was queried during a capture, which invalidates it.")
        return self.queue.host() >= self.at

    def synchronize(self):
        self.query()
        self.queue.waits += 1
        self.queue.host.now = max(self.queue.host.now, self.at)

    def elapsed_time(self, end):
        assert self.is_timed and end.is_timed and self.query() and end.query()
        return (end.at - self.at) * 1000


def refuse_the_meters_tensor_work(frame, event, function):
    """In a capture, reading a tensor is an error, and making one adds a kernel to the graph."""
    if event != "c_call" or not frame.f_globals["__name__"].startswith("flopsight."):
        return
    is_method = torch.is_tensor(function.__self__)
    is_operator = function.__qualname__.startswith("_VariableFunctionsClass.")
    if (is_method or is_operator) and function.__name__ not in METADATA:
        pytest.fail(f"The meter called {function.__qualname__} during a capture.")


class Graph:
    """A CUDA graph. On a CPU its operators run during the capture, and not in a replay."""

    queue: Queue

    def capture_begin(self):
        self.queue.is_capturing = True
        sys.setprofile(refuse_the_meters_tensor_work)

    def capture_end(self):
        sys.setprofile(None)
        self.queue.is_capturing = False

    def replay(self):
        assert not self.queue.is_capturing
        self.queue.launch(0.05)


@contextmanager
def captured():
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    yield graph
    graph.capture_end()


@pytest.fixture
def device(fake_time, monkeypatch):
    queue = Queue(fake_time)
    monkeypatch.setattr(device_events, "has_events", lambda device: True)
    record_event, cuda = device_events.record_event, torch.device("cuda")
    monkeypatch.setattr(device_events, "record_event", lambda device: record_event(cuda))
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(Event, "queue", queue, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: queue.is_capturing)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: queue.is_capturing)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(Graph, "queue", queue, raising=False)
    monkeypatch.setattr(batches, "is_remote", torch.is_tensor)
    monkeypatch.setattr(batches, "_padded_on_host", lambda parts: None)
    yield queue
    sys.setprofile(None)


def test_steps_are_timed_by_the_device_and_the_host_never_waits(device, fake_time):
    with Meter(tiny.model(), peak_tflops=1) as meter:
        for step in range(600):
            fake_time.sleep(0.02)
            device.launch(0.05)
            meter.step(tiny.batch(3, 1 + step % 9))
        assert device.waits == 0
    report = meter.report()
    assert report.step_time_s == approx(0.05)
    assert report.total_model_flops == sum(tiny.exact(3, 1 + step % 9) for step in range(600))


@pytest.mark.parametrize(("waits_for_loss", "exposed"), [(False, 0), (True, 0.03)])
def test_only_the_wait_that_idles_the_device_is_lost(device, fake_time, waits_for_loss, exposed):
    def loader():
        for _ in range(41):
            fake_time.sleep(0.03)
            yield tiny.batch(4)

    with Meter(tiny.model(), peak_tflops=1) as meter:
        for batch in meter.iter(loader()):
            device.launch(0.05)
            if waits_for_loss:
                device.synchronize()
            meter.step(batch)
    report = meter.report()
    assert report.step_time_s == approx(0.05 + exposed)
    assert sum(p.seconds for p in report.lost_time if p.name == "data") == approx(40 * exposed)


@pytest.mark.parametrize("captured_step", [1, 3, 40])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_captured_step_queries_no_event_and_is_not_counted(
    device, fake_time, monkeypatch, tmp_path, captured_step, by_hand
):
    """The device lags, so that events are still pending when the capture begins."""
    monkeypatch.setattr(host_masks, "copy_of_mask", lambda *_: None)
    model = tiny.model()
    options = {"out": tmp_path, "peak_tflops": 1}
    with Meter(model, **options) if by_hand else metered(tmp_path) as meter:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(captured_step + 3):
            with captured() if step == captured_step else nullcontext():
                fake_time.sleep(0.01)
                device.launch(0.05)
                model(**BATCH).loss.backward()
                optimizer.step()
                if by_hand:
                    meter.step(BATCH)
    result = report(tmp_path)
    assert "meter-stopped" not in tiny.codes(result)
    steps = captured_step + 2
    assert (result.total_steps, result.total_model_flops) == (steps, steps * ONE)


@pytest.mark.parametrize("holds_optimizer", [False, True])
@pytest.mark.parametrize("by_hand", [False, True])
def test_each_replay_repeats_the_captured_calls_on_the_batch_that_was_copied_in(
    device, fake_time, monkeypatch, tmp_path, holds_optimizer, by_hand
):
    monkeypatch.setattr(host_masks, "copy_of_mask", lambda *_: None)
    model, static = tiny.model(), tiny.batch(5, 9)
    lengths = [(2 + step % 7, 9) for step in range(30)]
    with Meter(model, out=tmp_path, peak_tflops=1) if by_hand else metered(tmp_path) as meter:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(**static).loss.backward()
            optimizer.step()
        with captured() as graph:
            model(**static).loss.backward()
            if holds_optimizer:
                optimizer.step()
        for own in lengths:
            for name, values in tiny.batch(*own).items():
                static[name].copy_(values)
            fake_time.sleep(0.01)
            graph.replay()
            if not holds_optimizer:
                optimizer.step()
            if by_hand:
                meter.step(static)
    result = report(tmp_path)
    assert result.total_steps == (30 if by_hand else 33)
    assert result.total_model_flops == 3 * ONE + sum(tiny.exact(*own) for own in lengths)
    assert result.step_time_s == approx(0.05, rel=0.01)


@pytest.mark.parametrize("made_in_the_graph", ["views", "ids"])
def test_a_replay_reads_the_padding_though_the_captured_arguments_are_gone(
    device, monkeypatch, tmp_path, made_in_the_graph
):
    monkeypatch.setattr(host_masks, "copy_of_mask", lambda *_: None)
    model, static = tiny.model(), tiny.batch(5, 9, width=10)

    def forward_and_backward():
        arguments = {name: values[:, :-1] for name, values in static.items()}
        if made_in_the_graph == "ids":
            arguments["input_ids"] = arguments["input_ids"] + 1
        model(**arguments).loss.backward()

    with metered(tmp_path):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            forward_and_backward()
            optimizer.step()
        with captured() as graph:
            forward_and_backward()
        static["attention_mask"].copy_(tiny.batch(2, 7, width=10)["attention_mask"])
        for _ in range(5):
            graph.replay()
            optimizer.step()
    assert report(tmp_path).total_model_flops == 3 * ONE + 5 * tiny.exact(2, 7)


@pytest.mark.gpu
def test_a_metered_step_does_not_synchronise():
    model = tiny.model().cuda()
    batch = {key: part.cuda() for key, part in tiny.batch(5, 9).items()}
    with Meter(model, peak_tflops=100) as meter:
        for step in range(300):
            model(**batch).loss.backward()
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            try:
                meter.step(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    report = meter.report()
    assert report.total_model_flops == 300 * tiny.exact(5, 9)
    assert "meter-stopped" not in tiny.codes(report)


@pytest.mark.gpu
def test_the_time_is_the_devices_and_not_the_launches():
    a = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with Meter(peak_tflops=1000) as meter:
        for step in range(101):
            a @ a
            meter.step(flops=2 * 8192**3)
            if step == 0:
                start.record()
        end.record()
    end.synchronize()
    assert meter.report().step_time_s == approx(start.elapsed_time(end) / 1e5, rel=0.1)


def test_waits_for_ranks_are_sampled_on_a_device(device, fake_time):
    """Each step is 30 ms of work and 20 ms of a collective."""
    with Meter(tiny.model(), peak_tflops=1) as meter:
        recorder, timed = meter._recorder, 0
        for _ in range(161):
            fake_time.sleep(0.04)
            device.launch(0.03)
            start = recorder.now() if recorder.times_waits() else None
            device.launch(0.02)
            if start is not None:
                recorder.wait(BLOCKED, start, recorder.now())
                timed += 1
            fake_time.sleep(0.001)
            meter.step(tiny.batch(4))
    assert timed == 1 + 160 // 8
    later = recorder.log.intervals[3:]
    assert [window.blocked_s / window.steps for window in later] == approx([0.02] * len(later))


def test_a_compiled_model_that_inductor_replays_is_priced_by_its_first_run(device, tmp_path):
    """As on an H100 under `reduce-overhead`: one plain run, one recording, and then replays."""
    from torch._dynamo import callback

    class Replayed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, signal, weight):
            ctx.save_for_backward(signal, weight)
            return run(lambda: signal @ weight.T, (8, 4))

        @staticmethod
        def backward(ctx, gradient):
            signal, weight = ctx.saved_tensors
            return None, run(lambda: gradient.T @ signal, weight.shape)

    def run(kernels, result_shape):
        if step == 0:
            return kernels()
        if step == 1:
            recording = callback.CallbackTrigger.CUDAGRAPH_RECORDING
            with callback.callback_handler.install_callbacks(recording, "0"), captured() as graph:
                graphs.append(graph)
                kernels()
        graphs[-1].replay()
        return torch.zeros(result_shape)

    def backend(graph, example_inputs):
        torch.ones(1, requires_grad=True).exp().exp()  # Tracing makes autograd nodes.
        return lambda *inputs: [Replayed.apply(*sorted(inputs, key=len, reverse=True))]

    torch._dynamo.reset()
    graphs, model = [], torch.nn.Sequential(torch.nn.Linear(16, 4, bias=False))
    with metered(tmp_path):
        compiled = torch.compile(model, backend=backend)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(20):  # noqa: B007
            compiled(torch.ones(8, 16)).sum().backward()
            optimizer.step()
    result = report(tmp_path)
    assert (result.total_model_flops, result.gaps) == (20 * 2 * 2 * 8 * 16 * 4, ())
    assert result.mfu_range is None


def test_a_frozen_model_that_replays_its_own_graph_keeps_the_price_of_its_warm_up(device, tmp_path):
    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.graph = torch.nn.Linear(16, 4).requires_grad_(False), None

        def forward(self, signal):
            if step == 2:
                with captured() as self.graph:
                    self.layer(signal)
            if self.graph is None:
                return self.layer(signal)
            self.graph.replay()
            return torch.zeros(8, 4)

    encoder, head = Encoder(), torch.nn.Linear(4, 2)
    with metered(tmp_path):
        optimizer = torch.optim.SGD(head.parameters(), 0.1)
        for step in range(40):  # noqa: B007
            head(encoder(torch.ones(8, 16))).sum().backward()
            optimizer.step()
    result = report(tmp_path)
    assert result.total_model_flops == 40 * 2 * 8 * (16 * 4 + 2 * 4 * 2)
    assert result.mfu_range is None
