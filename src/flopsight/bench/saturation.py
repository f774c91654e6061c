"""A model's throughput as its batch grows, and then in one window at the best batch."""

import gc
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from flopsight.bench.device import out_of_memory
from flopsight.bench.random_model import Steps
from flopsight.bench.session import Session
from flopsight.bench.window import probe, timed
from flopsight.core.errors import InputError, brief
from flopsight.reports.results.benchmark import BatchRate, Saturation

# Whatever changes a figure of the suite, in its list or in its method, needs a new version.
SUITE_VERSION = 1


class Task(NamedTuple):
    """An encoder-decoder's decoder is given `target_len` tokens. A vision model has no lengths."""

    name: str
    model: str
    phase: str
    seq_len: int | None = None
    target_len: int | None = None


SUITE = (
    Task("distilbert-train", "distilbert-base-uncased", "train", 128),
    Task("flan-t5-small-inference", "flan-t5-small", "inference", 128, 32),
    Task("gpt2-train", "gpt2", "train", 256),
    Task("vit-base-inference", "vit-base-patch16-224", "inference"),
)


class Limits(NamedTuple):
    noise_band: float
    max_batch: int
    max_memory: int | None


_FLAT_DOUBLINGS = 2
# The time of a batch on the curve, as a share of the window.
_POINT = 0.2


def saturate(
    session: Session,
    blank: Saturation,
    config: Mapping[str, Any],
    sample: Mapping[str, Any],
    limits: Limits,
) -> Saturation:
    """`blank` says what is to run. On several ranks, the slowest decides for all."""
    rig, train, curve = session.rig, blank.phase == "train", list[BatchRate]()
    steps: Steps | None = None
    batch, stopped = 1, None

    def step_seconds() -> float | None:
        nonlocal steps
        try:
            steps = steps or Steps(config, blank.name, rig, blank.dtype, train)
            run = steps.step(sample, batch)
            # The optimizer makes its state in the very first step.
            timed(run, rig.wait, 1 + (batch == 1))
            return probe(run, rig.wait, 2 * _POINT * session.duration_s)
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise InputError(f"{blank.name} does not run here: {brief(error)}") from None
            return None

    with rig.precision(blank.dtype), rig.within(limits.max_memory):
        while not stopped:
            session.tell(f"{blank.name}: batch {batch:,}")
            times = session.group.gather(step_seconds())
            if None in times:
                stopped = "memory"
                break
            step_s = max(filter(None, times))
            curve.append(BatchRate(batch=batch, samples_per_s=batch / step_s))
            if is_flat([point.samples_per_s for point in curve], limits.noise_band):
                stopped = "saturated"
            elif batch >= limits.max_batch:
                stopped = "max-batch"
            elif 2 * step_s > session.duration_s:
                stopped = "time"
            batch = min(2 * batch, limits.max_batch)
        found = replace(blank, stopped=stopped, curve=tuple(curve))
        # Memory may have been left in pieces, so what fitted once is tried again.
        for point in sorted(curve, key=lambda each: -each.samples_per_s):
            gc.collect()
            rig.free_bytes()
            batch = point.batch
            if steps and (stopped != "memory" or None not in session.group.gather(step_seconds())):
                break
        else:
            return found
    best = batch
    session.tell(f"{blank.name}: holding batch {best:,}")
    with rig.precision(blank.dtype):
        held, _ = session.hold(blank.name, steps.step(sample, best), best, settle=rig.is_gpu)
    tokens = held.rate * blank.seq_len if blank.seq_len else None
    return replace(found, batch=best, samples_per_s=held.rate, tokens_per_s=tokens, window=held)


def is_flat(rates: list[float], band: float) -> bool:
    """Whether the last two batches are no more than `band` over the best before them."""
    earlier, latest = rates[:-_FLAT_DOUBLINGS], rates[-_FLAT_DOUBLINGS:]
    return bool(earlier) and max(latest) <= (1 + band) * max(earlier)
