"""The FLOPs that the live count gives one interval, until the interval is written."""

from dataclasses import dataclass, field

from flopsight.core.work import CountAudit, WorkTotals
from flopsight.meter import clock


@dataclass(kw_only=True)
class WorkTally:
    """The FLOPs of one interval by component, which are whole once no step is unpriced.

    `timed` are the calls of frozen models and of generation: the component, the start and the end.
    """

    unpriced_steps: int = 0
    observed_steps: int = 0
    audited_flops: float = 0
    audit_error_flops: float = 0
    timed: list[tuple[str, float, float]] = field(default_factory=list)
    _work: dict[str, WorkTotals] = field(default_factory=dict)

    def of(self, component: str) -> WorkTotals:
        if component not in self._work:
            self._work[component] = WorkTotals()
        return self._work[component]

    def work(self) -> dict[str, WorkTotals]:
        """Every mark in `timed` must have been reached."""
        for component, start, end in self.timed:
            self.of(component).seconds += clock.between(start, end)
        return {
            component: WorkTotals(
                flops={group: round(flops) for group, flops in work.flops.items()},
                dtype_flops={dtype: round(flops) for dtype, flops in work.dtype_flops.items()},
                masked_flops=round(work.masked_flops),
                recompute_flops=round(work.recompute_flops),
                repeated_flops=round(work.repeated_flops),
                optimizer_flops=round(work.optimizer_flops),
                margin_flops=round(work.margin_flops),
                calls_with_gaps=work.calls_with_gaps,
                seconds=round(work.seconds, 9),
            )
            for component, work in self._work.items()
        }

    def audit(self) -> CountAudit | None:
        if not self.observed_steps:
            return None
        return CountAudit(
            steps=self.observed_steps,
            flops=round(self.audited_flops),
            error_flops=round(self.audit_error_flops),
        )
