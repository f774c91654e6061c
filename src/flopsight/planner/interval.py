"""The range in which 80% of measured steps lie, around a predicted one.

The error is taken to be even in the logarithm. It is wider where the prediction rests on what
varies most between clusters and releases. `benchmarks/plan_accuracy.py` checks the coverage.
"""

from collections.abc import Mapping
from math import exp, hypot

from flopsight.planner.job import TrainingJob
from flopsight.reports.waterfall_parts import COMM, LAUNCH

# Half of the range's width, in the logarithm, for a job that is all kernels of a known chip.
BASE_WIDTH = 0.192
# What a step that is all collectives and host would add to that. These add in quadrature.
_OVERHEAD_WIDTH = 0.4
_EXPERTS_WIDTH = 0.25
_QUANTIZED_WIDTH = 0.1
# No measured run has checked these two.
_OTHER_CHIP_WIDTH = 0.2
_ASSUMED_SHAPE_WIDTH = 0.12


def half_width(
    job: TrainingJob,
    parts: Mapping[str, float],
    base: float = BASE_WIDTH,
    *,
    is_shape_assumed: bool = False,
) -> float:
    overhead_s = sum(parts.get(part, 0) for part in (LAUNCH, *COMM.values()))
    return hypot(
        base,
        _OVERHEAD_WIDTH * overhead_s / sum(parts.values()),
        _EXPERTS_WIDTH if job.shape.experts else 0,
        _QUANTIZED_WIDTH if job.chip.is_quantized else 0,
        0 if job.chip.is_known_generation else _OTHER_CHIP_WIDTH,
        _ASSUMED_SHAPE_WIDTH if is_shape_assumed else 0,
    )


def step_range_s(step_s: float, width: float) -> tuple[float, float]:
    return step_s * exp(-width), step_s * exp(width)
