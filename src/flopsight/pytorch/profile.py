"""A profiler trace of some steps, with shapes."""

from pathlib import Path

import torch
from torch.profiler import ProfilerAction

from flopsight.core.errors import InputError


class Capture:
    def __init__(self) -> None:
        if torch._C._autograd._profiler_enabled():
            raise InputError("the job runs a profiler of its own, and two cannot run at once.")
        # With a schedule, each step is marked in the trace.
        self._profiler = torch.profiler.profile(
            record_shapes=True, schedule=lambda step: ProfilerAction.RECORD
        )
        self._profiler.start()

    def step(self) -> None:
        self._profiler.step()

    def save(self, path: Path | None) -> None:
        self._profiler.stop()
        if path:
            self._profiler.export_chrome_trace(str(path))
