"""A model's throughput as its batch grows, and then in one window at the best batch."""

import gc
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from flopsight.bench.device import is_out_of_memory
from flopsight.bench.random_model import ModelSteps
from flopsight.bench.session import BenchSession
from flopsight.bench.window import Operation, probe, time_calls
from flopsight.core.errors import InputError, describe_error
from flopsight.reports.results.benchmark import BatchRate, Saturation

# Whatever changes a figure of the suite, in its list or in its method, needs a new version.
SUITE_VERSION = 1


class SuiteTask(NamedTuple):
    """A model to benchmark. `target_len` is for a decoder, and a vision model has no lengths."""

    name: str
    model: str
    phase: str
    seq_len: int | None = None
    target_len: int | None = None


SUITE = (
    SuiteTask("distilbert-train", "distilbert-base-uncased", "train", 128),
    SuiteTask("flan-t5-small-inference", "flan-t5-small", "inference", 128, 32),
    SuiteTask("gpt2-train", "gpt2", "train", 256),
    SuiteTask("vit-base-inference", "vit-base-patch16-224", "inference"),
)


class SweepLimits(NamedTuple):
    """When the batch stops growing. A gain within `noise_band`, a fraction, counts as none."""

    noise_band: float
    max_batch: int
    max_memory: int | None


_StopReason = Literal["memory", "saturated", "max-batch", "time"]
_FLAT_DOUBLINGS = 2
# How long each batch size is probed for, as a share of the window.
_PROBE_SHARE = 0.4


class _BatchSweep:
    """Times one model at growing batch sizes. On several ranks, the slowest decides for all."""

    def __init__(
        self,
        session: BenchSession,
        task: Saturation,
        config: Mapping[str, Any],
        sample: Mapping[str, Any],
    ) -> None:
        self._session, self._task, self._config, self._sample = session, task, config, sample
        self._model: ModelSteps | None = None
        self.curve: list[BatchRate] = []

    def step(self, batch: int) -> Operation:
        # The model is built here, since that too may run out of memory.
        if self._model is None:
            task, rig = self._task, self._session.rig
            is_training = task.phase == "train"
            self._model = ModelSteps(self._config, task.name, rig, task.dtype, is_training)
        return self._model.step(self._sample, batch)

    def grow(self, limits: SweepLimits) -> _StopReason:
        """Double the batch, and add to `curve`, until there is a reason to stop."""
        batch = 1
        while True:
            self._session.tell(f"{self._task.name}: batch {batch:,}")
            step_s = self._slowest_step_s(batch)
            if step_s is None:
                return "memory"
            self.curve.append(BatchRate(batch=batch, samples_per_s=batch / step_s))
            if is_flat([point.samples_per_s for point in self.curve], limits.noise_band):
                return "saturated"
            if batch >= limits.max_batch:
                return "max-batch"
            if 2 * step_s > self._session.duration_s:
                return "time"
            batch = min(2 * batch, limits.max_batch)

    def best_batch(self, stopped: _StopReason) -> int | None:
        """The fastest batch that still fits. Running out of memory may have fragmented it."""
        for point in sorted(self.curve, key=lambda p: -p.samples_per_s):
            gc.collect()
            self._session.rig.free_bytes()  # Empties torch's cache.
            if stopped != "memory" or self._slowest_step_s(point.batch) is not None:
                return point.batch
        return None

    def _slowest_step_s(self, batch: int) -> float | None:
        """None if any rank ran out of memory."""
        times = self._session.group.gather(self._step_s(batch))
        return None if None in times else max(filter(None, times))

    def _step_s(self, batch: int) -> float | None:
        wait = self._session.rig.wait
        try:
            run = self.step(batch)
            # The optimizer makes its state in the very first step.
            time_calls(run, wait, 2 if batch == 1 else 1)
            return probe(run, wait, _PROBE_SHARE * self._session.duration_s)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise InputError(
                    f"{self._task.name} does not run here: {describe_error(error)}"
                ) from None
            return None


def saturate(
    session: BenchSession,
    task: Saturation,
    config: Mapping[str, Any],
    sample: Mapping[str, Any],
    limits: SweepLimits,
) -> Saturation:
    """Fill in the measurements of `task`, a result that so far says only what is to run."""
    rig = session.rig
    sweep = _BatchSweep(session, task, config, sample)
    with rig.precision(task.dtype), rig.memory_limit(limits.max_memory):
        stopped = sweep.grow(limits)
        batch = sweep.best_batch(stopped)
    result = replace(task, stopped=stopped, curve=tuple(sweep.curve))
    if batch is None:
        return result
    session.tell(f"{task.name}: timing batch {batch:,}")
    with rig.precision(task.dtype):
        window, _ = session.hold(task.name, sweep.step(batch), batch, settle=rig.is_gpu)
    tokens_per_s = window.rate * task.seq_len if task.seq_len else None
    return replace(
        result, batch=batch, samples_per_s=window.rate, tokens_per_s=tokens_per_s, window=window
    )


def is_flat(rates: list[float], band: float) -> bool:
    """Whether the last two batches are no more than `band` over the best before them."""
    earlier, latest = rates[:-_FLAT_DOUBLINGS], rates[-_FLAT_DOUBLINGS:]
    return bool(earlier) and max(latest) <= (1 + band) * max(earlier)
