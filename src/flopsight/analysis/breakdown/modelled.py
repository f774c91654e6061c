"""The waterfall of a step that the planner predicts, alone or in the place of a profile."""

from collections.abc import Mapping

from flopsight.analysis.breakdown.waterfall import Waterfall
from flopsight.analysis.planned_run import PlannedRun
from flopsight.core.kernel_classes import ARITHMETIC, ATTENTION, MATMUL
from flopsight.planner import interval
from flopsight.planner.step_time import StepTimer
from flopsight.reports.waterfall_parts import BELOW_PEAK, MODEL, UNEXPLAINED, UNREACHABLE


def predicted_waterfall(
    parts: Mapping[str, float], mfu: float, attention_share: float, reachable_share: float
) -> Waterfall:
    """`attention_share` is of the model's FLOPs. `reachable_share` is the ceiling over the peak."""
    waterfall = Waterfall(parts)
    waterfall.modelled |= {*parts, *BELOW_PEAK.values(), MODEL, UNEXPLAINED}
    shares = {MATMUL: 1 - attention_share, ATTENTION: attention_share}
    at_peak_s = {group: share * mfu * waterfall.window_s for group, share in shares.items()}
    if not waterfall.split_arithmetic(at_peak_s, reachable_share):
        # A convention may charge for more than the kernels do, such as an embedding's weights.
        waterfall.move(mfu * waterfall.window_s, MODEL, [*ARITHMETIC, *parts])
    return waterfall


def explain_by_prediction(
    waterfall: Waterfall, planned: PlannedRun, peak_flops_per_s: float, attention_share: float
) -> None:
    """Divide the unexplained time as the run's predicted step divides its own losses.

    The losses stretch no further than the slow end of the prediction's range. What a slower run
    takes beyond that stays unexplained.
    """
    model_s, step_s = waterfall.seconds[MODEL], planned.trial.step_s
    if not model_s:
        return
    parts = StepTimer(planned.job).parts(planned.trial.layout)
    mfu = min(1.0, planned.mfu_at(step_s, peak_flops_per_s))
    reachable_share = model_s / (model_s + waterfall.seconds[UNREACHABLE])
    losses = predicted_waterfall(parts, mfu, attention_share, reachable_share).seconds
    inevitable_s = losses.pop(MODEL) + losses.pop(UNREACHABLE, 0)
    if (losses_s := sum(losses.values())) <= 0:
        return
    steps = model_s / (mfu * step_s)
    slowest_s = interval.step_range_s(step_s, interval.half_width(planned.job, parts))[1]
    explained_s = min(waterfall.seconds[UNEXPLAINED], steps * (slowest_s - inevitable_s))
    for part, seconds in losses.items():
        if seconds > 0:
            waterfall.move(explained_s * seconds / losses_s, part, [UNEXPLAINED])
            waterfall.modelled.add(part)
