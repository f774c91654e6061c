"""Metering the workers of a Ray cluster that `flopsight run` did not start.

Name `meter_worker` in the job's runtime environment, and Ray calls it as each worker starts:

    worker_process_setup_hook: flopsight.integrations.ray.meter_worker
    env_vars: {FLOPSIGHT_OUT: /shared/runs}

Importing this loads neither Ray nor torch.
"""

import os
from time import perf_counter
from typing import Any

from flopsight.core.streams import print_diagnostic
from flopsight.integrations import injected

__all__ = ["meter_worker"]

OUT_VARIABLE = "FLOPSIGHT_OUT"


def meter_worker(out: str | os.PathLike[str] | None = None, **options: Any) -> None:
    """Measure whatever this worker trains, as `flopsight run` would. It never raises.

    `out` is the folder for the records, by default `$FLOPSIGHT_OUT`. `options` are those of
    `Meter`. A worker that `flopsight run` has reached keeps that command's folder and options.
    """
    if injected.is_armed():
        return
    out = out or os.environ.get(OUT_VARIABLE)
    if not out:
        print_diagnostic(
            "this Ray worker is not metered, since it has no folder for its record. Set "
            f"{OUT_VARIABLE} in the runtime environment's env_vars. The job continues."
        )
        return
    began = perf_counter()
    injected.with_torch(lambda: injected.start_job(options=options | {"out": out}, began=began))
