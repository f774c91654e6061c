"""Figures of a run as it goes, from one rank's intervals. Other ranks are taken to do as much."""

from collections.abc import Sequence

from flopsight.analysis.components import counted_work
from flopsight.analysis.flop_totals import MOST_UNCERTAINTY, choose_convention
from flopsight.analysis.observed_peak import observed_peak
from flopsight.core.ledger import total
from flopsight.core.measures import TOKENS
from flopsight.core.peak import utilization
from flopsight.core.record import Basis, Interval, merged
from flopsight.core.work import scaled_work, total_work

Figures = dict[str, float]


class Live:
    def __init__(self, rank: int, world_size: int) -> None:
        self._totals: Figures = {"rank": rank, "world_size": world_size, "total_steps": 0}

    def add(self, basis: Basis, intervals: Sequence[Interval]) -> Figures:
        """Rates over `intervals`, and totals with all before them. Unknown ones are left out."""
        interval, totals = merged(intervals), self._totals
        world = totals["world_size"]
        tokens = interval.counts.get(TOKENS, 0) * world / (basis.tp * basis.cp * basis.pp)
        model, hardware = _own_flops(basis, interval)
        added = {
            "total_steps": interval.steps,
            "total_step_time_s": interval.step_s,
            "total_tokens": tokens,
            "total_model_flops": model * world,
            "total_hardware_flops": hardware * world,
        }
        totals |= {name: totals.get(name, 0) + n for name, n in added.items() if n}
        totals["wall_time_s"] = interval.end_s
        figures = dict(totals)
        if interval.steps and interval.step_s:
            figures["step_time_s"] = interval.step_s / interval.steps
            figures["tokens_per_s"] = tokens / interval.step_s
            figures["model_flops_per_s_per_device"] = model / interval.step_s / basis.devices
        work = total_work(interval.work.values())
        is_known = work.margin_flops <= MOST_UNCERTAINTY * work.model_flops
        if peak := observed_peak(basis, interval.work):
            figures["peak_flops_per_s"] = peak.flops_per_s
            figures["num_devices"] = world * basis.devices
            if is_known:
                device_s = interval.step_s * basis.devices
                figures["mfu"] = utilization(model, device_s, peak.flops_per_s) or 0
                figures["hfu"] = utilization(hardware, device_s, peak.flops_per_s) or 0
            all_device_s = interval.end_s * world * basis.devices
            all_flops = totals.get("total_model_flops")
            figures["sustained_mfu"] = utilization(all_flops, all_device_s, peak.flops_per_s) or 0
        return {name: n for name, n in figures.items() if n or name in ("rank", "total_steps")}


def _own_flops(basis: Basis, interval: Interval) -> tuple[float, float]:
    """This rank's part of the model's work, and of all that the hardware did. 0 with gaps."""
    # A ledger prices the whole model, of which so many ranks do a part. Observed work is one's own.
    sharing = basis.tp * basis.cp * (basis.pp if basis.stage is None else 1)
    counted = counted_work(basis, interval.counts, scaled_work(interval.work, sharing))
    ledger, counts = counted.ledger, counted.counts
    convention = choose_convention(ledger, counts, None) if counts else None
    if convention is None:
        return 0, 0
    model = ledger.flops(convention, counts) or 0
    if counted.has_gaps:
        return 0, 0
    more = (ledger.recompute_flops(convention, counts) or 0) + (
        total(counted.repeated, counts) or 0
    )
    if convention == "given":
        sharing = 1
    return model / sharing, (model + more) / sharing
