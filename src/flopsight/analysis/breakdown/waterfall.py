"""The waterfall: a window of time divided into the model's arithmetic and each kind of loss.

It begins as the time that was measured. Time then only moves from one part to another, so the
parts always add up to the window.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from flopsight.core.kernel_classes import ARITHMETIC
from flopsight.core.quantities import percent
from flopsight.reports import waterfall_parts
from flopsight.reports.results.breakdown import WaterfallPart
from flopsight.reports.waterfall_parts import MODEL, UNEXPLAINED

# The parts that the model's arithmetic may lie in.
ARITHMETIC_PARTS = (*ARITHMETIC, waterfall_parts.GRAPHS, UNEXPLAINED)
_ROUNDING = 1e-9


class Waterfall:
    """The seconds of each part. Those that are `modelled` are estimates, and not measurements.

    `window_name` is what its messages call the window, such as "the wall time".
    """

    def __init__(self, seconds: Mapping[str, float], window_name: str = "a step") -> None:
        self.seconds = defaultdict(float, seconds)
        self.window_name = window_name
        self.window_s = sum(seconds.values())
        # A wait is inferred from other ranks, and the cost of a synchronisation from a what-if.
        self.modelled = {
            waterfall_parts.WAIT,
            waterfall_parts.SYNC,
            waterfall_parts.PADDING,
            waterfall_parts.UNREACHABLE,
        }

    @property
    def steps_s(self) -> float:
        """The time of the steps, which includes their wait for data."""
        return sum(s for name, s in self.seconds.items() if waterfall_parts.is_in_a_step(name))

    def present(self, names: Iterable[str]) -> tuple[str, ...]:
        """Those of these parts that have any time."""
        return tuple(name for name in names if self.seconds[name] > _ROUNDING * self.window_s)

    def seconds_of(self, names: Iterable[str]) -> float:
        return sum(self.seconds[name] for name in self.present(names))

    def size(self, *names: str) -> str:
        """The share of these parts in words: "12.5% of the wall time"."""
        return f"{percent(self.seconds_of(names) / self.window_s)} of {self.window_name}"

    def move(self, seconds: float, target: str, sources: Iterable[str]) -> float:
        """Move time to `target` from each source in turn, and return how much they lacked."""
        for source in sources:
            taken = max(0.0, min(seconds, self.seconds[source]))
            self.seconds[source] -= taken
            self.seconds[target] += taken
            seconds -= taken
        return seconds

    def parts(self) -> tuple[WaterfallPart, ...]:
        return tuple(
            WaterfallPart(
                name=name,
                seconds=self.seconds_of([name]),
                share=self.seconds_of([name]) / self.window_s,
                measured=name not in self.modelled,
            )
            for name in waterfall_parts.PART_LABELS
            if self.present([name]) or name == UNEXPLAINED
        )

    def split_arithmetic(self, at_peak_s: Mapping[str, float], reachable_share: float) -> bool:
        """Split the kernels' time into the model's work, the unreachable, and the below peak.

        `at_peak_s` is the time that each group's work needs at the peak, and `reachable_share` the
        ceiling's share of the peak. If the work cannot fit, and so is miscounted, return False.
        """
        pool = ARITHMETIC_PARTS
        if sum(at_peak_s.values()) > sum(self.seconds[name] for name in pool) * (1 + _ROUNDING):
            return False

        def take(target: str, scale: float, fallback: Sequence[str]) -> None:
            # Attention that is written out runs as matmuls, and an unknown kernel may be either.
            lacking_s = [self.move(s * scale, target, [group]) for group, s in at_peak_s.items()]
            self.move(sum(lacking_s), target, fallback)

        take(MODEL, 1, pool)
        fallback = pool if UNEXPLAINED in at_peak_s else (*ARITHMETIC, waterfall_parts.GRAPHS)
        take(waterfall_parts.UNREACHABLE, 1 / reachable_share - 1, fallback)
        for group, name in waterfall_parts.BELOW_PEAK.items():
            self.move(self.seconds[group], name, [group])
        return True
