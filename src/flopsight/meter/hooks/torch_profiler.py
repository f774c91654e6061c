"""A profiler trace of some steps, which gives way to any profiler of the job's own.

A process can have one profiler session. When a second is prepared, the first loses its events,
and whichever stops last crashes the process.
"""

import gc
import gzip
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler
from torch.autograd import profiler_legacy

from flopsight.core.errors import InputError
from flopsight.pytorch.patching import AfterHook, Patches

# A job's idle profiler marks its steps in our trace too. Ours get the usual name as it is saved.
_OUR_STEP = "flopsight-step#"
_RENAMED = ((b'"ProfilerStep#', b'"JobStep#'), (f'"{_OUR_STEP}'.encode(), b'"ProfilerStep#'))


class JobProfilers:
    """The state of the job's own profilers: torch.profiler, the autograd profiler, `emit_nvtx`.

    Torch cannot say whether one is prepared, as in a schedule's warm-up, so `watch` must come
    before the job prepares one. `before_start` is called in the thread that is about to.
    """

    def __init__(self) -> None:
        self.before_start: Callable[[], None] | None = None
        # Hold this while starting or stopping a `Capture`, so that no job's thread cuts in.
        self.lock = threading.RLock()
        self.calls_are_ours = False
        self._in_session = False
        self._patches: Patches | None = None

    def watch(self) -> None:
        if self._patches:
            return
        self._patches = patches = Patches(on_fault=lambda error: None)
        patches.listen(autograd_profiler, "_prepare_profiler", self._starting)
        patches.listen(autograd_profiler, "_run_on_profiler_start", self._starting)
        patches.listen(autograd_profiler, "_disable_profiler", self._stopping)
        patches.listen(profiler_legacy, "_enable_profiler_legacy", self._starting)
        patches.listen(profiler_legacy, "_disable_profiler_legacy", self._stopping)

    @property
    def in_session(self) -> bool:
        """Whether one is prepared or recording, in any thread."""
        return self._in_session

    def _starting(self, args: Any, kwargs: Any) -> None:
        with self.lock:
            if not self.calls_are_ours:
                try:
                    if self.before_start:
                        self.before_start()
                finally:
                    self._in_session = True

    def _stopping(self, args: Any, kwargs: Any) -> AfterHook:
        with self.lock:
            return None if self.calls_are_ours else self._stopped

    def _stopped(self, result: Any) -> None:
        self._in_session = False


job_profilers = JobProfilers()


def profiler_is_free() -> bool:
    return not (job_profilers.in_session or torch._C._autograd._profiler_enabled())


class Capture:
    """A running profiler with shapes, whose first step is number `first_step`.

    Only the thread that made it can stop it. If the job starts a profiler in another thread, the
    capture is `overrun`: its events are lost, and it must stay as it is until the job's has ended.
    """

    def __init__(self, first_step: int) -> None:
        self.thread = threading.get_ident()
        self.overrun = False
        self._step = first_step
        self._marker, self._range = ExitStack(), ExitStack()
        self._profiler = torch.profiler.profile(record_shapes=True)
        _end_open_ranges()
        _as_ours(self._profiler.start)

    def begin_step(self) -> None:
        self._marker.enter_context(autograd_profiler.record_function(f"{_OUR_STEP}{self._step}"))
        self._step += 1

    def end_step(self) -> None:
        self._marker.close()

    def begin_range(self, name: str) -> None:
        self._range.enter_context(autograd_profiler.record_function(name))

    def end_range(self) -> None:
        if not self.overrun:
            self._range.close()

    def stop(self) -> None:
        if threading.get_ident() != self.thread:
            raise InputError("the thread that trained ended before the profiled steps did.")
        # Finding the open ranges takes long, and is no part of the last step.
        self.end_step()
        _end_open_ranges()
        if self.overrun:
            # The job's profiler ended the session. Stopping without one is a segmentation fault.
            session: Any = self._profiler.profiler
            _as_ours(session._prepare_trace)
        _as_ours(self._profiler.stop)

    def save(self, path: Path) -> None:
        """Write the stopped trace with gzip. Torch would do so through the temporary folder."""
        plain = path.with_name(f".{path.stem}.part")
        try:
            self._profiler.export_chrome_trace(str(plain))
            with plain.open("rb") as source, gzip.open(path, "wb") as target:
                while text := b"".join(source.readlines(2**20)):
                    for old, new in _RENAMED:
                        text = text.replace(old, new)
                    target.write(text)
        finally:
            plain.unlink(missing_ok=True)


def _as_ours(call: Callable[[], None]) -> None:
    with job_profilers.lock:
        job_profilers.calls_are_ours = True
        try:
            call()
        finally:
            job_profilers.calls_are_ours = False


def _end_open_ranges() -> None:
    """End every open `record_function`, at a moment when the job has no profiler of its own.

    A range that begins in one session and ends in another writes to the first one's freed memory.
    Ending a range twice does nothing, so the job's own exit from it stays harmless.
    """
    range_class = autograd_profiler.record_function
    for each in gc.get_referrers(range_class):
        if type(each) is range_class and getattr(each, "record", None) is not None:
            with torch._C.DisableTorchFunctionSubclass():
                torch.ops.profiler._record_function_exit._RecordFunction(each.record)
