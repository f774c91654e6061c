"""A run's waterfall, from its lost time and, if it has one, its profile."""

from collections import defaultdict
from collections.abc import Iterable

from flopsight.analysis.breakdown.other_components import take_out_other_components
from flopsight.analysis.breakdown.waterfall import ARITHMETIC_PARTS, Waterfall
from flopsight.analysis.run import Run
from flopsight.core.kernel_classes import ARITHMETIC, MATMUL
from flopsight.reports import waterfall_parts
from flopsight.reports.results.training import LostTime, RunTotals
from flopsight.reports.waterfall_parts import UNEXPLAINED
from flopsight.sources.profiler.profile import Profile

# The parts whose time grows with the positions of a batch, and so with its padding.
_PADDED_PARTS = (
    *ARITHMETIC,
    "memory-norm",
    "memory-softmax",
    "memory-elementwise",
    waterfall_parts.RECOMPUTE,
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
        take_out_other_components(waterfall, run, profile, sources, arithmetic_s)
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

    If the profiled steps were disturbed, or had more padding than most, then scaling them to the
    run's step time has left the matmuls too little.
    """
    profiled_s = sum(profile.seconds.get(name, 0) for name in ARITHMETIC_PARTS)
    if not profile.steps or profiled_s * equivalent_steps / profile.steps < arithmetic_s:
        return
    lacking_s = arithmetic_s - waterfall.seconds_of(ARITHMETIC_PARTS)
    if lacking_s <= 0:
        return
    modelled = sorted(waterfall.modelled.difference(ARITHMETIC_PARTS))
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
    repeated_s = sum(seconds.values())
    if repeated_s <= steps_s:
        seconds[UNEXPLAINED] += steps_s - repeated_s
        return seconds
    excess_s = repeated_s - steps_s
    seconds[waterfall_parts.LAUNCH] = max(0.0, seconds[waterfall_parts.LAUNCH] - excess_s)
    scale = steps_s / (sum(seconds.values()) or 1)
    return {name: time_s * scale for name, time_s in seconds.items()}
