"""Traces that torch records here. The sizes of planted faults are a benchmark's to check."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support import fake_traces, tiny
from support.fake_traces import finding, micros
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import flopsight

FAULTS = Path(__file__).parents[2] / "jobs/faults.py"
PEAK = "--peak-tflops 1"


@pytest.fixture
def profiled(cli, tmp_path):
    def of(step, *options, shapes=True):
        with torch.profiler.profile(record_shapes=shapes) as profiler:
            step()
        profiler.export_chrome_trace(str(path := tmp_path / "trace.json"))
        return cli("report", path, *options or [PEAK])

    return of


def test_a_llama_step_agrees_with_its_config(profiled, tmp_path):
    model, batch = tiny.model(), tiny.batch(9, 9)
    model.config.save_pretrained(tmp_path / "model")
    report = profiled(lambda: model(**batch).loss.backward(), PEAK, "--model", tmp_path / "model")
    assert report["trace_flops"] == pytest.approx(tiny.exact(9, 9), rel=1e-3)
    assert (report["phase"], "count-mismatch" in report["codes"]) == ("train", False)


@pytest.mark.parametrize(("causal", "pairs"), [(True, 55), (False, 100)])
def test_attention_counts_the_pairs_that_it_may_see(causal, pairs, profiled):
    q = torch.randn(2, 3, 10, 8, requires_grad=True)
    step = lambda: scaled_dot_product_attention(q, q, q, is_causal=causal).sum().backward()  # noqa: E731
    assert profiled(step)["trace_flops"] == 3 * 4 * 2 * 3 * pairs * 8


@pytest.mark.parametrize(
    ("layer", "multiply_adds"),
    [
        (nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2), 2 * 25 * 6 * 2 * 9),
        (nn.ConvTranspose2d(4, 6, 3, stride=2), 2 * 100 * 4 * 6 * 9),
        (nn.Linear(10, 7), 80 * 70),
    ],
)
@pytest.mark.parametrize("passes", [2, 3])
def test_layers_by_hand(layer, multiply_adds, passes, profiled):
    x = torch.randn(2, 4, 10, 10, requires_grad=passes == 3)
    assert profiled(lambda: layer(x).sum().backward())["trace_flops"] == 2 * passes * multiply_adds


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_is_found_with_no_stacks(reentrant, profiled):
    block = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Tanh())
    x = torch.randn(32, 64, requires_grad=True)
    report = profiled(lambda: checkpoint(block, x, use_reentrant=reentrant).sum().backward())
    assert report["trace_flops"] == 3 * 2 * 2 * 32 * 64 * 64
    assert report["hfu"] / report["mfu"] == pytest.approx(4 / 3)


def test_a_checkpoint_that_stops_before_its_last_matmul_does_not_repeat_it(profiled):
    block = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
    x = torch.randn(2048, 512, requires_grad=True)
    report = profiled(lambda: checkpoint(block, x, use_reentrant=False).sum().backward())
    assert report["hfu"] / report["mfu"] == pytest.approx(7 / 6)


def test_arithmetic_with_no_formula_or_no_shapes_gives_no_mfu(profiled):
    lstm, linear, x = nn.LSTM(256, 256), nn.Linear(256, 2), torch.randn(200, 32, 256)
    for report in (profiled(lambda: linear(lstm(x)[0])), profiled(lambda: linear(x), shapes=False)):
        assert (report["mfu"], "low-coverage" in report["codes"]) == (None, True)


def test_a_cpu_trace_asks_which_cpu(profiled):
    report = profiled(lambda: torch.ones(9, 9) @ torch.ones(9, 9), "--window all")
    assert "--device cpu" in finding(report, "no-peak")


def test_a_record_alone_gives_a_coarser_waterfall(fake_time, tmp_path):
    with flopsight.Meter(out=tmp_path, peak_tflops=12) as meter:
        for _ in range(20):
            fake_time.sleep(1)
            meter.step(flops=6e12)
        with meter.phase("checkpoint"):
            fake_time.sleep(5)
    report = flopsight.report(tmp_path).to_dict()
    assert micros(report) == {"checkpoint": 5e6, "unexplained": 10e6, "model-arithmetic": 10e6}
    assert report["fixes"][0].pop("parts") == ["checkpoint"]
    assert "flopsight run --profile" in report["profile_advice"]
    assert report["fixes"] == [
        pytest.approx(
            {
                "code": "checkpoint-time",
                "share": 0.2,
                "seconds": 5,
                "mfu_gain": 0.5 - 0.4,
                "steady_mfu_gain": None,
            }
        )
    ]


def test_a_record_adds_what_is_outside_the_traced_steps(cli, tmp_path):
    model, batch = tiny.model(), tiny.batch(3, 9)
    schedule = torch.profiler.schedule(wait=3, warmup=1, active=2, repeat=1)
    meter = flopsight.Meter(model, out=tmp_path / "run", peak_tflops=1)
    with meter, torch.profiler.profile(record_shapes=True, schedule=schedule) as profiler:
        for _ in range(12):
            model(**batch).loss.backward()
            meter.step(batch)
            profiler.step()
        with meter.phase("evaluation"):
            time.sleep(0.1)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    report = cli("report", tmp_path / "run", tmp_path / "trace.json")
    parts = micros(report)
    assert parts["evaluation"] >= 1e5
    assert {"padding", "matmul-below-peak"} <= set(parts)
    assert report["window_s"] == pytest.approx(report["wall_time_s"])
    assert report["waterfall"][-1]["share"] == pytest.approx(report["sustained_mfu"])
    assert (report["profiled_steps"], "count-mismatch" in report["codes"]) == (2, False)


def test_planted_faults_show_in_their_own_part_alone(cli, tmp_path):
    parts = {"loader": "idle-data", "bubble": "pipeline-bubble", "recompute": "recompute"}
    faults = ["healthy", *parts, "straggler", "all-reduce"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, FAULTS, tmp_path, "64", "3", *faults], check=True, timeout=240)
    reports = {fault: cli("report", tmp_path / fault, PEAK) for fault in faults}
    for fault, part in parts.items():
        assert part in micros(reports[fault])
    assert not {"pipeline-bubble", "recompute"} & set(micros(reports["healthy"]))
    # Two blocks of 12 × 64² weights and causal attention, on 12 sequences of 64.
    forward = 2 * (2 * 12 * 64**2 * 12 * 64 + 4 * 12 * (64 * 65 // 2) * 64)
    for fault in ("healthy", "recompute", "loader"):
        assert reports[fault]["trace_flops"] == 3 * 3 * forward
    assert reports["bubble"]["bubble"]["theory_share"] == 1 / 4
    calls = {fault: report["collectives"][0]["calls"] for fault, report in reports.items()}
    assert calls["all-reduce"] == calls["healthy"] + 3
    assert all(report["world_size"] == 2 for report in reports.values())


@pytest.mark.gpu
def test_a_trace_of_this_gpu(profiled):
    a = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")

    def step():
        for _ in range(20):
            a @ a
        torch.cuda.synchronize()

    step()
    report = profiled(step, "--window all")
    assert (report["trace_flops"], report["flops_coverage"]) == (20 * 2 * 4096**3, 1)
    assert 0.1 < report["mfu"] < 1


def test_a_fix_inside_the_steps_has_its_gain_in_both_mfus(fake_time, tmp_path):
    """Steps of 1 s need 0.25 s at the peak, and wait 0.5 s for data. A checkpoint takes 20 s."""

    def slow_batches():
        for batch in range(20):
            fake_time.sleep(0.5)
            yield batch

    with flopsight.Meter(out=tmp_path, peak_tflops=4) as meter:
        for _ in meter.iter(slow_batches()):
            fake_time.sleep(0.5)
            meter.step(flops=1e12)
        with meter.phase("checkpoint"):
            fake_time.sleep(20)
    report = flopsight.report(tmp_path)
    fix = next(fix for fix in report.fixes if fix.code == "data-wait")
    # The first wait is warm-up. The other 19 take 9.5 s, of 19.5 s of steps and 40 s in all.
    expected = 9.5 / 40, 0.25 * 19.5 / 10 - 0.25, 5 / 30.5 - 5 / 40
    assert (fix.share, fix.steady_mfu_gain, fix.mfu_gain) == pytest.approx(expected)
    assert "points of MFU, and 3.9 points of sustained MFU" in " ".join(str(report).split())


def test_profiled_steps_that_were_disturbed_do_not_refute_the_count(fake_time, tmp_path):
    """Steps of 250 us need 100 us at the peak. The profiled one took 1,000, with 200 of matmul."""
    with flopsight.Meter(out=tmp_path / "run", peak_tflops=100) as meter:
        for _ in range(20):
            fake_time.sleep(250e-6)
            meter.step(flops=1e10)
    trace = fake_traces.Trace().step(0, 1000).mm(0, 200, 0).kernel(fake_traces.ADD, 200, 1000, 1)
    report = flopsight.report(tmp_path / "run", trace.save(tmp_path / "traces")).to_dict()
    assert micros(report) == pytest.approx({"memory-elementwise": 3000, "model-arithmetic": 2000})
    messages = {finding["code"]: finding["message"] for finding in report["findings"]}
    assert "kernels-above-peak" not in messages
    assert "4.0 times as long" in messages["profile-slower"]


def test_a_steps_mark_may_have_spaces_around_it(cli, tmp_path):
    trace = {"traceEvents": []}
    for name, category, start, length in (
        (" ProfilerStep#1 ", "user_annotation", 0, 1000),
        ("aten::add", "cpu_op", 100, 300),
    ):
        event = {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length}
        trace["traceEvents"].append(event | {"pid": 1, "tid": 1})
    (path := tmp_path / "trace.json").write_text(json.dumps(trace))
    assert cli("report", path)["step_time_s"] == pytest.approx(1e-3)
