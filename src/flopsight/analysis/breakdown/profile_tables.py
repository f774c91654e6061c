"""The tables behind a waterfall: a profile's operators, modules and phases, against the peak."""

from collections.abc import Iterator

from flopsight.analysis.breakdown.losses import DeviceRates, TracedJob
from flopsight.core.literals import Bound
from flopsight.core.peak import utilization
from flopsight.hardware.device import Device
from flopsight.reports import waterfall_parts
from flopsight.reports.report import Report
from flopsight.reports.results.breakdown import ModuleTotals, OperatorTotals, PhaseTotals
from flopsight.sources.profiler.profile import ModuleWork, Profile

# A module's FLOPs are given unless more than this share of its time or of its work is in doubt.
_MOST_ERROR = 0.05


def operator_totals(
    report: Report, profile: Profile, device: Device | None, traced: TracedJob | None
) -> Iterator[OperatorTotals]:
    """Every operator against its roofline, the costliest first.

    On that, a call takes the longer of its FLOPs at the peak and its bytes at the bandwidth.
    """
    bandwidth = device.bandwidth_bytes_per_s if device else None
    rates = DeviceRates.of(report, device)
    for operator, work in profile.operators.items():
        peak = rates.peak_of(operator.dtype)
        flops = work.flops if work.flops_per_s else 0
        # An operator whose FLOPs are unknown may be bound by them.
        moved_bytes = work.bytes if flops or operator.part in waterfall_parts.MEMORY.values() else 0
        least_s: dict[Bound, float] = {
            "compute": flops / peak if peak else 0,
            "memory": moved_bytes / bandwidth if bandwidth else 0,
        }
        bound = max(least_s, key=least_s.__getitem__)
        yield OperatorTotals(
            name=operator.name,
            part=traced.part_of(operator) if traced else operator.part,
            shapes=operator.shapes,
            dtype=operator.dtype,
            kernel=work.kernel,
            calls=round(work.calls, 3),
            seconds=work.seconds,
            flops_per_s=work.flops_per_s,
            bytes_per_s=moved_bytes / work.seconds or None,
            intensity=flops / moved_bytes if flops and moved_bytes else None,
            bound=bound if least_s[bound] and bandwidth else None,
            roofline_share=least_s[bound] / work.seconds or None,
        )


def module_totals(profile: Profile, peak_flops_per_s: float | None) -> Iterator[ModuleTotals]:
    for module, work in profile.modules.items():
        flops = _known_flops(work)
        yield ModuleTotals(
            name=module.name,
            kind=module.kind,
            parent=module.parent,
            depth=module.depth,
            calls=round(work.calls, 3),
            seconds=work.seconds,
            flops=flops,
            mfu=utilization(flops, work.seconds, peak_flops_per_s),
        )


def phase_totals(profile: Profile, peak_flops_per_s: float | None) -> Iterator[PhaseTotals]:
    for name, work in profile.phases.items():
        flops = _known_flops(work)
        mfu = utilization(flops, work.seconds, peak_flops_per_s)
        yield PhaseTotals(name=name, seconds=work.seconds, flops=flops, mfu=mfu)


def _known_flops(work: ModuleWork) -> int | None:
    is_known = work.uncounted_s <= _MOST_ERROR * work.seconds
    is_known &= work.flops_spread <= _MOST_ERROR * work.flops
    return round(work.flops) if is_known else None
