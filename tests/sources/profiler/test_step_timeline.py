"""The timeline of one step, which the HTML report draws."""

from pytest import approx
from support.fake_traces import ADD, GEMM, Trace

import flopsight


def timeline_of(trace, tmp_path):
    return flopsight.report(trace.save(tmp_path), peak_tflops=100).breakdown.step_timeline


def test_the_middle_step_begins_where_the_one_before_ends(tmp_path):
    trace = Trace()
    for number in range(3):
        start = 1000 * number
        trace.step(start, start + 1000, number).kernel(GEMM, start + 300, start + 1000, start + 290)
    timeline = timeline_of(trace, tmp_path)
    (block,) = timeline.blocks
    assert (timeline.is_one_step, timeline.seconds) == (True, approx(1e-3))
    assert (block.name, block.start_s, block.seconds) == (GEMM, approx(3e-4), approx(7e-4))


def test_many_kernels_are_joined_and_none_is_lost(tmp_path):
    trace = Trace().step(0, 20_000)
    for n in range(5000):
        trace.kernel(ADD if n % 2 else GEMM, 2 * n, 2 * n + 2, n / 10)
    trace.kernel(GEMM, 19_990, 20_000, 19_980)
    blocks = timeline_of(trace, tmp_path).blocks
    assert len(blocks) < 3000 and sum(block.kernels for block in blocks) == 5001
    assert not [block for block in blocks if 0.01 < block.start_s + block.seconds / 2 < 0.0199]


def test_a_cpus_operator_is_not_drawn_over_the_one_that_it_calls(tmp_path):
    import torch

    layer, batch = torch.nn.Linear(1024, 1024), torch.randn(1024, 1024)
    with torch.no_grad(), torch.profiler.profile(record_shapes=True) as profiler:
        layer(batch)
    profiler.export_chrome_trace(str(path := tmp_path / "trace.json"))
    timeline = flopsight.report(path, peak_tflops=100, window="all").breakdown.step_timeline
    names = {block.name for block in timeline.blocks}
    assert "aten::addmm" in names and "aten::linear" not in names
