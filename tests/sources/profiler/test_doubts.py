"""Traces and options that must not give a confident figure."""

import pytest
from support.fake_traces import PEAK, Trace, finding, simple

import flopsight


def test_a_gpu_trace_that_is_cut_before_its_kernels_gives_no_mfu(cli, tmp_path):
    trace = simple()
    trace.events.sort(key=lambda event: event["cat"] == "kernel")
    text = trace.text()
    (path := tmp_path / "cut.json").write_text(text[: text.index('"cat": "kernel"')])
    report = cli("report", path, "--device h100")
    assert (report["mfu"], "no-kernels" in report["codes"]) == (None, True)


@pytest.mark.parametrize(
    ("calls", "kernels"),
    [("mtia_runtime", "mtia_ccp_events"), ("enqueue", ""), ("cuda_runtime", "npu_kernel")],
)
def test_an_unread_accelerator_gives_no_kernel_times(calls, kernels, cli, tmp_path):
    text = Trace().mm(0, 100, 0).text().replace('"cuda_runtime"', f'"{calls}"')
    (path := tmp_path / "trace.json").write_text(text.replace('"kernel"', f'"{kernels}"'))
    report = cli("report", path, PEAK)
    assert (report["mfu"], report["operators"], report["fixes"]) == (None, [], [])
    assert [part["name"] for part in report["waterfall"]] == ["unexplained"]
    assert "not read" in finding(report, "no-kernels")


def test_the_stub_of_one_ranks_trace_is_no_fast_rank(cli, tmp_path):
    simple(0, 2).save(tmp_path)
    text = Trace(1, 2).mm(0, 100, 0).mm(100, 200, 1).text()
    (tmp_path / "rank1.json").write_text(text[: text.rindex('"cat": "cpu_op"')])
    report = cli("report", tmp_path, PEAK)
    assert (report["mfu"], len(report["ranks"])) == (pytest.approx(0.5), 1)
    assert "left out" in finding(report, "trace-damaged")


def test_options_that_contradict_the_trace(cli, tmp_path):
    path = simple().save(tmp_path)
    assert "marks 1 step" in cli.error("report", path, "--steps 3")
    assert "device-overridden" in cli("report", path, "--device a100")["codes"]
    assert "ceiling-exceeded" in cli("report", path, PEAK, "--sustained-tflops 40")["codes"]


def test_a_gpu_trace_is_not_of_a_record_from_a_cpu(cli, tmp_path):
    with flopsight.Meter(out=tmp_path / "run", device="cpu") as meter:
        for _ in range(8):
            meter.step(flops=1)
    assert "CPU" in cli.error("report", tmp_path / "run", simple().save(tmp_path))


def test_what_a_fix_could_save_is_not_called_the_time_that_it_takes(cli, tmp_path):
    """A better kernel is taken to save half of the 80%."""
    trace = Trace().step(0, 1000).mm(0, 200, 0)
    trace.kernel("vectorized_elementwise_kernel", 200, 1000, at=5)
    text = " ".join(cli.text("report", trace.save(tmp_path), PEAK).split())
    assert "take 80.0% of the profiled step" in text
    # 100 us of arithmetic in 600 us, against 1,000 us.
    assert "could gain 6.7 points of MFU" in text


def test_work_that_does_not_fit_in_its_kernels_is_neither_judged_nor_gated(cli, tmp_path):
    """At 40 TFLOP/s the matmul needs 250 us, and it took 200."""
    path = (
        Trace()
        .step(0, 500)
        .mm(0, 200, 0)
        .kernel("elementwise_kernel", 200, 500, at=5)
        .save(tmp_path)
    )
    report = cli("report", path, "--peak-tflops 40")
    assert (report["codes"][0], report["verdict"]["status"]) == ("kernels-above-peak", "not-judged")
    assert "no valid MFU" in cli.error("report", path, "--peak-tflops 40 --min-mfu 30%")
