"""The launcher's side inside a job's process. It loads nothing more until torch is imported."""

import json
import os
import sys
import time
from functools import partial
from typing import Any

from flopsight.core.imports import when_imported

VARIABLE = "FLOPSIGHT_RUN"


def arm() -> None:
    """A process that starts after another was metered continues that one's run."""
    orders = json.loads(os.environ[VARIABLE])
    try:
        later = bool(os.listdir(orders["markers"]))
    except OSError:
        return  # The launcher has gone, and this process has outlived the job.
    began = time.perf_counter() - (0 if later else max(0, time.time() - orders["launched"]))
    when_imported("torch", partial(_start, orders, began, later))


def _start(orders: dict[str, Any], began: float, later: bool, torch: object) -> None:
    try:
        from flopsight.integrations import sinks
        from flopsight.meter.job import Job, Plan

        made = [getattr(sinks, name)(*arguments) for name, arguments in orders["sinks"].items()]
        options = orders["options"] | {"sinks": made}
        options["resume"] |= later
        mark = partial(_mark, orders["markers"])
        Job(Plan(options=options, began=began, on_open=mark, **orders["plan"]))
    except Exception as error:
        print(
            f"flopsight: this process is not metered: {error!r}. Install flopsight for "
            f"{sys.executable}, with torch 2.6 or newer. The job goes on.",
            file=sys.stderr,
        )


def _mark(folder: str, record: os.PathLike[str]) -> None:
    """Tell the launcher where the record is."""
    os.symlink(record, os.path.join(folder, f"{time.time_ns()}-{os.getpid()}"))
