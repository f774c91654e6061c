"""Profiler traces that come with no record or log, as a `Run` of the traced window."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from flopsight.analysis import noise
from flopsight.analysis.attached_evidence import AttachedEvidence
from flopsight.analysis.breakdown.operator_names import operator_label
from flopsight.analysis.run import Hardware, Run, Speed
from flopsight.analysis.runs.trace_coverage import (
    ExpectedFlops,
    count_gap_findings,
    low_coverage_findings,
    mismatch_findings,
    uncounted_operators,
)
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import ATTENTION
from flopsight.core.ledger import Ledger
from flopsight.core.literals import Phase, Recompute
from flopsight.core.measures import Counts
from flopsight.core.peak import Peak
from flopsight.core.workload import Workload
from flopsight.counting.flop_totals import (
    FlopTotals,
    count_flops,
    flops_by_convention,
    is_too_wide,
    peak_for_ledger,
)
from flopsight.reports.results.training import World
from flopsight.reports.waterfall_parts import GRAPHS
from flopsight.sources.profiler.profile import Profile

_OPERATOR_CONVENTIONS = ("exact", "unmasked")
_FULL_COVERAGE = 0.995
# A range that is narrower than this share of the count is not worth showing.
_LEAST_SHOWN_ERROR = 0.005
_SAME_STEP_TIME = 0.05


@dataclass(frozen=True, kw_only=True)
class ModelWork:
    """The work of all devices in a traced window, as far as the user or a server's marks give it.

    If it `lacks_lengths`, the counts have the least that attention can do.
    """

    counts: Counts
    ledger: Ledger | None = None
    workload: Workload | None = None
    lacks_lengths: bool = False
    assumptions: tuple[str, ...] = ()


def run_from_profile(
    profile: Profile,
    work: ModelWork,
    *,
    peak: Peak | None,
    is_dtype_assumed: bool,
    num_devices: int,
    convention: str | None,
    evidence: AttachedEvidence,
    findings: Sequence[Finding],
) -> Run:
    """The traced window, counted by its operators if they suffice, and else by the model.

    With neither, what the operators show gives a range.
    """
    model, counts = work.ledger, work.counts
    operators_suffice = convention is None or convention in _OPERATOR_CONVENTIONS
    if model is None and not operators_suffice:
        raise InputError(f"the {convention} convention needs to know the model. Give --model.")
    ledger = model or Ledger(origin="trace", phase=_phase(profile))
    expected = _expected_flops(model, counts, num_devices) if model else None
    by_operators = bool(profile.counted and operators_suffice and not _settles(expected, profile))
    if by_operators:
        ledger = _as_traced(ledger, profile)
        flops = _operator_flops(profile, ledger, counts, num_devices, convention or "exact")
    elif model is None and peak and profile.has_shapes and profile.coverage is not None:
        flops = _bounded_flops(profile, counts, peak, num_devices, convention or "exact")
    else:
        peak = peak and peak_for_ledger(peak, ledger, counts)
        flops = count_flops(ledger, counts, convention if model else None)
        if work.lacks_lengths and peak:
            flops = _with_unknown_attention(flops, profile, peak, num_devices)

    run = Run(
        model=ledger,
        flops=flops,
        device_s=profile.window_s * num_devices,
        hardware=Hardware.with_peak(peak, num_devices),
        speed=_speed(profile, counts, num_devices),
        speed_source="profile",
        assumptions=() if by_operators else work.assumptions,
        findings=(
            *findings,
            *low_coverage_findings(profile, has_model=model is not None),
            *mismatch_findings(profile, expected, "trace" if by_operators else "model"),
        ),
        evidence=replace(evidence, profile=profile),
        world=World(world_size=profile.world_size, missing_ranks=profile.missing_ranks),
    )
    return _with_assumed_dtype(run, peak) if is_dtype_assumed and peak else run


def _settles(model: ExpectedFlops | None, profile: Profile) -> bool:
    """Whether the trace only bounds the work, and the model's count lies within those bounds."""
    if model is None or not profile.flops_spread:
        return False
    return abs(model.least - profile.total_flops) <= profile.flops_spread * (1 + _LEAST_SHOWN_ERROR)


def _speed(profile: Profile, counts: Counts, num_devices: int) -> Speed:
    """A time range that is no fair sample of the steps has no step time of its own."""
    speed = Speed.of(counts, profile.window_s, profile.steps, num_devices)
    usual_s = profile.step_basis.usual_step_s
    is_unlike = usual_s and abs((speed.step_time_s or 0) / usual_s - 1) > _SAME_STEP_TIME
    if profile.window == "range" and is_unlike:
        return Speed.of(counts, profile.window_s, None, num_devices)
    return replace(speed, noise=noise.of([(1, step_s) for step_s in profile.step_s]))


def _phase(profile: Profile) -> Phase:
    if profile.marks_show_decode:
        return "decode"
    if profile.backward is None:
        return "unknown"
    return "train" if profile.backward else "inference"


def _with_assumed_dtype(run: Run, peak: Peak) -> Run:
    assumption = f"The matmuls run in {peak.dtype}, which the trace does not show. Give --dtype."
    run = replace(run, assumptions=(*run.assumptions, assumption))
    if run.flops.model_flops is None:
        return run
    finding = Code.DTYPE_ASSUMED.warning(
        message="Neither shapes nor the kernels' names show the matmuls' dtype, so the "
        f"{peak.dtype} peak is used. With another dtype, MFU would be several times higher or "
        "lower.",
        action="Give --dtype.",
    )
    return replace(run, findings=(*run.findings, finding))


def _bounded_flops(
    profile: Profile, counts: Counts, peak: Peak, num_devices: int, convention: str
) -> FlopTotals:
    """The least is what was counted. The most has the other kernels running at the peak."""
    least = profile.total_flops - profile.flops_spread
    most = profile.total_flops + profile.flops_spread
    if convention == "unmasked":
        most = profile.unmasked_flops
        least = least if profile.flops_spread else most
    most += (sum(profile.uncounted.values()) + profile.unseen_s) * peak.flops_per_s
    if not (middle := (least + most) / 2):
        return FlopTotals(counts=counts)
    return FlopTotals(
        counts=counts,
        by_convention={convention: middle * num_devices},
        convention=convention,
        bounds=(least / middle, most / middle),
        is_range_alone=True,
    )


def _with_unknown_attention(
    flops: FlopTotals, profile: Profile, peak: Peak, num_devices: int
) -> FlopTotals:
    """Attention over caches of unknown length does no more than its kernels' time allows."""
    if not flops.model_flops or flops.convention == "6nd":
        return flops
    attention_s = profile.seconds[ATTENTION] + profile.seconds[GRAPHS]
    bounds = 1, 1 + attention_s * peak.flops_per_s * num_devices / flops.model_flops
    finding = Code.COUNT_ESTIMATED.finding(
        severity="warning" if is_too_wide(bounds) else "info",
        message="The server's annotations give each step's tokens, but not their context lengths.",
        action="Give --context, the mean context length, or turn on the server's detailed "
        "annotations.",
    )
    return replace(flops, bounds=bounds, findings=(*flops.findings, finding))


def _as_traced(model: Ledger, profile: Profile) -> Ledger:
    """The model, with the origin, the recompute and the gaps of the trace's own count."""
    gaps: dict[str, None] = {}
    if (profile.coverage or 0) < _FULL_COVERAGE:
        gaps = dict.fromkeys(map(operator_label, uncounted_operators(profile)))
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
    total, spread = profile.total_flops, profile.flops_spread
    bounds = 1 - spread / total, 1 + (spread + profile.likely_uncounted_flops) / total
    if spread and convention == "unmasked":
        # Where the lengths are not known, that count is only the most that they allow.
        bounds = (total - spread) / profile.unmasked_flops, bounds[1] - spread / total
    return FlopTotals(
        counts=counts,
        bounds=bounds if bounds[1] - bounds[0] > _LEAST_SHOWN_ERROR else None,
        by_convention=by_convention,
        convention=convention,
        hardware_flops=by_convention[convention] + profile.recomputed_flops * num_devices,
        findings=(*model.findings, *count_gap_findings(profile, model.gaps)),
    )


def _expected_flops(model: Ledger, counts: Counts, num_devices: int) -> ExpectedFlops | None:
    """One device's FLOPs by the two best informed conventions that can count the model."""
    flops = (model.flops(name, counts) for name in (*_OPERATOR_CONVENTIONS, "palm", "6nd"))
    known = [each / num_devices for each in flops if each]
    return ExpectedFlops(known[0], max(known[:2])) if known else None
