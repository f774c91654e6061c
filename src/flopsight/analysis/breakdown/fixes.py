"""What to fix first: the parts of the waterfall as findings, by the MFU that each could gain."""

from collections.abc import Iterator, Mapping, Sequence

from flopsight.analysis.breakdown.communication_losses import communication_losses
from flopsight.analysis.breakdown.idle_losses import idle_losses
from flopsight.analysis.breakdown.kernel_losses import kernel_losses
from flopsight.analysis.breakdown.losses import LEAST_SHARE, RECOVERABLE_SHARE, TimeLoss, TracedJob
from flopsight.analysis.breakdown.waterfall import Waterfall
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import duration, points
from flopsight.reports.results.breakdown import Bubble, Fix, Straggler
from flopsight.reports.waterfall_parts import (
    FROZEN,
    GENERATION,
    MODEL,
    OPTIMIZER,
    PADDING,
    RECOMPUTE,
    WAIT,
    is_in_a_step,
)

# Under this MFU, a gain in points reads as nothing, so it is given as a speed-up.
_LEAST_MFU_FOR_POINTS = 0.01
# These are reported if their kernels take a large share of the time, however little could be saved.
_KNOWN_CAUSES = (
    Code.UNFUSED_ATTENTION,
    Code.LARGE_LOGITS,
    Code.MISALIGNED_MATMUL,
    Code.SLOW_COLLECTIVE,
)
# For each part of the time outside the steps: its code, what to call it, and the action.
_PAUSE_ADVICE = {
    "checkpoint": (Code.CHECKPOINT_TIME, "Checkpoints", "Save asynchronously, or less often."),
    "evaluation": (
        Code.EVALUATION_TIME,
        "Evaluation passes",
        "Evaluate less, or on other devices.",
    ),
    "stall": (Code.STALL, "Unexplained stalls", "Look at the job's log near its slowest steps."),
    "between-steps": (
        Code.BETWEEN_STEPS,
        "Gaps between the steps that the log times",
        "Look at what the framework's timer leaves out: often data, logging or saving. If a "
        "table's steps are not those of training, name the right column with --columns.",
    ),
    "restart": (Code.RESTART_TIME, "Gaps between starts", "Restart automatically, on spare nodes."),
}
# A record's own findings of these codes say why. Each has its part, and what to call that.
_RECORDED_LOSSES = {
    Code.DATA_WAIT: ("data", "Waiting for data takes"),
    Code.PADDING: (PADDING, "Padding takes"),
    Code.STRAGGLER: (WAIT, "Ranks wait for each other for"),
    Code.STALL: ("stall", "Stalls take"),
}


def rank_fixes(
    waterfall: Waterfall,
    traced: TracedJob | None,
    stragglers: Sequence[Straggler],
    bubble: Bubble | None,
    findings: Sequence[Finding],
    *,
    recorded_findings: Sequence[Finding],
    is_recompute_known: bool,
    steady_mfu: float | None,
) -> tuple[tuple[Fix, ...], list[Finding]]:
    """The fixes, the most valuable first, and all the findings, with those of fixes in front.

    A cause that a trace names gets a part of its own here, so this changes the `waterfall`.
    `recorded_findings` are those of the `findings` that are from the run's record or log.
    `steady_mfu` is the headline's, if the waterfall is of the wall time and ends at another.
    """
    steps_s = waterfall.steps_s
    losses = [
        each for each in _run_losses(waterfall, is_recompute_known) if _is_large(each, steps_s)
    ]
    recorded = {finding.code: finding for finding in recorded_findings}
    losses += _recorded_losses(waterfall, stragglers, recorded)
    if traced:
        in_trace = (
            *idle_losses(traced),
            *communication_losses(traced, bubble),
            *kernel_losses(traced),
        )
        losses += (loss for loss in in_trace if _is_large(loss, steps_s))
    # Of two losses with one code, the later has more evidence: a record's, or a trace's.
    by_code = {loss.code: loss for loss in losses}

    fixes: list[Fix] = []
    fix_findings = []
    for loss in sorted(by_code.values(), key=_likely_saving_s, reverse=True):
        fix = _fix(loss, waterfall, steady_mfu)
        if fix.parts and not any(set(fix.parts) & set(other.parts) for other in fixes):
            fixes.append(fix)
            fix_findings.append(
                loss.code.warning(
                    loss.message + _gain(fix, loss, waterfall, steady_mfu), loss.action
                )
            )
    # The run's own finding of a fix's code is in the fix now. One from the counters is not.
    fixed_codes = {fix.code for fix in fixes}
    folded = [finding for code, finding in recorded.items() if code in fixed_codes]
    return tuple(fixes), fix_findings + [each for each in findings if each not in folded]


def _fix(loss: TimeLoss, waterfall: Waterfall, steady_mfu: float | None) -> Fix:
    window_s, lost_s = waterfall.window_s, waterfall.seconds_of(loss.parts)
    saved_s = loss.seconds * (loss.recoverable or 0)
    # A fix saves no more than its parts, but for a straggler's: the slow rank's own delay lies in
    # another part than the others' wait for it.
    if loss.code is not Code.STRAGGLER:
        saved_s = min(saved_s, lost_s)
    mfu = waterfall.seconds[MODEL] / window_s
    has_gain = mfu and loss.recoverable is not None and window_s > saved_s
    steady_gain = None
    if (
        has_gain
        and steady_mfu
        and all(map(is_in_a_step, loss.parts))
        and waterfall.steps_s > saved_s
    ):
        steady_gain = steady_mfu * saved_s / (waterfall.steps_s - saved_s)
    return Fix(
        code=str(loss.code),
        parts=waterfall.present(loss.parts),
        share=lost_s / window_s,
        seconds=saved_s,
        mfu_gain=mfu * saved_s / (window_s - saved_s) if has_gain else None,
        steady_mfu_gain=steady_gain,
    )


def _gain(fix: Fix, loss: TimeLoss, waterfall: Waterfall, steady_mfu: float | None) -> str:
    """A sentence on what a fix is worth, if that is known."""
    window_s = waterfall.window_s
    if not 0 < fix.seconds < window_s:
        return ""
    fixing = "Halving that time" if loss.recoverable == RECOVERABLE_SHARE else "Fixing it"
    mfu = steady_mfu or waterfall.seconds[MODEL] / window_s
    if not fix.mfu_gain or mfu < _LEAST_MFU_FOR_POINTS:
        return (
            f" {fixing} could make the run {window_s / (window_s - fix.seconds):.2f} times as fast."
        )
    gain = points(fix.mfu_gain, "sustained MFU" if steady_mfu else "MFU")
    if fix.steady_mfu_gain:
        steady_gain = points(fix.steady_mfu_gain)
        is_same = steady_gain == points(fix.mfu_gain)
        gain = steady_gain if is_same else f"{steady_gain}, and {gain}"
    return f" {fixing} could gain {gain}."


def _likely_saving_s(loss: TimeLoss) -> float:
    return loss.seconds * (RECOVERABLE_SHARE if loss.recoverable is None else loss.recoverable)


def _is_large(loss: TimeLoss, steps_s: float) -> bool:
    time_s = loss.seconds if loss.code in _KNOWN_CAUSES else _likely_saving_s(loss)
    return time_s > LEAST_SHARE * steps_s and loss.recoverable != 0


def _recorded_losses(
    waterfall: Waterfall, stragglers: Sequence[Straggler], by_code: Mapping[str, Finding]
) -> Iterator[TimeLoss]:
    """The run's own findings that have a part of the waterfall, each with its size put first."""
    for code, (part, subject) in _RECORDED_LOSSES.items():
        if code in by_code and waterfall.present([part]):
            seconds = waterfall.seconds[part]
            if code is Code.STRAGGLER and stragglers:
                seconds = stragglers[0].share * waterfall.steps_s
            message = f"{subject} {waterfall.size(part)}. {by_code[code].message}"
            yield TimeLoss(code, [part], seconds, message, by_code[code].action)


def _run_losses(waterfall: Waterfall, is_recompute_known: bool) -> Iterator[TimeLoss]:
    """The losses that show without a trace.

    Start-up and compilation are not among them: they shrink by themselves as a run gets longer.
    """
    seconds = waterfall.seconds
    for part, (code, what, action) in _PAUSE_ADVICE.items():
        message = f"{what} take {duration(seconds[part])}, {waterfall.size(part)}."
        yield TimeLoss(code, [part], seconds[part], message, action)
    yield TimeLoss(
        Code.GENERATION_TIME,
        [GENERATION],
        seconds[GENERATION],
        f"Generation takes {waterfall.size(GENERATION)} beyond its arithmetic. Decoding reads all "
        "the weights for each token.",
        "Generate more sequences at once, or with an inference engine such as vLLM.",
        RECOVERABLE_SHARE,
    )
    yield TimeLoss(
        Code.FROZEN_TIME,
        [FROZEN],
        seconds[FROZEN],
        f"Frozen models take {waterfall.size(FROZEN)} beyond their arithmetic.",
        "Run them in 16 bits and compiled, or compute their outputs once and keep them.",
        RECOVERABLE_SHARE,
    )
    yield TimeLoss(
        Code.OPTIMIZER_MATMULS,
        [OPTIMIZER],
        seconds[OPTIMIZER],
        f"The optimizer's own matmuls take {waterfall.size(OPTIMIZER)}. MFU does not count them.",
        "Use a larger batch for each step, or divide the optimizer's work among the ranks.",
        RECOVERABLE_SHARE,
    )
    if is_recompute_known:
        yield TimeLoss(
            Code.RECOMPUTE,
            [RECOMPUTE],
            seconds[RECOMPUTE],
            f"Work that is done again, as by activation checkpointing, takes "
            f"{waterfall.size(RECOMPUTE)}.",
            "If memory allows, checkpoint fewer layers, or only what is cheap to run again.",
        )
