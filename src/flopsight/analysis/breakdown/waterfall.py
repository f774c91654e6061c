"""The waterfall: a window of time divided into the model's arithmetic and each kind of loss.

It begins as the time that was measured. Time then only moves from one part to another, so the
parts always add up to the window.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from flopsight.analysis.run import Run
from flopsight.core.kernel_classes import ARITHMETIC, MATMUL
from flopsight.core.literals import Role
from flopsight.core.quantities import percent
from flopsight.reports import waterfall_parts
from flopsight.reports.results.breakdown import WaterfallPart
from flopsight.reports.results.training import LostTime, RunTotals
from flopsight.reports.waterfall_parts import MODEL, UNEXPLAINED
from flopsight.sources.profiler.profile import Profile

# The parts whose time grows with the positions of a batch, and so with its padding.
_PADDED_PARTS = (
    *ARITHMETIC,
    "memory-norm",
    "memory-softmax",
    "memory-elementwise",
    waterfall_parts.RECOMPUTE,
)
# The parts that the model's arithmetic may lie in.
_ARITHMETIC_PARTS = (*ARITHMETIC, waterfall_parts.GRAPHS, UNEXPLAINED)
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
        pool = _ARITHMETIC_PARTS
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


def lost_time(
    seconds: Mapping[str, float], wall_s: float, sustained: float | None
) -> tuple[LostTime, ...]:
    """Each kind of lost time, the longest first.

    Its cost is the MFU that it would have earned at the pace of steps that never wait.
    """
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


def run_waterfall(
    run: Run, totals: RunTotals, profile: Profile | None, *, is_predicted: bool
) -> Waterfall:
    """The waterfall of all the wall time, or of the steady steps if that is not known.

    If the step `is_predicted`, the prediction will give recompute its time.
    """
    wall_s, mfu = totals.wall_time_s, totals.sustained_mfu
    if wall_s is None:
        wall_s, mfu = totals.steady_time_s or run.speed.step_time_s or 0, run.mfu
    outside = _outside_the_steps(totals.lost_time, wall_s)
    steps_s = max(0.0, wall_s - sum(outside.values()))
    inside = {}
    if profile:
        inside = _inside_the_steps(profile, steps_s, run.equivalent_steps, "data" in outside)
    window_name = "the steady steps" if totals.wall_time_s is None else "the wall time"
    waterfall = Waterfall(outside | (inside or {UNEXPLAINED: steps_s}), window_name)
    waterfall.modelled |= {"warm-up", "profiler", *inside} - {UNEXPLAINED}
    arithmetic_s = min(steps_s, (mfu or 0) * wall_s)
    if run.recorded:
        sources = list(inside or [UNEXPLAINED])
        _take_out_other_components(waterfall, run, profile, sources, arithmetic_s)
    if profile:
        waterfall.modelled |= set(waterfall_parts.BELOW_PEAK.values())
        for name in _PADDED_PARTS:
            padding_s = waterfall.seconds[name] * (run.speed.padding_share or 0)
            waterfall.move(padding_s, waterfall_parts.PADDING, [name])
        _make_room_for_arithmetic(waterfall, profile, arithmetic_s, run.equivalent_steps)
    else:
        _estimate_without_a_profile(waterfall, run, arithmetic_s, is_predicted)
    return waterfall


def _make_room_for_arithmetic(
    waterfall: Waterfall, profile: Profile, arithmetic_s: float, equivalent_steps: float
) -> None:
    """Give the matmuls back the time that the model's work needs, if the profile shows it fits.

    Profiled steps that were disturbed, or had more padding than most, are shrunk too far.
    """
    profiled_s = sum(profile.seconds.get(name, 0) for name in _ARITHMETIC_PARTS)
    if not profile.steps or profiled_s * equivalent_steps / profile.steps < arithmetic_s:
        return
    lacking_s = arithmetic_s - waterfall.seconds_of(_ARITHMETIC_PARTS)
    if lacking_s <= 0:
        return
    modelled = sorted(waterfall.modelled.difference(_ARITHMETIC_PARTS))
    others = waterfall.present(filter(waterfall_parts.is_in_a_step, modelled))
    others_s = waterfall.seconds_of(others)
    for name in others:
        waterfall.move(lacking_s * waterfall.seconds[name] / others_s, MATMUL, [name])


def _outside_the_steps(lost_time: Iterable[LostTime], wall_s: float) -> dict[str, float]:
    outside: dict[str, float] = defaultdict(float)
    for lost in lost_time:
        name = lost.name if lost.name in waterfall_parts.OUTSIDE else waterfall_parts.OTHER_PHASES
        outside[name] += lost.seconds
    # The meter's clocks for data and phases may overlap by a little.
    scale = min(1.0, wall_s / (sum(outside.values()) or 1))
    return {name: seconds * scale for name, seconds in outside.items()}


def _estimate_without_a_profile(
    waterfall: Waterfall, run: Run, arithmetic_s: float, is_predicted: bool
) -> None:
    """Divide the steps' time by taking it to be in proportion to the work that the device does."""
    optimizer_share = recompute_share = 0.0
    model_flops, hardware_flops = run.flops.model_flops, run.flops.hardware_flops
    if run.mfu and model_flops and hardware_flops:
        optimizer_share = run.flops.optimizer_flops / hardware_flops
        recompute_share = max(0.0, 1 - model_flops / (hardware_flops - run.flops.optimizer_flops))
    shares = {
        waterfall_parts.WAIT: run.stragglers[0].share if run.stragglers else 0,
        waterfall_parts.OPTIMIZER: optimizer_share,
        waterfall_parts.RECOMPUTE: 0 if is_predicted else recompute_share,
        waterfall_parts.PADDING: run.speed.padding_share or 0,
    }
    for name, share in shares.items():
        left_s = waterfall.seconds[UNEXPLAINED]
        waterfall.move(min(left_s * share, left_s - arithmetic_s), name, [UNEXPLAINED])
    waterfall.modelled |= {waterfall_parts.RECOMPUTE, waterfall_parts.OPTIMIZER}


def _take_out_other_components(
    waterfall: Waterfall, run: Run, profile: Profile | None, sources: list[str], arithmetic_s: float
) -> None:
    """The time of generation and of frozen models, less what their arithmetic needs at the peak.

    It comes from the kernels that a profile marks as theirs, and then from the idle time between
    kernels. If that is not enough, as in a profile with no marks, every part gives its share.
    """
    assert run.recorded
    peak_flops_per_s = run.hardware.peak_flops_per_s or 0
    job_flops_per_s = peak_flops_per_s * (run.hardware.num_devices or 1)
    spare_at_first = _beyond_arithmetic(waterfall, sources, arithmetic_s)

    def take(lost_s: float, target: str, offered: Mapping[str, float]) -> float:
        """Move up to `lost_s` in proportion to the `offered` times. Returns what is lacking."""
        offered_s = sum(offered.values())
        if lost_s <= 0 or offered_s <= 0:
            return lost_s
        for part, part_s in offered.items():
            waterfall.move(part_s * min(1.0, lost_s / offered_s), target, [part])
        return lost_s - offered_s

    for role, name in waterfall_parts.OF_ROLE.items():
        components = [each for each in run.recorded.components if each.role == role]
        lost_s = sum(each.seconds for each in components)
        if job_flops_per_s and arithmetic_s:
            lost_s -= sum(each.model_flops for each in components) / job_flops_per_s
        lost_s = min(lost_s, sum(waterfall.seconds[part] for part in sources) - arithmetic_s)
        if profile and (shares := _shares_of_role(profile, role, peak_flops_per_s)):
            spare = _beyond_arithmetic(waterfall, sources, arithmetic_s)
            own = {
                part: min(part_s, spare_at_first[part] * shares.get(part, 0))
                for part, part_s in spare.items()
            }
            lost_s = take(lost_s, name, own)
            between = (waterfall_parts.LAUNCH, waterfall_parts.SYNC, UNEXPLAINED)
            spare = _beyond_arithmetic(waterfall, sources, arithmetic_s)
            lost_s = take(lost_s, name, {part: spare.get(part, 0) for part in between})
        take(lost_s, name, _beyond_arithmetic(waterfall, sources, arithmetic_s))


def _shares_of_role(profile: Profile, role: Role, peak_flops_per_s: float) -> dict[str, float]:
    """Of what each part's operators lose beyond their arithmetic, the share that is this role's."""
    all_s: dict[str, float] = defaultdict(float)
    own_s: dict[str, float] = defaultdict(float)
    for operator, work in profile.operators.items():
        lost_s = work.seconds - (work.flops / peak_flops_per_s if peak_flops_per_s else 0)
        if lost_s > 0:
            all_s[operator.part] += lost_s
            if operator.role == role:
                own_s[operator.part] += lost_s
    return {part: seconds / all_s[part] for part, seconds in own_s.items()}


def _beyond_arithmetic(
    waterfall: Waterfall, parts: Sequence[str], arithmetic_s: float
) -> dict[str, float]:
    """The time of each part, less its share of what the model's arithmetic needs."""
    seconds = {part: waterfall.seconds[part] for part in parts}
    holders = [part for part in parts if part in _ARITHMETIC_PARTS]
    needed_share = min(1.0, arithmetic_s / (sum(seconds[part] for part in holders) or 1))
    return seconds | {part: seconds[part] * (1 - needed_share) for part in holders}


def _inside_the_steps(
    profile: Profile, steps_s: float, equivalent_steps: float, data_is_outside: bool
) -> dict[str, float]:
    """The profiled steps, repeated to fill the time of all steps.

    The profiler slows the host, so what does not fit comes off the time that the host was behind.
    """
    profiled = dict(profile.seconds)
    if data_is_outside:
        profiled.pop(waterfall_parts.DATA, None)
    if profile.steps:
        repeats = equivalent_steps / profile.steps
    else:
        repeats = steps_s / (sum(profiled.values()) or 1)
    seconds = defaultdict(float, {name: time_s * repeats for name, time_s in profiled.items()})
    excess_s = sum(seconds.values()) - steps_s
    if excess_s <= 0:
        seconds[UNEXPLAINED] -= excess_s
        return seconds
    seconds[waterfall_parts.LAUNCH] = max(0.0, seconds[waterfall_parts.LAUNCH] - excess_s)
    scale = steps_s / (sum(seconds.values()) or 1)
    return {name: time_s * scale for name, time_s in seconds.items()}
