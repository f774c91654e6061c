"""How much of a trace its own FLOP count covers, and whether that count agrees with the model's."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from flopsight.analysis.breakdown.operator_names import operator_label
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import ARITHMETIC
from flopsight.core.quantities import percent, si
from flopsight.reports.waterfall_parts import GRAPHS, UNEXPLAINED
from flopsight.sources.profiler.profile import Profile, ProfiledOperator, Trait

_TOLERANCE = 0.05
_MOST_NAMED = 3
_LEAST_SPREAD = 0.0025


class ExpectedFlops(NamedTuple):
    """A model's FLOPs for one device in the traced window.

    `least` is what it needs, and `most` what a job may run for that, with masked pairs and padding.
    """

    least: float
    most: float


def mismatch_findings(
    profile: Profile, model: ExpectedFlops | None, mfu_source: Literal["record", "trace", "model"]
) -> Iterator[Finding]:
    counted = profile.counted
    if not (counted and model and model.least):
        return
    if counted > (1 + _TOLERANCE) * model.most:
        cause = "The job does more than the model needs: padding, a second model, repeated work"
    elif counted < (1 - _TOLERANCE) * model.least:
        cause = "The job does less than the model needs: frozen layers, shared work, unseen kernels"
    else:
        return
    yield Code.COUNT_MISMATCH.warning(
        message=f"A rank's operators add up to {si(counted, 'FLOP')}, {counted / model.least:.2f} "
        f"times the model's {si(model.least, 'FLOP')}. MFU uses the {mfu_source}'s count. {cause}, "
        "or a different batch.",
        action="Check --model, --tokens, --seq-len, --phase, --all-logits and --tp.",
    )


def uncounted_operators(profile: Profile) -> list[ProfiledOperator]:
    """The operators that may do arithmetic and whose FLOPs are not known, the costliest first."""
    parts = (*ARITHMETIC, GRAPHS, UNEXPLAINED)
    return [op for op, work in profile.operators.items() if op.part in parts and not work.flops]


def count_gap_findings(profile: Profile, gaps: Sequence[str]) -> Iterator[Finding]:
    """What a count that is good enough to use still leaves open."""
    if gaps:
        yield Code.COUNT_HAS_GAPS.warning(
            message=f"The count leaves out {percent(1 - (profile.coverage or 0))} of the "
            f"arithmetic kernels' time: {_first_names(gaps)}.",
            action="If such a kernel does no matmul, give its class with --kernels-file.",
        )
    if profile.flops_spread > _LEAST_SPREAD * profile.total_flops:
        yield Code.COUNT_ESTIMATED.info(
            message=f"{_bounded_operators(profile)}. The count is the middle of those bounds.",
            action="For the exact count, measure the job with `flopsight run`.",
        )


def low_coverage_findings(profile: Profile, has_model: bool) -> Iterator[Finding]:
    if profile.counted or profile.blind:
        return
    problem, remedy = _coverage_problem_and_remedy(profile)
    if has_model:
        action = (
            f"{remedy}."
            if remedy
            else ("No action is needed if the model and its batch are right.")
        )
        yield Code.LOW_COVERAGE.info(f"{problem}. So MFU uses the model's FLOP count.", action)
        return
    options = "--model gives" if profile.served else "--model, --tokens and --seq-len give"
    action = f"{options} an MFU."
    if profile.marks_show_decode:
        action = f"{options} an MFU and a Model Bandwidth Utilization (MBU)."
    if remedy:
        action = f"{remedy}. {action}"
    yield Code.LOW_COVERAGE.warning(f"{problem}. So the waterfall shows only time.", action)


def _coverage_problem_and_remedy(profile: Profile) -> tuple[str, str | None]:
    """There is no remedy where only the model can give the work."""
    if profile.coverage is None:
        return "The trace has no matmul or attention kernel", "Profile a step of the model"
    if profile.flops_spread > profile.likely_uncounted_flops:
        return _bounded_operators(profile), "Measure the job with `flopsight run`"

    operators = uncounted_operators(profile)
    uncounted_s = sum(profile.uncounted.values())
    if 2 * profile.uncounted[GRAPHS] > uncounted_s:
        return (
            "The work is in graphs whose kernels were not recorded separately",
            "To see their kernels, profile with --cuda-graph-trace=node",
        )
    is_mostly_replayed = 2 * (profile.uncounted_replays_s + profile.unseen_s) > uncounted_s
    if not (profile.has_shapes or is_mostly_replayed):
        remedy = None if Trait.XLA in profile.traits else profile.how_to_record_shapes
        return "The trace records no shapes, so it has no FLOPs", remedy
    if is_mostly_replayed:
        cause = "was replayed from graphs, with no capture that matches them"
        remedy = "Give a trace of the graphs' capture too, with shapes"
    elif operators and operators[0].shapes:
        cause = "has no formula, or does not record enough for one"
        remedy = None
    else:
        cause = "has no operator with shapes, or was launched before the profile"
        remedy = "Profile whole steps" if profile.window == "all" else None
    problem = (
        f"Recorded shapes give the FLOPs of {percent(profile.coverage)} of the arithmetic "
        f"kernels' time. The rest {cause}"
    )
    if operators:
        problem += f": {_first_names([operator_label(operator) for operator in operators])}"
    return problem, remedy


def _bounded_operators(profile: Profile) -> str:
    names = [operator_label(op) for op, work in profile.operators.items() if work.flops_spread]
    return (
        f"The trace gives only bounds for the work of {_first_names(names)}, since it does not "
        "show the lengths or masks that decide it"
    )


def _first_names(names: Sequence[str]) -> str:
    return ", ".join(list(dict.fromkeys(names))[:_MOST_NAMED])
