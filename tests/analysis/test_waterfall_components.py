"""How a frozen model's lost time comes out of the parts that a profile shows."""

from types import SimpleNamespace

from pytest import approx

from flopsight.analysis.breakdown.other_components import take_out_other_components
from flopsight.analysis.breakdown.waterfall import Waterfall
from flopsight.analysis.run import Hardware
from flopsight.bench.peak import resolve_peak
from flopsight.reports.results.training import ComponentShare
from flopsight.sources.profiler.profile import OperatorWork, ProfiledOperator


def with_a_teacher(seconds, operators):
    """Its calls take 5 s, and its arithmetic 2 s of them. All the arithmetic takes 4 s."""
    waterfall = Waterfall(seconds)
    teacher = ComponentShare(name="teacher", role="frozen", model_flops=2 * 10**12, seconds=5)
    run = SimpleNamespace(
        recorded=SimpleNamespace(components=[teacher]),
        hardware=Hardware.with_peak(resolve_peak(None, "bf16", 1), 1),
    )
    profiled = {
        ProfiledOperator(part, (), None, None, part, role): OperatorWork(1, time_s, flops, 0, 0, "")
        for part, role, time_s, flops in operators
    }
    take_out_other_components(waterfall, run, SimpleNamespace(operators=profiled), [*seconds], 4)
    return waterfall.seconds


def test_without_marks_each_part_gives_its_share_of_what_arithmetic_does_not_need():
    """Of 8 s of matmuls 4 are spare, beside 2 s of other kernels."""
    seconds = with_a_teacher({"matmul": 8, "memory-elementwise": 2}, [])
    assert seconds == approx({"matmul": 6, "memory-elementwise": 1, "frozen-models": 3})


def test_marked_kernels_give_their_own_time_and_the_gaps_between_them_the_rest():
    """The teacher's matmuls lose 0.5 s and its other kernels 1.5 s, so 1 s of its calls is idle."""
    operators = [
        ("matmul", "frozen", 2.5, 2e12),
        ("matmul", None, 5.5, 2e12),
        ("memory-elementwise", "frozen", 1.5, 0),
        ("memory-elementwise", None, 0.5, 0),
    ]
    seconds = with_a_teacher({"matmul": 8, "memory-elementwise": 2, "idle-launch": 3}, operators)
    expected = {"matmul": 7.5, "memory-elementwise": 0.5, "idle-launch": 2, "frozen-models": 3}
    assert {part: time_s for part, time_s in seconds.items() if time_s} == approx(expected)
