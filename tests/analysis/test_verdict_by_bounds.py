"""The verdict on evidence that shows no FLOPs."""

import pytest
from support.fake_traces import GEMM, Trace


@pytest.mark.parametrize(
    ("matmul_us", "status"), [(150, "below-ceiling"), (300, "under-ceiling"), (900, "not-judged")]
)
def test_a_trace_with_no_shapes_is_judged_by_its_matmuls_time(matmul_us, status, tmp_path, cli):
    path = Trace().step(0, 1000).kernel(GEMM, 0, matmul_us).save(tmp_path)
    report = cli("report", path)
    assert (report["mfu"], report["verdict"]["status"]) == (None, status)
    assert f"{matmul_us / 10}% of the profiled step is arithmetic" in cli.text("report", path)


def test_a_kernel_of_no_known_class_may_be_arithmetic(tmp_path, cli):
    trace = Trace().step(0, 1000).kernel(GEMM, 0, 100).kernel("my_own_kernel", 100, 900)
    assert cli("report", trace.save(tmp_path))["verdict"]["status"] == "not-judged"


def counters(path, tensor_active):
    """At the rated clock, so that OFU is the tensor activity."""
    labels = '{gpu="0",modelName="NVIDIA H100 80GB HBM3"}'
    path.write_text(
        f"DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{labels} {tensor_active}\n"
        f"DCGM_FI_DEV_SM_CLOCK{labels} 1830\n"
    )
    return path


@pytest.mark.parametrize(("ofu", "word"), [(0.5, "Good."), (0.25, "Fair."), (0.12, "Low.")])
def test_counters_alone_are_judged_by_their_ofu(ofu, word, tmp_path, cli):
    assert f"\n{word} For training" in cli.text("report", counters(tmp_path / "a.prom", ofu))


def test_two_figures_that_the_counters_contradict_are_one_finding(tmp_path, cli):
    """6 × 10^9 × 65,960 FLOP/s are 40% of one H100's peak."""
    speed = "--params 1B --tokens-per-s 65960 --claimed-mfu 0.5"
    report = cli("report", counters(tmp_path / "a.prom", 0.12), speed)
    (message,) = [f["message"] for f in report["findings"] if f["code"] == "counter-mismatch"]
    assert "counted MFU is 40.0% and the claimed MFU is 50.0%" in message
    assert not {"below-expected", "above-expected"} & set(report["codes"])
