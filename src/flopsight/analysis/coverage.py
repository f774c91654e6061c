"""How far a trace's own count reaches, and whether it agrees with the model's."""

from collections.abc import Iterator
from typing import NamedTuple

from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import ARITHMETIC
from flopsight.core.quantities import clipped, percent, si
from flopsight.reports import waterfall_parts
from flopsight.sources.profiler.profile import Call, Profile

_AGREE = 0.05
_MOST_NAMED, _SHOWN = 3, 60


class Expected(NamedTuple):
    """A model's FLOPs for one device in the traces' window: the needed, and the most that a job
    runs for them, with masked pairs and padding."""

    least: float
    most: float


def mismatch(profile: Profile | None, model: Expected | None, shown: str) -> Iterator[Finding]:
    counted = profile.counted if profile else None
    if not (counted and model and model.least):
        return
    if not (1 - _AGREE) * model.least <= counted <= (1 + _AGREE) * model.most:
        cause = (
            "The job does more than the model needs: padding, a second model, repeated work"
            if counted > model.most
            else "The job does less than that: frozen layers, shared work, unseen kernels"
        )
        yield Code.COUNT_MISMATCH.warning(
            message=f"A rank's operators come to {si(counted, 'FLOP')}, and the model to "
            f"{si(model.least, 'FLOP')}: {counted / model.least:.2f} times. MFU is by the "
            f"{shown}'s count. {cause}, or another batch.",
            action="Check --model, --tokens, --seq-len, --phase, --all-logits and --tp.",
        )


def uncounted(profile: Profile) -> list[Call]:
    """The arithmetic and unknown operators whose FLOPs are not known, the costliest first."""
    found = (
        call
        for call in profile.operators
        if call.part in (*ARITHMETIC, waterfall_parts.UNEXPLAINED)
    )
    return sorted((c for c in found if not c.flops), key=lambda c: -profile.operators[c].seconds)


def low_coverage(profile: Profile, has_model: bool) -> Iterator[Finding]:
    if profile.counted or profile.blind:
        return
    said, remedy = "The trace has no matmul or attention kernel", "Profile a step of the model"
    if profile.coverage is not None:
        unseen = uncounted(profile)
        names = [*dict.fromkeys(clipped(call.name, _SHOWN) for call in unseen)][:_MOST_NAMED]
        cause = "has no shapes, was replayed from a graph, or was launched before the profile"
        remedy = "Profile whole steps with record_shapes=True and no CUDA graphs"
        if unseen and unseen[0].shapes:
            cause, remedy = "has no formula", "Count it with the model"
        said = (
            f"Recorded shapes give the FLOPs of {percent(profile.coverage)} of the arithmetic "
            f"kernels' time. The rest {cause}" + f": {', '.join(names)}" * bool(names)
        )
    yield Code.LOW_COVERAGE.finding(
        severity="info" if has_model else "warning",
        message=f"{said}. So "
        + ("MFU is by the model's count." if has_model else "the waterfall is of time alone."),
        action=remedy + ("." if has_model else ". --model, --tokens and --seq-len give an MFU."),
    )
