"""Profiler traces that come with no record or log, as a `Run` of the traced window."""

from collections.abc import Sequence
from dataclasses import replace

from flopsight.analysis import noise
from flopsight.analysis.attached_evidence import AttachedEvidence
from flopsight.analysis.flop_totals import (
    FlopTotals,
    count_findings,
    count_flops,
    flops_by_convention,
    peak_for_ledger,
)
from flopsight.analysis.run import Hardware, Run, Speed
from flopsight.analysis.runs.trace_coverage import (
    ExpectedFlops,
    low_coverage_findings,
    mismatch_findings,
    uncounted_calls,
)
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.ledger import Ledger
from flopsight.core.literals import Phase, Recompute
from flopsight.core.measures import Counts
from flopsight.core.peak import Peak
from flopsight.reports.results.training import World
from flopsight.sources.profiler.profile import Profile

_OPERATOR_CONVENTIONS = ("exact", "unmasked")
_FULL_COVERAGE = 0.995
_LONGEST_NAME = 60


def run_from_profile(
    profile: Profile,
    *,
    peak: Peak | None,
    num_devices: int,
    model: Ledger | None,
    counts: Counts,
    convention: str | None,
    evidence: AttachedEvidence,
    findings: Sequence[Finding],
) -> Run:
    """The traced window, counted by its operators if they suffice, and else by the `model`.

    `counts` are the work of all devices in the window, as far as the user has said.
    """
    operators_suffice = convention is None or convention in _OPERATOR_CONVENTIONS
    if model is None and not operators_suffice:
        raise InputError(f"the {convention} convention needs to know the model. Give --model.")
    phase: Phase = "unknown"
    if profile.backward is not None:
        phase = "train" if profile.backward else "inference"
    ledger = model or Ledger(origin="trace", phase=phase)
    by_operators = bool(profile.counted and operators_suffice)
    if by_operators:
        ledger = _as_traced(ledger, profile)
        flops = _operator_flops(profile, ledger, counts, num_devices, convention or "exact")
    else:
        peak = peak and peak_for_ledger(peak, ledger, counts)
        flops = count_flops(ledger, counts, convention if model else None)

    expected = _expected_flops(model, counts, num_devices) if model else None
    speed = Speed.of(counts, profile.window_s, profile.steps, num_devices)
    return Run(
        model=ledger,
        flops=flops,
        device_s=profile.window_s * num_devices,
        hardware=Hardware.with_peak(peak, num_devices),
        speed=replace(speed, noise=noise.of([(1, step_s) for step_s in profile.step_s])),
        speed_source="profile",
        findings=(
            *findings,
            *low_coverage_findings(profile, has_model=model is not None),
            *mismatch_findings(profile, expected, "trace" if by_operators else "model"),
        ),
        evidence=replace(evidence, profile=profile),
        world=World(world_size=profile.world_size, missing_ranks=profile.missing_ranks),
    )


def _as_traced(model: Ledger, profile: Profile) -> Ledger:
    """The model, with the origin, the recompute and the gaps of the trace's own count."""
    gaps: dict[str, None] = {}
    if (profile.coverage or 0) < _FULL_COVERAGE:
        gaps = dict.fromkeys(call.name[:_LONGEST_NAME] for call in uncounted_calls(profile))
    recompute: Recompute = "traced" if profile.recomputed_flops else "none"
    return replace(model, origin="trace", recompute=recompute, gaps=tuple(gaps))


def _operator_flops(
    profile: Profile, model: Ledger, counts: Counts, num_devices: int, convention: str
) -> FlopTotals:
    """The trace's own count takes the place of the model's. The rules of thumb stay."""
    by_convention: dict[str, float] = {
        "exact": (profile.counted or 0) * num_devices,
        "unmasked": profile.unmasked_flops * num_devices,
    }
    for name, flops in flops_by_convention(model, counts).items():
        by_convention.setdefault(name, flops)
    return FlopTotals(
        counts=counts,
        by_convention=by_convention,
        convention=convention,
        hardware_flops=by_convention[convention] + profile.recomputed_flops * num_devices,
        findings=tuple(count_findings(model, convention, convention)),
    )


def _expected_flops(model: Ledger, counts: Counts, num_devices: int) -> ExpectedFlops | None:
    """One device's FLOPs by the two best informed conventions that can count the model."""
    flops = (model.flops(name, counts) for name in (*_OPERATOR_CONVENTIONS, "palm", "6nd"))
    known = [each / num_devices for each in flops if each]
    return ExpectedFlops(known[0], max(known[:2])) if known else None
