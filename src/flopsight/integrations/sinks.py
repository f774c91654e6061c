"""Sinks for `Meter(sinks=...)`. A sink is any callable that takes a dict of figures.

A meter calls `attach` in the job's thread at the first step, where a library's current run can be
seen. It makes the other calls from a thread of its own, and on rank 0 unless `every_rank` is set.
A sink that has `sees_job_run` is fed on another rank if only that one has the job's run.
"""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from flopsight.core.errors import InputError

__all__ = ["MLflow", "Prometheus", "TensorBoard", "WandB"]

Figures = Mapping[str, float]

_PREFIX = "flopsight/"
_LOGGED = (
    "mfu hfu sustained_mfu tokens_per_s step_time_s model_flops_per_s_per_device total_tokens "
    "total_model_flops"
).split()


def _scalars(figures: Figures) -> dict[str, float]:
    return {_PREFIX + name: float(figures[name]) for name in _LOGGED if name in figures}


class TensorBoard:
    """`log_dir` is a folder, or a writer that has `add_scalar`."""

    def __init__(self, log_dir: Any) -> None:
        self._target = log_dir
        self._file: Any = None

    def attach(self) -> None:
        if not hasattr(self._target, "add_scalar"):
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.event_file_writer import EventFileWriter

            self._event, self._open = Event, EventFileWriter

    def __call__(self, figures: Figures) -> None:
        step = int(figures["total_steps"])
        if hasattr(self._target, "add_scalar"):
            for tag, value in _scalars(figures).items():
                self._target.add_scalar(tag, value, step)
            return
        self._file = self._file or self._open(os.fspath(self._target))
        event = self._event(wall_time=time.time(), step=step)
        for tag, value in _scalars(figures).items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._file.add_event(event)
        self._file.flush()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


class WandB:
    """Logs to `run`, else to the job's current run, else to one made by `wandb.init(**init)`.

    In the job's run the figures join the job's next row, since a row of their own would move the
    run's step on. If the job logs nothing itself, pass `commit=True`.
    """

    def __init__(self, run: Any = None, *, commit: bool = False, **init: Any) -> None:
        self._given, self._commit, self._init = run, commit, init

    def sees_job_run(self) -> bool:
        return (self._given or getattr(sys.modules.get("wandb"), "run", None)) is not None

    def attach(self) -> None:
        import wandb

        self._wandb, self._run = wandb, self._given or wandb.run
        self._is_own, self._defined = self._run is None, False

    def __call__(self, figures: Figures) -> None:
        if self._run is None:
            # It must not become the job's current run, nor take over the job's output.
            defaults: Any = {"reinit": "create_new", "settings": {"console": "off", "silent": True}}
            self._run = self._wandb.init(**defaults | self._init)
        if getattr(self._run, "_is_finished", False):
            return
        if not self._defined:
            self._run.define_metric(f"{_PREFIX}*", step_metric=f"{_PREFIX}step")
            self._defined = True
        row = _scalars(figures) | {f"{_PREFIX}step": figures["total_steps"]}
        self._run.log(row, commit=self._commit or self._is_own)

    def close(self) -> None:
        if self._is_own and self._run is not None:
            self._run.finish()


class MLflow:
    """Logs to `run_id`, else to the job's active run, else to a new one in its experiment."""

    def __init__(self, run_id: str | None = None, *, tracking_uri: str | None = None) -> None:
        self._given, self._uri = run_id, tracking_uri

    def sees_job_run(self) -> bool:
        mlflow = sys.modules.get("mlflow")
        return bool(self._given or (mlflow and mlflow.active_run()))

    def attach(self) -> None:
        import mlflow

        active = mlflow.active_run()
        self._mlflow, self._uri = mlflow, self._uri or mlflow.get_tracking_uri()
        self._run_id = self._given or (active and active.info.run_id)
        self._is_own = not self._run_id
        self._client: Any = None

    def __call__(self, figures: Figures) -> None:
        mlflow = self._mlflow
        self._client = self._client or mlflow.MlflowClient(self._uri)
        if not self._run_id:
            experiment = mlflow.tracking.fluent._get_experiment_id() or "0"
            self._run_id = self._client.create_run(experiment).info.run_id
        now, step = int(time.time() * 1000), int(figures["total_steps"])
        metrics = [mlflow.entities.Metric(*item, now, step) for item in _scalars(figures).items()]
        self._client.log_batch(self._run_id, metrics)

    def close(self) -> None:
        if self._is_own and self._run_id:
            self._client.set_terminated(self._run_id)


class Prometheus:
    """Serves this rank's share at `host`, on `port` plus the local rank, until the process ends."""

    every_rank = True

    def __init__(self, port: int = 9477, host: str = "127.0.0.1") -> None:
        self.port, self.host = port, host

    def attach(self) -> None:
        from prometheus_client import CollectorRegistry, start_http_server

        # Port 0 asks for any free one.
        port = self.port + int(os.environ.get("LOCAL_RANK", 0)) if self.port else 0
        if (self.host, port) not in _endpoints:
            registry, endpoint = CollectorRegistry(), _FigureCollector()
            registry.register(endpoint)
            server, _ = start_http_server(port, self.host, registry)
            port = server.server_port
            _endpoints[self.host, port] = endpoint
        self._endpoint = _endpoints[self.host, port]
        self.port = self.port or port

    def __call__(self, figures: Figures) -> None:
        self._endpoint.figures = figures


_COUNTERS = {
    "tokens": ("total_tokens", "This rank's share of the real tokens."),
    "model_flops": ("total_model_flops", "This rank's share of the FLOPs that the model needs."),
    "hardware_flops": ("total_hardware_flops", "Model FLOPs with recomputed and repeated work."),
    "steps": ("total_steps", "Optimizer steps."),
    "step_seconds": ("total_step_time_s", "Time inside steps."),
}
_GAUGES = {
    "mfu": "Model FLOPS Utilization of the latest steps, as a fraction.",
    "hfu": "Hardware FLOPS Utilization of the latest steps, as a fraction.",
    "sustained_mfu": "MFU over all wall time of this attempt, as a fraction.",
}


class _FigureCollector:
    """The latest figures, as a collector for prometheus_client."""

    def __init__(self) -> None:
        self.figures: Figures = {}

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        if not (figures := self.figures):
            return
        world = figures["world_size"]
        labels = {"rank": str(figures["rank"])}
        if job := os.environ.get("SLURM_JOB_ID"):
            labels["hpc_job"] = job  # dcgm-exporter's name for it, by which `fleet` joins the two.

        def metric(kind: Any, name: str, value: float, meaning: str) -> Any:
            family = kind(f"flopsight_{name}", meaning, labels=list(labels))
            family.add_metric(list(labels.values()), value)
            return family

        for name, (key, meaning) in _COUNTERS.items():
            value = figures.get(key, 0) / (1 if name.startswith("step") else world)
            yield metric(CounterMetricFamily, name, value, meaning)
        for name, meaning in _GAUGES.items():
            if name in figures:
                yield metric(GaugeMetricFamily, name, figures[name], meaning)
        if "peak_flops_per_s" in figures:
            peak = figures["peak_flops_per_s"] * figures["num_devices"] / world
            yield metric(
                GaugeMetricFamily,
                "peak_flops_per_second",
                peak,
                "Peak FLOP/s of this rank's devices.",
            )


_endpoints: dict[tuple[str, int], _FigureCollector] = {}


def parse_address(given: str | int) -> tuple[str, int]:
    """The host and the port of --prometheus."""
    host, _, port = str(given).strip().rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"--prometheus cannot be {str(given)[:40]!r}. Give 9477, or HOST:9477.")
    return host.strip("[]") or "127.0.0.1", int(port)
