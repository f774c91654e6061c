"""How much of a trace its own FLOP count covers, and whether that count agrees with the model's."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import ARITHMETIC
from flopsight.core.quantities import percent, shorten_name, si
from flopsight.reports.waterfall_parts import UNEXPLAINED
from flopsight.sources.profiler.profile import Profile, ProfiledOperator

_TOLERANCE = 0.05
_MOST_NAMED = 3
_LONGEST_NAME = 60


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
        cause = "The job does less than that: frozen layers, shared work, unseen kernels"
    else:
        return
    yield Code.COUNT_MISMATCH.warning(
        message=f"A rank's operators come to {si(counted, 'FLOP')}, and the model to "
        f"{si(model.least, 'FLOP')}: {counted / model.least:.2f} times. MFU is by the "
        f"{mfu_source}'s count. {cause}, or another batch.",
        action="Check --model, --tokens, --seq-len, --phase, --all-logits and --tp.",
    )


def uncounted_calls(profile: Profile) -> list[ProfiledOperator]:
    """The arithmetic and unknown operators whose FLOPs are not known, the costliest first."""
    parts = (*ARITHMETIC, UNEXPLAINED)
    calls = (call for call in profile.operators if call.part in parts and not call.flops)
    return sorted(calls, key=lambda call: -profile.operators[call].seconds)


def low_coverage_findings(profile: Profile, has_model: bool) -> Iterator[Finding]:
    if profile.counted or profile.blind:
        return
    problem, remedy = _coverage_problem_and_remedy(profile)
    if has_model:
        yield Code.LOW_COVERAGE.info(f"{problem}. So MFU is by the model's count.", f"{remedy}.")
    else:
        yield Code.LOW_COVERAGE.warning(
            f"{problem}. So the waterfall is of time alone.",
            f"{remedy}. --model, --tokens and --seq-len give an MFU.",
        )


def _coverage_problem_and_remedy(profile: Profile) -> tuple[str, str]:
    if profile.coverage is None:
        return "The trace has no matmul or attention kernel", "Profile a step of the model"
    calls = uncounted_calls(profile)
    if calls and calls[0].shapes:
        cause = "has no formula"
        remedy = "Count it with the model"
    else:
        cause = "has no shapes, was replayed from a graph, or was launched before the profile"
        remedy = "Profile whole steps with record_shapes=True and no CUDA graphs"
    problem = (
        f"Recorded shapes give the FLOPs of {percent(profile.coverage)} of the arithmetic "
        f"kernels' time. The rest {cause}"
    )
    if names := list(dict.fromkeys(shorten_name(call.name, _LONGEST_NAME) for call in calls)):
        problem += f": {', '.join(names[:_MOST_NAMED])}"
    return problem, remedy
