"""The launcher's side inside a job's process. It loads nothing more until torch is imported.

The launcher's orders come as JSON in an environment variable, which `launcher.run` fills.
"""

import json
import os
import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any

from flopsight.core.imports import when_imported

VARIABLE = "FLOPSIGHT_RUN"


def arm() -> None:
    """Meter this process from when it imports torch, unless it has outlived the launcher."""
    orders = json.loads(os.environ[VARIABLE])
    if not _has_gone(orders["launcher_pid"], orders["pid_space"]):
        when_imported("torch", partial(_start, orders, time.time()))


def pid_space() -> str:
    """A name for the machine and the container, within which a process id has its meaning."""
    if sys.platform == "win32":
        return ""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{os.uname().nodename} {namespace}"


def _has_gone(pid: int, space: str) -> bool:
    if sys.platform == "win32" or space != pid_space():
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _start(orders: dict[str, Any], process_started: float, torch: object) -> None:
    from flopsight.core.streams import say

    try:
        _start_job(orders, process_started)
    except Exception as error:
        say(
            f"this process is not metered: {error!r}. Install flopsight for {sys.executable}, "
            "with torch 2.6 or newer. The job goes on."
        )


def _start_job(orders: dict[str, Any], process_started: float) -> None:
    from pathlib import Path

    from flopsight.integrations import sinks
    from flopsight.meter.job import Job, Plan
    from flopsight.pytorch.profile import job_profilers
    from flopsight.record.folder import Place
    from flopsight.record.launch import LaunchIndex
    from flopsight.record.own_run import LaunchedRun

    resume_at = None
    if orders["resume_at"]:
        folder, attempt = orders["resume_at"]
        resume_at = Place(Path(folder), attempt)
    run = LaunchedRun(LaunchIndex(Path(orders["index"])), resume_at, process_started)
    # The first attempt's start-up begins at the launch, and a later one's with its process.
    started = process_started if run.is_later_process else orders["launched"]
    began = time.perf_counter() - max(0, time.time() - started)
    made = [getattr(sinks, name)(*arguments) for name, arguments in orders["sinks"].items()]
    if orders["plan"]["profile"]:
        job_profilers.watch()
    options = orders["options"] | {"sinks": made, "resume": run}
    Job(Plan(options=options, began=began, **orders["plan"]))
