"""How a frozen model's lost time comes out of the parts that a profile shows."""

from pytest import approx

from flopsight.analysis.breakdown.waterfall import Waterfall, _take_out_other_components
from flopsight.analysis.run import Hardware
from flopsight.bench.peak import resolve_peak
from flopsight.reports.results.training import ComponentShare


def test_each_part_gives_its_share_of_what_arithmetic_does_not_need():
    """The teacher loses 5 - 2 = 3 s. Of 8 s of matmuls 4 are spare, beside 2 s of other kernels."""
    waterfall = Waterfall({"matmul": 8, "memory-elementwise": 2})
    teacher = ComponentShare(name="teacher", role="frozen", model_flops=2 * 10**12, seconds=5)
    hardware = Hardware.with_peak(resolve_peak(None, "bf16", 1), 1)
    _take_out_other_components(waterfall, [teacher], hardware, list(waterfall.seconds), 4)
    assert waterfall.seconds == approx({"matmul": 6, "memory-elementwise": 1, "frozen-models": 3})
