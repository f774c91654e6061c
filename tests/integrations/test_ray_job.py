"""A job in a Ray worker, with a stand-in for Ray. `stacks/test_ray.py` has the real one."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support import tiny
from support.metering import ROWS, descend, linear, mlp, sgd

import flopsight
from flopsight.integrations import injected, ray, ray_job
from flopsight.meter import device_events
from flopsight.meter.auto.job import Plan
from flopsight.sources.record.format import has_end

PASS_FLOPS = linear(8, 16, passes=2) + linear(16, 8)


@pytest.fixture
def ray_core(monkeypatch):
    class Worker:
        def record_task_log_end(self):
            pass

    core = SimpleNamespace(Worker=Worker, __file__="/ray/_private/worker.py")
    monkeypatch.setitem(sys.modules, "ray._private.worker", core)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(__version__="9.0"))
    return core


class Actor:
    """Its record is read while the meter is open, as it would be found after a kill."""

    def __init__(self, core, out):
        self.core, self.out = core, out
        self.main_thread = ThreadPoolExecutor(1)
        plan = Plan(options={"peak_tflops": 1, "out": out})
        self.job = self.main_thread.submit(ray_job.RayJob, plan).result()
        self.model = mlp(8, 16, 8)
        self.optimizer = sgd(self.model)

    def call(self, method, *args, thread=None):
        def actor_method_executor():
            method(*args)
            self.core.Worker().record_task_log_end()

        (thread or self.main_thread).submit(actor_method_executor).result()

    def train(self, steps):
        for _ in range(steps):
            descend(self.optimizer, self.model(torch.ones(ROWS, 8)))

    def accumulate(self):
        self.model(torch.ones(ROWS, 8)).sum().backward()

    def found(self):
        assert self.job.meter._outputs.path
        report = flopsight.report(self.out)
        return report.total_steps, report.total_model_flops, "unfinished" in tiny.codes(report)


@pytest.fixture
def actor(ray_core, tmp_path, monkeypatch):
    monkeypatch.setattr(ray_job, "_WRITING_BUDGET_S", 100.0)
    actor = Actor(ray_core, tmp_path)
    yield actor
    actor.main_thread.submit(actor.job.close).result()
    actor.main_thread.shutdown()


def test_the_record_is_whole_after_each_task(actor):
    for tasks in (1, 2, 3):
        actor.call(actor.train, 70)
        assert actor.found() == (70 * tasks, 70 * tasks * PASS_FLOPS, False)


def test_a_worker_that_is_killed_in_a_task_is_unfinished(actor):
    actor.call(actor.train, 70)
    actor.main_thread.submit(actor.train, 1).result()
    assert actor.found() == (71, 71 * PASS_FLOPS, True)
    assert not has_end(actor.job.meter._outputs.path, or_provisional=True)


def test_a_waiting_worker_has_not_ended_for_the_others_of_its_launch(actor):
    actor.call(actor.train, 3)
    record = actor.job.meter._outputs.path
    assert (has_end(record), has_end(record, or_provisional=True)) == (False, True)
    actor.call(actor.job.close)
    assert has_end(record)


def test_a_task_that_takes_no_step_writes_nothing(actor):
    actor.call(actor.train, 3)
    before = actor.job.meter._outputs.path.read_bytes()
    actor.call(lambda: None)
    assert actor.job.meter._outputs.path.read_bytes() == before


def test_past_its_budget_the_meter_stops_writing_after_tasks(actor, monkeypatch):
    actor.call(actor.train, 70)
    monkeypatch.setattr(ray_job, "_WRITING_BUDGET_S", -1.0)
    actor.call(actor.train, 5)
    assert actor.found() == (71, 71 * PASS_FLOPS, True)


@pytest.mark.parametrize(("busy_s", "is_whole"), [(0.02, True), (1000, False)])
def test_a_task_waits_for_its_device_only_briefly(actor, monkeypatch, busy_s, is_whole):
    class Event:
        def __init__(self, device):
            self.at = time.monotonic() + busy_s

        def query(self):
            return time.monotonic() >= self.at

        def synchronize(self):
            waits.append(self.at - time.monotonic())

        def elapsed_time(self, end):
            return (end.at - self.at) * 1000

    waits = []
    monkeypatch.setattr(device_events, "has_events", lambda device: True)
    monkeypatch.setattr(device_events, "record_event", Event)
    actor.call(actor.train, 20)
    assert max(waits, default=0) <= 0
    assert (actor.found() == (20, 20 * PASS_FLOPS, False)) == is_whole


def test_one_step_may_be_spread_over_several_threads(actor):
    with ThreadPoolExecutor(1) as second, ThreadPoolExecutor(1) as third:
        for _ in range(40):
            for thread in (second, second, third, None):
                actor.call(actor.accumulate, thread=thread)
            actor.call(actor.optimizer.step, thread=second)
        assert actor.found() == (40, 40 * 4 * PASS_FLOPS, False)


def test_a_prefetching_thread_is_not_the_job(actor):
    encoder = mlp(8, 64).requires_grad_(False)
    for _ in range(5):
        prefetcher = threading.Thread(target=encoder, args=(torch.ones(ROWS, 8),))
        prefetcher.start()
        prefetcher.join()
        actor.call(actor.train, 1)
    assert actor.found() == (5, 5 * PASS_FLOPS, False)


def test_training_in_the_background_is_written_once_it_is_over(actor):
    has_trained, may_end = threading.Event(), threading.Event()
    teacher = mlp(8, 64).requires_grad_(False)

    def train():
        teacher(torch.ones(ROWS, 8))
        actor.train(70)
        has_trained.set()
        may_end.wait(60)

    trainer = threading.Thread(target=train)
    trainer.start()
    assert has_trained.wait(60)
    actor.call(lambda: None)
    assert actor.found()[2]
    may_end.set()
    trainer.join()
    actor.call(lambda: None)
    assert actor.found() == (70, 70 * PASS_FLOPS + linear(8, 64, passes=1), False)


def test_a_ray_that_is_not_understood_is_named(ray_core, capfd):
    del ray_core.Worker.record_task_log_end
    ray_job.RayJob(Plan()).close()
    assert "the tasks of Ray 9.0 cannot be followed" in capfd.readouterr().err


def test_the_hook_meters_a_worker_once_and_needs_a_folder(monkeypatch, capfd):
    plans = []
    monkeypatch.setattr(injected, "_is_armed", False)
    monkeypatch.setattr(injected, "start_job", lambda **plan: plans.append(plan["options"]))
    monkeypatch.delenv("FLOPSIGHT_OUT", raising=False)
    ray.meter_worker()
    assert "Set FLOPSIGHT_OUT" in capfd.readouterr().err
    ray.meter_worker("first", tp=2)
    ray.meter_worker("second")
    assert plans == [{"out": "first", "tp": 2}]
