"""The part of a trace that is reported, and how many steps it holds."""

from pathlib import Path

import pytest
from support.fake_traces import ADD, GEMM, MM, PEAK, Trace, finding, micros, simple

import flopsight

NORM = "vectorized_layer_norm_kernel"
ADAM = "multi_tensor_apply_kernel<FusedAdamMathFunctor>"
HEAD = "nvjet_tst_192x192_64x3_2x1_v_bz_coopB_TNN"


def series(names, each=100):
    trace = Trace()
    for place, name in enumerate(names):
        trace.kernel(name, 10 + place * each, 10 + (place + 1) * each, at=1)
    return trace


def test_an_older_steps_compute_is_not_in_the_window(reported):
    """A copy for the first marked step runs at once, on its own stream."""
    trace = Trace().step(0, 500, 1).step(500, 1000, 2)
    trace.kernel(GEMM, 0, 900, at=None).kernel("Memcpy HtoD", 5, 10, 2, stream=9, cat="gpu_memcpy")
    trace.mm(900, 1900, 10).mm(1900, 2900, 510)
    report = reported(trace, PEAK)
    assert (report["step_time_s"], report["mfu"]) == pytest.approx((1000e-6, 0.1))


def test_the_devices_period_corrects_the_marks(reported):
    """Five marks, of which one holds two steps."""
    trace = Trace()
    for number in range(5):
        trace.step(100 * number, 100 * number + 100, number)
    for step, at in enumerate([0, 10, 100, 200, 300, 400]):
        for place, name in enumerate([NORM, GEMM, ADD, ADAM]):
            trace.kernel(name, 1000 * step + 250 * place, 1000 * step + 250 * place + 250, at)
    report = reported(trace)
    assert (report["profiled_steps"], report["step_time_s"]) == pytest.approx((6, 1e-3))
    assert "marks 5 steps" in finding(report, "steps-inferred")


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        ([ADD, NORM, GEMM, NORM, GEMM, HEAD] * 7, 7),
        (([NORM, GEMM, ADD, GEMM] * 3 + [ADAM, ADAM]) * 4, 4),
        # Half of a step, and then three whole ones.
        ([GEMM, GEMM, ADAM] + [GEMM, GEMM, GEMM, GEMM, ADAM] * 3, 3.5),
        # The layers of one pass are no steps.
        (["indexSelectLargeIndex", *[NORM, GEMM, ADD] * 12, HEAD], None),
        # Nor are the bursts of an optimizer that runs in the backward pass.
        ([GEMM] * 6 + [GEMM, GEMM, ADAM] * 6, None),
        ([GEMM] * 10, None),
        # Nor are those of a profile that was cut from the middle of a pass.
        ([NORM, GEMM, ADD] * 12 + [NORM], None),
        (([NORM, GEMM, ADD] * 12 + [NORM, GEMM]) * 3, 3),
    ],
)
def test_unmarked_steps_are_counted_by_their_period(names, steps, reported):
    report = reported(series(names))
    assert report["profiled_steps"] == steps
    assert ("steps-inferred" in report["codes"]) == (steps is not None)


@pytest.mark.parametrize(("given", "warns"), [(6, False), (3, False), (5, True)])
def test_given_steps_are_checked_against_the_period(given, warns, reported):
    report = reported(series([ADD, NORM, GEMM] * 6), "--steps", given)
    assert (report["profiled_steps"], "steps-inferred" in report["codes"]) == (given, warns)


@pytest.mark.parametrize("marked", [True, False])
def test_work_queued_before_the_profile_is_no_launch_problem(marked, reported):
    trace = Trace().kernel(ADD, 2, 4, at=1)
    if marked:
        trace.step(0, 51_000)
    for n in range(5):
        trace.mm(50_000 + 200 * n, 50_200 + 200 * n, 10 + n)
    trace.add("cuda_runtime", "hipMemcpyWithStream", 20, 50_900, correlation=99)
    report = reported(trace, PEAK)
    assert (report["window_s"], report["mfu"]) == pytest.approx((1e-3, 0.5))
    assert not {"launch-bound", "kernel-gaps"} & set(report["codes"])
    gap = report["idle_gaps"][0]
    assert (gap["in_window"], gap["host"]) == (False, "hipMemcpyWithStream")
    assert gap["seconds"] == pytest.approx(49_996e-6)
    assert reported(trace, PEAK, "--window all")["window_s"] == pytest.approx(50_998e-6)


def test_a_stray_kernel_after_the_work_is_left_out(reported):
    trace = Trace().mm(10, 1010, 1).kernel(ADD, 90_000, 90_002, at=89_990)
    assert reported(trace, PEAK)["mfu"] == pytest.approx(0.1)


def test_the_hosts_delay_at_the_start_of_a_marked_step_is_a_part_of_it(reported):
    trace = Trace().step(0, 10_000).mm(9000, 10_000, 8999)
    assert reported(trace, PEAK)["window_s"] == pytest.approx(0.01)


@pytest.mark.parametrize("given", ["0.1ms:0.7ms", "0.1:0.7ms", "100us-700us", "1e-4..7e-4"])
def test_a_time_range_holds_the_work_done_in_it(given, reported):
    report = reported(simple(), PEAK, "--time-range", given)
    assert (report["window"], report["trace_flops"]) == ("range", 3 * 10**10)
    assert micros(report) == {"matmul-below-peak": 300, "model-arithmetic": 300}
    assert report["step_time_s"] == pytest.approx(1e-3)


@pytest.mark.parametrize(("given", "ms"), [(":0.4ms", 0.4), ("0.4ms:", 0.6), ((0, 4e-4), 0.4)])
def test_a_time_range_may_be_open(given, ms, tmp_path):
    report = flopsight.report(simple().save(tmp_path), time_range=given)
    assert report.window_s == pytest.approx(ms / 1000)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--time-range 5:6", "holds no kernel. The kernels run from 0.000000 s to 0.001000 s"),
        ("--time-range 2:1", "ends before it starts"),
        ("--time-range 2", "START:END"),
        ("--time-range a:b", "--time-range"),
        ("--time-range 0:1 --window all", "Leave out one"),
        ("--step-name train", "no range named 'train'. Its longest ranges are 'ProfilerStep'"),
    ],
)
def test_a_window_that_cannot_be_is_refused(options, cause, cli, tmp_path):
    assert cause in cli.error("report", simple().save(tmp_path), options)


def test_any_named_range_can_be_the_step(reported):
    trace = Trace().kernel(ADD, 0, 500, at=0)
    for n in range(2):
        trace.add("user_annotation", f"my loop {n}", 1000 + 400 * n, 1400 + 400 * n)
        trace.mm(1000 + 400 * n, 1400 + 400 * n, 1000 + 400 * n)
    report = reported(trace, PEAK, "--step-name", Path("My Loop"))
    assert (report["profiled_steps"], report["mfu"]) == (2, pytest.approx(0.25))


def test_each_device_of_one_process_is_a_rank(reported):
    trace = simple()
    trace.op("aten::mm", 20, 21, **MM)
    trace.add("cuda_runtime", "cudaLaunchKernel", 20, 20, correlation=77)
    trace.add("kernel", GEMM, 100, 300, 1, 7, correlation=77)
    report = reported(trace, PEAK)
    assert [round(rank["compute_s"] * 1e6) for rank in report["ranks"]] == [1000, 200]
    assert (report["num_devices"], report["mfu"]) == (2, pytest.approx(0.3))


def test_stray_kernels_on_another_device_are_no_rank(reported):
    report = reported(simple().add("kernel", ADD, 100, 102, 1, 7), PEAK)
    assert (report["num_devices"], report["mfu"]) == (1, pytest.approx(0.5))


@pytest.mark.parametrize("last", [ADAM, ADD])
@pytest.mark.parametrize("options", ["", "--steps 3"])
def test_inferred_steps_have_the_pause_between_them(last, options, reported):
    trace = Trace()
    for step in range(3):
        at = 1000 * step
        trace.kernel(NORM, at, at + 100, at).mm(at + 100, at + 400, at + 1)
        trace.kernel(last, at + 400, at + 500, at + 2)
    report = reported(trace, PEAK, options)
    assert (report["step_time_s"], report["mfu"]) == pytest.approx((1e-3, 0.1))


def test_start_up_before_the_first_matmul_is_left_out(reported):
    trace = Trace().kernel("normal_kernel", 0, 20_000)
    for n, name in enumerate([NORM, GEMM, ADD] * 4):
        trace.kernel(name, 70_000 + 100 * n, 70_100 + 100 * n, 70_000)
    assert reported(trace)["step_time_s"] == pytest.approx(300e-6)


def test_two_optimizers_or_a_skipped_update_leave_the_count_right(reported):
    step = [*[GEMM] * 20, ADAM, GEMM, ADAM]
    names = step * 2 + [name.replace(ADAM, ADD) for name in step] + step * 3
    assert reported(series(names))["profiled_steps"] == 6


def test_profiler_steps_that_are_micro_batches_are_named_as_such(reported):
    trace = Trace()
    for n in range(6):
        trace.step(100 * n, 100 * n + 100, n).mm(100 * n, 100 * n + 90, 100 * n)
        trace.kernel(ADAM if n % 3 == 2 else ADD, 100 * n + 90, 100 * n + 100, 100 * n + 1)
    assert "micro-batch" in finding(reported(trace), "steps-inferred")
    assert reported(trace, "--steps 2")["step_time_s"] == pytest.approx(300e-6)


def test_a_part_of_a_step_has_no_step_time(reported):
    trace = Trace().step(0, 1000).mm(0, 200, 0).kernel(ADD, 200, 1000, 1)
    assert reported(trace, PEAK, "--time-range 0:0.1ms")["step_time_s"] is None


def test_with_a_closure_only_what_follows_the_backward_pass_is_the_optimizers(reported):
    """On a GPU, the backward pass has a thread of its own."""
    trace = Trace().add("user_annotation", "Optimizer.step#AdamW.step", 0, 50).mm(100, 300, 1)
    trace.add("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 10, 20, tid=101)
    report = reported(trace.mm(300, 400, 30), PEAK)
    assert (report["trace_flops"], micros(report)["memory-optimizer"]) == (10**10, 100)


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        ([GEMM, GEMM, ADD, ADAM] * 6, 6),
        ([GEMM, GEMM, ADD, ADAM] * 2, 2),
        # Micro-batches, and a GAN's two updates.
        ([GEMM, NORM, ADD] * 4 + [ADAM], 1),
        ([*[GEMM] * 8, ADAM, *[GEMM] * 4, ADAM], 1),
    ],
)
def test_one_mark_may_hold_several_steps_of_the_optimizer(names, steps, reported):
    assert reported(series(names).step(0, 5))["profiled_steps"] == steps


def with_slow_first_step(last, *, marked=False):
    """A step of 2,200 µs, and five of 400 µs."""
    trace, at = Trace(), 0
    for number, matmul_us in enumerate([2000, *[200] * 5]):
        if marked:
            trace.step(at, at + matmul_us + 200, number)
        for name, length in ((NORM, 100), (GEMM, matmul_us), (last, 100)):
            trace.kernel(name, at, at + length, at)
            at += length
    return trace


@pytest.mark.parametrize("last", [ADAM, ADD])
def test_warm_up_is_left_out_of_inferred_steps_and_is_one_step_of_all(last, reported):
    trace = with_slow_first_step(last)
    assert reported(trace)["step_time_s"] == pytest.approx(400e-6)
    assert reported(trace, "--window all")["profiled_steps"] == pytest.approx(6)
    assert reported(trace, "--time-range 0:2.6ms")["profiled_steps"] == pytest.approx(2)


def test_warm_up_among_marked_steps_is_named_with_the_range_that_follows_it(reported):
    trace = with_slow_first_step(ADAM, marked=True)
    report = reported(trace)
    assert report["step_time_s"] == pytest.approx(4200e-6 / 6)
    assert "--time-range 0.002200:0.004200" in str(report["findings"])
    steady = reported(trace, "--time-range 0.002200:0.004200")
    assert (steady["profiled_steps"], steady["step_time_s"]) == pytest.approx((5, 400e-6))


def test_a_range_that_the_user_names_is_one_step_whatever_its_updates(reported):
    trace = series([GEMM, GEMM, ADD, ADAM] * 4).add("user_annotation", "rollout", 0, 5)
    assert reported(trace, "--step-name rollout")["profiled_steps"] == 1
