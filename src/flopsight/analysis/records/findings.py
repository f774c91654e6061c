"""What a record lacks, and what its steady steps show to be wrong with the job."""

from collections.abc import Iterator

from flopsight.analysis.records.ranks import JobAttempt
from flopsight.analysis.run import Run
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import duration, percent, plural
from flopsight.core.record import Interval
from flopsight.core.steady_state import FEWEST_STEADY_STEPS

_DATA_WAIT_SHARE = 0.05
_PADDING_SHARE = 0.10


def record_findings(
    run: Run, steady: Interval, last: JobAttempt, has_work: bool, unlike_attempts: int
) -> Iterator[Finding]:
    """`unlike_attempts` is how many attempts had another model or other devices than the `last`."""
    if steady.steps < FEWEST_STEADY_STEPS:
        yield Code.FEW_STEPS.warning(
            f"After warm-up there {'is' if steady.steps == 1 else 'are'} "
            f"{plural(steady.steps, 'steady step')}, too few for a reliable MFU.",
            "Record at least ten steps.",
        )
    if steady.steps and not has_work:
        yield Code.NO_WORK.warning(
            "Steps were timed, but nothing says how much work they did.",
            "Pass the batch, tokens= or flops= to meter.step, or --tokens to `flopsight run`.",
        )
    elif has_work and run.flops.convention is None and last.basis.observed:
        yield Code.NO_WORK.warning(
            "No matmul, convolution or attention was seen in the steps, so there is no MFU.",
            "If the work runs outside PyTorch's operators, give --model to `flopsight report`, or "
            "flops= to meter.step.",
        )
    elif has_work and run.flops.convention is None:
        yield Code.NO_MODEL.warning(
            "The work was recorded, but the model is not known, so its FLOPs cannot be counted.",
            "Give --model or --params to `flopsight report`, or flops= to meter.step.",
        )
    if has_work and run.hardware.peak is None:
        yield Code.NO_PEAK.warning(
            "The device's peak is not known, so there is no MFU.",
            "Give --device or --peak-tflops to `flopsight report`.",
        )
    if steady.steps and steady.data_s > _DATA_WAIT_SHARE * steady.step_s:
        step, wait = (duration(time_s / steady.steps) for time_s in (steady.step_s, steady.data_s))
        yield Code.DATA_WAIT.warning(
            f"The data loader does not keep up: a steady step of {step} waits {wait} for its "
            "batch.",
            "Add loader workers or prefetching, or tokenise ahead of time.",
        )
    if (run.speed.padding_share or 0) > _PADDING_SHARE:
        yield Code.PADDING.warning(
            f"Sequences of different lengths share a batch, so "
            f"{percent(run.speed.padding_share or 0)} of its positions are padding.",
            "Pack sequences, or batch them by length.",
        )
    if unlike_attempts:
        yield Code.JOB_CHANGED.warning(
            f"{plural(unlike_attempts, 'earlier attempt')} had a different model, precision or "
            "number of devices. The steady figures leave those out; the totals and sustained MFU "
            "do not.",
            "Start a new run, without resuming, to measure a changed job.",
        )
    has_stopped = any(finding.code == Code.METER_STOPPED for finding in last.findings)
    if not (last.lead.ended or has_stopped):
        yield Code.UNFINISHED.info(
            "The record has no end: the job is still running, or it was killed.",
            "If the job is running, report again later. Steps after the last recorded interval are "
            "not included.",
        )
