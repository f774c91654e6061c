"""The waterfall in seconds. Time only ever moves from one part to another, so the sum holds."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from flopsight.analysis.run import Hardware, Run
from flopsight.core.kernel_classes import ARITHMETIC
from flopsight.reports import waterfall_parts
from flopsight.reports.results.breakdown import Part
from flopsight.reports.results.training import ComponentShare, LostTime, RunTotals
from flopsight.sources.profiler.profile import Profile

_PADDED = (
    *ARITHMETIC,
    "memory-norm",
    "memory-softmax",
    "memory-elementwise",
    waterfall_parts.RECOMPUTE,
)
_ROUNDING = 1e-9


class Waterfall:
    def __init__(self, seconds: Mapping[str, float]) -> None:
        self.seconds = defaultdict(float, seconds)
        self.window_s = sum(seconds.values())
        # A wait is inferred from other ranks, and the cost of a synchronisation from a what-if.
        self.modelled = {
            waterfall_parts.WAIT,
            waterfall_parts.SYNC,
            waterfall_parts.PADDING,
            waterfall_parts.UNREACHABLE,
        }

    def move(self, seconds: float, target: str, sources: Iterable[str]) -> float:
        """As much as the sources have, from each in its turn. Returns what they lacked."""
        for source in sources:
            taken = max(0.0, min(seconds, self.seconds[source]))
            self.seconds[source] -= taken
            self.seconds[target] += taken
            seconds -= taken
        return seconds

    def parts(self) -> tuple[Part, ...]:
        return tuple(
            Part(
                name=name,
                seconds=self.seconds[name],
                share=self.seconds[name] / self.window_s,
                measured=name not in self.modelled,
            )
            for name in waterfall_parts.WORDS
            if self.seconds[name] > _ROUNDING * self.window_s or name == waterfall_parts.UNEXPLAINED
        )

    def price(self, ideal_s: Mapping[str, float], reach: float) -> bool:
        """Split the arithmetic kernels' time, given what each group's work needs at the peak.

        `reach` is the ceiling's share of the peak. False if the work cannot fit, so is miscounted.
        """
        pool = (*ARITHMETIC, waterfall_parts.UNEXPLAINED)
        if sum(ideal_s.values()) > sum(self.seconds[name] for name in pool) * (1 + _ROUNDING):
            return False
        for target, scale in (
            (waterfall_parts.MODEL, 1),
            (waterfall_parts.UNREACHABLE, 1 / reach - 1),
        ):
            # Attention that is written out runs as matmuls, and an unknown kernel may be either.
            short = [self.move(s * scale, target, [group]) for group, s in ideal_s.items()]
            spare = (
                pool
                if target == waterfall_parts.MODEL or waterfall_parts.UNEXPLAINED in ideal_s
                else ARITHMETIC
            )
            self.move(sum(short), target, spare)
        for group, name in waterfall_parts.BELOW_PEAK.items():
            self.move(self.seconds[group], name, [group])
        return True


def lost_time(
    seconds: Mapping[str, float], wall_s: float, sustained: float | None
) -> tuple[LostTime, ...]:
    """Each cost is the MFU that its time would have earned at the pace of steps that never wait."""
    useful_s = wall_s - sum(seconds.values())
    return tuple(
        LostTime(
            name=name,
            seconds=time_s,
            share=time_s / wall_s,
            mfu_cost=sustained * time_s / useful_s if sustained and useful_s > 0 else None,
        )
        for name, time_s in sorted(seconds.items(), key=lambda item: -item[1])
        if time_s > 0 and wall_s
    )


def of_run(run: Run, totals: RunTotals, profile: Profile | None) -> Waterfall:
    """Over all wall time, or over the steady steps where that is not known."""
    wall_s, mfu = totals.wall_time_s, totals.sustained_mfu
    if wall_s is None:
        wall_s, mfu = totals.steady_time_s or run.speed.step_time_s or 0, run.mfu
    outside = _outside_the_steps(totals.lost_time, wall_s)
    steps_s = max(0.0, wall_s - sum(outside.values()))
    inside = _spread(profile, steps_s, run.equivalent_steps, "data" in outside) if profile else {}
    fall = Waterfall(outside | (inside or {waterfall_parts.UNEXPLAINED: steps_s}))
    fall.modelled |= {"warm-up", "profiler", *inside} - {waterfall_parts.UNEXPLAINED}
    arithmetic_s = min(steps_s, (mfu or 0) * wall_s)
    if run.recorded:
        sources = list(inside or [waterfall_parts.UNEXPLAINED])
        _take_out_other_components(
            fall, run.recorded.components, run.hardware, sources, arithmetic_s
        )
    if profile:
        fall.modelled |= set(waterfall_parts.BELOW_PEAK.values())
        for name in _PADDED:
            padding_s = fall.seconds[name] * (run.speed.padding_share or 0)
            fall.move(padding_s, waterfall_parts.PADDING, [name])
    else:
        _estimate_without_a_profile(fall, run, arithmetic_s)
    return fall


def _outside_the_steps(lost_time: Iterable[LostTime], wall_s: float) -> dict[str, float]:
    outside: dict[str, float] = defaultdict(float)
    for lost in lost_time:
        name = lost.name if lost.name in waterfall_parts.OUTSIDE else waterfall_parts.OTHER_PHASES
        outside[name] += lost.seconds
    # The meter's clocks for data and phases may overlap by a little.
    fit = min(1.0, wall_s / (sum(outside.values()) or 1))
    return {name: seconds * fit for name, seconds in outside.items()}


def _estimate_without_a_profile(fall: Waterfall, run: Run, arithmetic_s: float) -> None:
    """Time is taken to be in proportion to the work that the device does."""
    optimizer_share = recompute_share = 0.0
    model_flops, hardware_flops = run.flops.model_flops, run.flops.hardware_flops
    if run.mfu and model_flops and hardware_flops:
        optimizer_share = run.flops.optimizer_flops / hardware_flops
        recompute_share = max(0.0, 1 - model_flops / (hardware_flops - run.flops.optimizer_flops))
    shares = {
        waterfall_parts.WAIT: run.stragglers[0].share if run.stragglers else 0,
        waterfall_parts.OPTIMIZER: optimizer_share,
        waterfall_parts.RECOMPUTE: recompute_share,
        waterfall_parts.PADDING: run.speed.padding_share or 0,
    }
    for name, share in shares.items():
        left_s = fall.seconds[waterfall_parts.UNEXPLAINED]
        fall.move(min(left_s * share, left_s - arithmetic_s), name, [waterfall_parts.UNEXPLAINED])
    fall.modelled |= {waterfall_parts.RECOMPUTE, waterfall_parts.OPTIMIZER}


def _take_out_other_components(
    fall: Waterfall,
    components: Sequence[ComponentShare],
    hardware: Hardware,
    sources: list[str],
    arithmetic_s: float,
) -> None:
    """The time of generation and of frozen models, less what their arithmetic needs at the peak.

    A profile's parts do not say whose kernels they are, so each gives its share.
    """
    flops_per_s = (hardware.peak_flops_per_s or 0) * (hardware.num_devices or 1)
    for role, name in (
        ("generation", waterfall_parts.GENERATION),
        ("frozen", waterfall_parts.FROZEN),
    ):
        own = [component for component in components if component.role == role]
        lost_s = sum(component.seconds for component in own)
        if flops_per_s and arithmetic_s:
            lost_s -= sum(component.model_flops for component in own) / flops_per_s
        pool = [part for part in sources if part not in ARITHMETIC]
        spare_s = sum(fall.seconds[part] for part in sources) - arithmetic_s
        lost_s = min(lost_s, spare_s)
        pool_s = sum(fall.seconds[part] for part in pool)
        for part in pool if lost_s > 0 and pool_s else ():
            fall.move(fall.seconds[part] * min(1.0, lost_s / pool_s), name, [part])


def _spread(
    profile: Profile, steps_s: float, equivalent_steps: float, data: bool
) -> dict[str, float]:
    """The profiled steps, repeated to fill the time of all steps.

    The profiler slows the host, so what does not fit comes off the time that the host was behind.
    """
    own = {n: s for n, s in profile.seconds.items() if not (data and n == waterfall_parts.DATA)}
    times = (
        equivalent_steps / profile.steps if profile.steps else steps_s / (sum(own.values()) or 1)
    )
    seconds = defaultdict(float, {name: time_s * times for name, time_s in own.items()})
    excess = sum(seconds.values()) - steps_s
    if excess <= 0:
        seconds[waterfall_parts.UNEXPLAINED] -= excess
        return seconds
    seconds[waterfall_parts.LAUNCH] = max(0.0, seconds[waterfall_parts.LAUNCH] - excess)
    fit = steps_s / (sum(seconds.values()) or 1)
    return {name: time_s * fit for name, time_s in seconds.items()}
