"""The parts of a waterfall for generation and for frozen models."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from flopsight.analysis.breakdown.waterfall import ARITHMETIC_PARTS, Waterfall
from flopsight.analysis.run import Run
from flopsight.core.literals import Role
from flopsight.reports import waterfall_parts
from flopsight.reports.waterfall_parts import UNEXPLAINED
from flopsight.sources.profiler.profile import Profile


def take_out_other_components(
    waterfall: Waterfall,
    run: Run,
    profile: Profile | None,
    step_parts: list[str],
    arithmetic_s: float,
) -> None:
    """Move the time that generation and frozen models lose into their own parts.

    That is their time, less what their arithmetic needs at the peak. It comes from the kernels that
    a profile marks as theirs, and then from the idle time between kernels. If that is not enough,
    as in a profile with no marks, each of the `step_parts` gives its share.
    """
    assert run.recorded
    peak_flops_per_s = run.hardware.peak_flops_per_s or 0
    job_flops_per_s = peak_flops_per_s * (run.hardware.num_devices or 1)
    overhead_at_first = _beyond_arithmetic(waterfall, step_parts, arithmetic_s)

    def take(lost_s: float, target: str, offered: Mapping[str, float]) -> float:
        """Move up to `lost_s` in proportion to the `offered` times. Returns what remains."""
        offered_s = sum(offered.values())
        if lost_s <= 0 or offered_s <= 0:
            return lost_s
        for part, part_s in offered.items():
            waterfall.move(part_s * min(1.0, lost_s / offered_s), target, [part])
        return max(0.0, lost_s - offered_s)

    for role, name in waterfall_parts.OF_ROLE.items():
        components = [each for each in run.recorded.components if each.role == role]
        lost_s = sum(each.seconds for each in components)
        if job_flops_per_s and arithmetic_s:
            lost_s -= sum(each.model_flops for each in components) / job_flops_per_s
        lost_s = min(lost_s, sum(waterfall.seconds[part] for part in step_parts) - arithmetic_s)
        if profile and (shares := _shares_of_role(profile, role, peak_flops_per_s)):
            overhead = _beyond_arithmetic(waterfall, step_parts, arithmetic_s)
            own = {
                part: min(part_s, overhead_at_first[part] * shares.get(part, 0))
                for part, part_s in overhead.items()
            }
            lost_s = take(lost_s, name, own)
            between = (waterfall_parts.LAUNCH, waterfall_parts.SYNC, UNEXPLAINED)
            overhead = _beyond_arithmetic(waterfall, step_parts, arithmetic_s)
            lost_s = take(lost_s, name, {part: overhead.get(part, 0) for part in between})
        take(lost_s, name, _beyond_arithmetic(waterfall, step_parts, arithmetic_s))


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
    holders = [part for part in parts if part in ARITHMETIC_PARTS]
    needed_share = min(1.0, arithmetic_s / (sum(seconds[part] for part in holders) or 1))
    return seconds | {part: seconds[part] * (1 - needed_share) for part in holders}
