"""Figures of a run as it goes, from one rank's intervals. Other ranks are taken to do as much."""

from collections.abc import Sequence

from flopsight.analysis.records.components import counted_work
from flopsight.analysis.records.observed_peak import observed_peak
from flopsight.core.ledger import apply_rates
from flopsight.core.measures import TOKENS
from flopsight.core.peak import utilization
from flopsight.core.record import Interval, TrainingBasis, merge_intervals
from flopsight.core.work import scale_work, total_work
from flopsight.counting.flop_totals import MOST_UNCERTAINTY, choose_convention

Figures = dict[str, float]


class LiveTotals:
    """The running totals of one rank, which turn its new intervals into figures for the sinks."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._totals: Figures = {"rank": rank, "world_size": world_size, "total_steps": 0}

    def add(self, basis: TrainingBasis, intervals: Sequence[Interval]) -> Figures:
        """Rates over `intervals`, and totals with all before them. Unknown ones are left out."""
        interval = merge_intervals(intervals)
        world_size = self._totals["world_size"]
        tokens = interval.counts.get(TOKENS, 0) * world_size / (basis.tp * basis.cp * basis.pp)
        model_flops, hardware_flops = _rank_flops(basis, interval)
        increments = {
            "total_steps": interval.steps,
            "total_step_time_s": interval.step_s,
            "total_tokens": tokens,
            "total_model_flops": model_flops * world_size,
            "total_hardware_flops": hardware_flops * world_size,
        }
        self._totals |= {name: self._totals.get(name, 0) + n for name, n in increments.items() if n}
        self._totals["wall_time_s"] = interval.end_s

        figures = dict(self._totals)
        if interval.steps and interval.step_s:
            figures["step_time_s"] = interval.step_s / interval.steps
            figures["tokens_per_s"] = tokens / interval.step_s
            figures["model_flops_per_s_per_device"] = model_flops / interval.step_s / basis.devices
        if peak := observed_peak(basis, interval.work):
            figures["peak_flops_per_s"] = peak.flops_per_s
            figures["num_devices"] = world_size * basis.devices
            work = total_work(interval.work.values())
            if work.margin_flops <= MOST_UNCERTAINTY * work.model_flops:
                device_s = interval.step_s * basis.devices
                figures["mfu"] = utilization(model_flops, device_s, peak.flops_per_s) or 0
                figures["hfu"] = utilization(hardware_flops, device_s, peak.flops_per_s) or 0
            all_device_s = interval.end_s * world_size * basis.devices
            all_flops = figures.get("total_model_flops")
            figures["sustained_mfu"] = utilization(all_flops, all_device_s, peak.flops_per_s) or 0
        return {name: n for name, n in figures.items() if n or name in ("rank", "total_steps")}


def _rank_flops(basis: TrainingBasis, interval: Interval) -> tuple[float, float]:
    """This rank's part of the model FLOPs and of the hardware FLOPs. Both are 0 if not known."""
    # A ledger counts the whole model, which several ranks share. Observed work is one rank's.
    sharing_ranks = basis.tp * basis.cp * (basis.pp if basis.stage is None else 1)
    counted = counted_work(basis, interval.counts, scale_work(interval.work, sharing_ranks))
    ledger, counts = counted.ledger, counted.counts
    convention = choose_convention(ledger, counts, None) if counts else None
    if convention is None or counted.has_gaps:
        return 0, 0
    model_flops = ledger.flops(convention, counts) or 0
    extra_flops = ledger.recompute_flops(convention, counts) or 0
    extra_flops += apply_rates(counted.repeated, counts) or 0
    if convention == "given":
        sharing_ranks = 1
    return model_flops / sharing_ranks, (model_flops + extra_flops) / sharing_ranks
