"""Figures of a run as it goes, from one rank's windows. Other ranks are taken to do as much."""

from collections.abc import Sequence

from flopsight.analysis.utilisation import choose
from flopsight.core.ledger import priced, total
from flopsight.core.measures import TOKENS, Counts
from flopsight.core.run import Basis, Window, merged

Figures = dict[str, float]


class Live:
    def __init__(self, rank: int, world_size: int) -> None:
        self._totals: Figures = {"rank": rank, "world_size": world_size, "total_steps": 0}

    def add(self, basis: Basis, windows: Sequence[Window]) -> Figures:
        """Rates over `windows`, and totals with all that came before. Unknown ones are left out."""
        window, totals = merged(windows), self._totals
        world = totals["world_size"]
        tokens = window.counts.get(TOKENS, 0) * world / (basis.tp * basis.cp * basis.pp)
        model, hardware = _own_flops(basis, window.counts)
        added = {
            "total_steps": window.steps,
            "total_step_time_s": window.step_s,
            "total_tokens": tokens,
            "total_model_flops": model * world,
            "total_hardware_flops": hardware * world,
        }
        totals |= {name: totals.get(name, 0) + n for name, n in added.items() if n}
        totals["wall_time_s"] = window.end_s
        figures = dict(totals)
        if window.steps and window.step_s:
            figures["step_time_s"] = window.step_s / window.steps
            figures["tokens_per_s"] = tokens / window.step_s
            figures["model_flops_per_s_per_device"] = model / window.step_s / basis.devices
        if basis.peak:
            figures["peak_flops_per_s"] = basis.peak.flops_per_s
            figures["num_devices"] = world * basis.devices
            rate = basis.peak.flops_per_s * basis.devices
            if window.step_s:
                figures["mfu"] = model / window.step_s / rate
                figures["hfu"] = hardware / window.step_s / rate
            if window.end_s:
                done = totals.get("total_model_flops", 0)
                figures["sustained_mfu"] = done / world / window.end_s / rate
        return {name: n for name, n in figures.items() if n or name in ("rank", "total_steps")}


def _own_flops(basis: Basis, counts: Counts) -> tuple[float, float]:
    """This rank's part of the model's work, and of all that the hardware did."""
    ledger = priced(basis.ledger)
    convention = choose(ledger, counts, None) if counts else None
    if convention is None:
        return 0, 0
    model = ledger.flops(convention, counts) or 0
    more = (ledger.recompute_flops(convention, counts) or 0) + (total(basis.repeated, counts) or 0)
    sharing = basis.tp * basis.cp * (basis.pp if basis.stage is None else 1)
    sharing = 1 if convention == "given" else sharing
    return model / sharing, (model + more) / sharing
