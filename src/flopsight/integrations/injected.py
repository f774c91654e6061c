"""The launcher's side inside a job's process. It loads nothing more until torch or JAX is imported.

The launcher's orders come as JSON in an environment variable, which `launcher.run` fills.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from flopsight.core.import_hooks import when_imported
from flopsight.core.process_id import ProcessId

VARIABLE = "FLOPSIGHT_RUN"

_is_armed = False


def arm() -> None:
    """Meter this process from when it imports torch or JAX, unless it has outlived the launcher."""
    orders = json.loads(os.environ[VARIABLE])
    if not ProcessId(*orders["launcher"]).has_ended():
        started = time.time()
        with_torch(partial(_meter_torch, orders, started))
        when_imported("jax", partial(_meter_jax, orders, started))


def is_armed() -> bool:
    """Whether this process is metered, or will be once it imports torch."""
    return _is_armed


def with_torch(start: Callable[[], None]) -> None:
    """Call `start` once the process has imported torch. A fault in it does not reach the job."""
    global _is_armed
    _is_armed = True
    when_imported("torch", partial(_start, start))


def start_job(**plan: Any) -> None:
    """Meter this process, which has imported torch. The arguments are those of `Plan`."""
    from flopsight.meter.auto.job import Job
    from flopsight.meter.auto.plan import Plan

    ray_core = sys.modules.get("ray._private.worker")
    ray_worker = getattr(ray_core, "global_worker", None)
    if ray_core and ray_worker and ray_worker.mode == ray_core.WORKER_MODE:
        from flopsight.integrations.ray_job import RayJob

        RayJob(Plan(**plan))
    else:
        Job(Plan(**plan))


def _start(start: Callable[[], None], torch: object) -> None:
    from flopsight.core.streams import print_diagnostic

    try:
        start()
    except Exception as error:
        print_diagnostic(
            f"this process is not metered: {error!r}. Install flopsight for {sys.executable}, with "
            "torch 2.6 or newer. The job continues."
        )


def _meter_torch(orders: dict[str, Any], process_started: float) -> None:
    from flopsight.meter.hooks.torch_profiler import job_profilers

    if orders["plan"]["profile"]:
        job_profilers.watch()
    start_job(**_plan_of(orders, process_started))


def _meter_jax(orders: dict[str, Any], process_started: float, jax: object) -> None:
    from flopsight.core.streams import print_diagnostic

    try:
        from flopsight.meter.auto.plan import Plan
        from flopsight.meter.jax.job import JaxJob

        JaxJob(Plan(**_plan_of(orders, process_started)))
    except Exception as error:
        version = getattr(jax, "__version__", "of no known version")
        print_diagnostic(
            f"JAX {version} is not metered: {error!r}. Install a newer flopsight for "
            f"{sys.executable}, or give flopsight.Meter the model's config. The job continues."
        )


def _plan_of(orders: dict[str, Any], process_started: float) -> dict[str, Any]:
    """The arguments of `Plan`."""
    from pathlib import Path

    from flopsight.integrations import sinks
    from flopsight.sources.record.folder import AttemptPlace
    from flopsight.sources.record.launch import LaunchIndex
    from flopsight.sources.record.own_run import LaunchedRun

    resume_at = None
    if orders["resume_at"]:
        folder, attempt = orders["resume_at"]
        resume_at = AttemptPlace(Path(folder), attempt)
    index = LaunchIndex(Path(orders["index"]), ProcessId(*orders["launcher"]))
    run = LaunchedRun(index, resume_at, process_started)
    # The first attempt's start-up begins at the launch, and a later one's with its process.
    started = process_started if run.is_later_process else orders["launched"]
    began = time.perf_counter() - max(0, time.time() - started)
    made = [getattr(sinks, name)(*arguments) for name, arguments in orders["sinks"].items()]
    options = orders["options"] | {"sinks": made, "resume": run}
    return {"options": options, "began": began, **orders["plan"]}
