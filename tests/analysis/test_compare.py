import json
import random
import re

import pytest
from pytest import approx
from support import fake_logs, fake_traces
from support.fake_logs import JOB, megatron, megatron_header, mfu, printed, save

import flopsight
from flopsight.analysis import noise
from flopsight.analysis.compare.changes import findings_of_sides
from flopsight.cli.main import main
from flopsight.core.finding_codes import Code

CALC = "calc --model llama-3-8b --seq-len 8k --tokens 131072 -n 8"


def jittered(step_s, seed, count=200, spread=0.02):
    draw = random.Random(seed)
    return [draw.gauss(step_s, spread * step_s) for _ in range(count)]


@pytest.fixture
def log(tmp_path):
    def of(name, step_s, seed=0, spread=0.02, **header):
        lines = printed(megatron, jittered(step_s, seed, spread=spread))
        return save(tmp_path, megatron_header(**header) + lines, name)

    return of


@pytest.fixture
def saved(cli, tmp_path):
    return lambda name, *words: save(tmp_path, cli.text(*words, "--json"), name)


def statuses(compared):
    return {
        check["name"]: check["status"] for check in compared["checks"] if check["status"] != "same"
    }


def message(compared, code):
    return fake_traces.finding(compared, code)


def test_a_regression_has_its_size_and_its_interval(log, cli):
    compared = cli("compare", log("a", 2.5), log("b", 2.75, seed=1), "--device h100")
    assert (compared["metric"], compared["outcome"], compared["comparable"]) == (
        "mfu",
        "worse",
        True,
    )
    low, high = compared["interval"]
    assert -0.1 < low < 1 / 1.1 - 1 < high < -0.08
    assert (statuses(compared), compared["codes"]) == ({}, [])


def test_the_interval_is_students_by_hand():
    # Times of 9, 10 and 11 have a mean of 10 with a standard error of 1/√3.
    scatter = noise.of([(1, 9), (1, 10), (1, 11)])
    assert (scatter.relative_error, scatter.stretches) == (approx(0.1 / 3**0.5), 3)
    low, high = noise.interval(1, scatter, scatter)
    assert (low * high, high) == approx((1, 2.718282 ** (2.776 * 0.1 * (2 / 3) ** 0.5)))


@pytest.mark.parametrize("memory", [0, 0.8])
def test_equal_runs_differ_by_noise_19_times_in_20(memory):
    """Also where each step is much like the last."""
    draw, missed = random.Random(1), 0

    def run():
        level = 0
        times = [(level := memory * level + draw.gauss(0, 0.02)) + 1 for _ in range(400)]
        return sum(times), noise.of([(1, each) for each in times])

    for _ in range(400):
        (a, first), (b, second) = run(), run()
        low, high = noise.interval(a / b, first, second)
        missed += not low <= 1 <= high
    assert 8 <= missed <= 36


@pytest.mark.parametrize(
    ("step_s", "spread", "limit", "status"),
    [(2.75, 0.02, "5%", 1), (2.75, 0.02, "0.12", 0), (2.25, 0.02, "0", 0), (2.5, 0.02, "0", 0)],
)
def test_the_gate_fails_on_a_loss_that_is_no_noise(step_s, spread, limit, status, log, capsys):
    sides = str(log("a", 2.5)), str(log("b", step_s, seed=3, spread=spread))
    assert main(["compare", *sides, "--device", "h100", "--max-regression", limit]) == status
    assert ("FAILED" in capsys.readouterr().out) == status


@pytest.mark.parametrize(("least", "status"), [("34%", 0), ("0.35", 1)])
def test_the_least_mfu(least, status, log, capsys):
    assert 0.34 < mfu(2.5) < 0.35
    words = [
        "report",
        str(log("a", 2.5, spread=0)),
        "--device",
        "h100",
        "--min-mfu",
        least,
        "--json",
    ]
    assert main(words) == status
    assert json.loads(capsys.readouterr().out)["gate"]["passed"] != status


def test_a_gate_with_nothing_to_judge_is_an_error(log, cli, tmp_path, saved):
    trace = fake_traces.simple(card=None).save(tmp_path)
    assert "--device" in cli.error("report", trace, "--min-mfu 10%")
    assert "no valid MFU" in cli.error("report", log("a", 0.1), "--device h100 --min-mfu 10%")
    rate = saved("rate.json", "calc --tflops 400 --device h100")
    assert "differ in counting" in cli.error(
        "compare", rate, log("a", 2.5), "--device h100 --max-regression 1%"
    )
    assert "ambiguous" in cli.error("compare", rate, rate, "--max-regression 1")


def test_unlike_conventions_and_peaks_are_scored_on_one_basis(saved, cli):
    before = saved("a.json", CALC, "--step-time 2.5 --device h100 --convention torchtitan")
    after = saved("b.json", CALC, "--step-time 2.5 --device h100 --peak-tflops 1979")
    compared = cli("compare", before, after)
    assert statuses(compared) == {"counting": "rescored", "peak": "rescored"}
    assert (compared["changes"][0]["after"], compared["change"]) == approx((mfu(2.5), 0))
    assert (compared["convention"], "no-interval" in compared["codes"]) == ("exact", True)
    assert cli("compare", before, after, "--convention megatron")["changes"][0]["before"] == approx(
        mfu(2.5, fake_logs.MEGATRON)
    )


def test_a_faster_device_with_a_lower_mfu_is_better(saved, cli):
    a100 = saved("a.json", CALC, "--step-time 5 --device a100")
    compared = cli("compare", a100, saved("b.json", CALC, "--step-time 2.5 --device h100"))
    changes = {each["name"]: each["change"] for each in compared["changes"]}
    assert list(changes)[:2] == ["tokens_per_s", "step_time_s"]
    assert (changes["tokens_per_s"], changes["mfu"]) == approx((1, 2 * 312 / 989.4 - 1))
    assert (compared["outcome"], compared["comparable"]) == ("better", False)
    assert "peak grew 3.2x and memory bandwidth only 1.6x" in message(compared, "device-differs")


def test_leaving_fp8_raises_mfu_at_equal_speed(log, cli):
    compared = cli("compare", log("a", 2.5, fp8="hybrid"), log("b", 2.5), "--device h100")
    changes = {each["name"]: each["change"] for each in compared["changes"]}
    assert (compared["metric"], compared["outcome"]) == ("tokens_per_s", "noise")
    assert (changes["mfu"], changes["mfu_vs_16bit_peak"]) == approx((1, 0), abs=1e-3)
    assert "lower in bf16, which raises MFU" in message(compared, "precision-differs")
    back = cli("compare", log("b", 2.5), log("a", 2.5, fp8="hybrid"), "--device h100")
    assert "higher in fp8, which lowers MFU" in message(back, "precision-differs")


def test_a_smaller_step_and_a_shorter_warm_up_are_no_gain(cli, tmp_path):
    """Half the tokens take 1.5 s for 2.5 s, so the same work takes 1.2 times as long."""

    def log_of(name, warm_up_s, step_s, batch):
        lines = fake_logs.printed(fake_logs.megatron, [warm_up_s, *[step_s] * 20])
        lines = re.sub(r"(global batch size: +)\d+", rf"\g<1>{batch}", lines)
        return fake_logs.save(
            tmp_path, fake_logs.megatron_header(global_batch_size=batch) + lines, name
        )

    sides = log_of("a", 40, 2.5, 16), log_of("b", 20, 1.5, 8)
    compared = cli("compare", *sides, "--device h100 --html", page := tmp_path / "a.html")
    changes = {each["name"]: each for each in compared["changes"]}
    assert (compared["outcome"], changes["step_time_s"]["judged"]) == ("worse", False)
    slowdowns = {each["name"]: each["slowdown"] for each in compared["waterfall"]}
    assert slowdowns.pop("warm-up") is None
    assert sum(filter(None, slowdowns.values())) == approx(0.2, abs=0.002)
    labels = re.findall('<span class="label">(.*?)<', page.read_text())
    assert "not measured" in labels and not {"step time", "warm-up"} & set(labels)
    assert 'class="figures loss"' in page.read_text()


@pytest.mark.parametrize(
    ("options", "name", "metric"),
    [
        ("--model llama-3-70b", "model", "mfu"),
        ("--tokens 262144", "batch", "mfu"),
        ("-n 16", "device", "mfu"),
        ("--model llama-3-70b --device b200", "model", "model_flops_per_s_per_device"),
    ],
)
def test_what_differs_is_named(options, name, metric, saved, cli):
    job = f"{CALC} --step-time 25 --device h100"
    compared = cli("compare", saved("a.json", job), saved("b.json", job, options))
    assert (statuses(compared)[name], compared["metric"]) == ("differs", metric)
    assert f"{name}-differs" in compared["codes"]


def test_logs_that_give_no_mfu_still_have_a_speed(cli, tmp_path):
    sides = (save(tmp_path, printed(fake_logs.nanogpt, [s] * 20), str(s)) for s in (2.5, 2))
    compared = cli("compare", *sides)
    assert (compared["metric"], compared["change"]) == ("step_time_s", approx(-0.2))
    assert (compared["outcome"], "log-incomplete" in compared["codes"]) == ("better", True)


def test_a_record_against_a_log_and_a_saved_report(cli, log, saved, tmp_path, fake_time):
    with flopsight.Meter(
        "llama-3-8b", tmp_path / "run", device="h100", seq_len=8192, num_devices=8
    ) as meter:
        for step_s in jittered(2, 5):
            fake_time.sleep(step_s)
            meter.step(tokens=fake_logs.TOKENS)
    compared = cli("compare", log("a", 2.5), tmp_path / "run", JOB, "--global-batch 16")
    assert compared["interval"][0] < 0.25 < compared["interval"][1] < 0.27
    printed_by_run = save(
        tmp_path, "loss 2.1\n" + json.dumps({"mfu": None} | meter.report().to_dict()), "out"
    )
    for report in (saved("b.json", "report", tmp_path / "run"), printed_by_run, meter.report()):
        assert flopsight.compare(tmp_path / "a", report, device="h100").change == approx(
            compared["change"]
        )


def test_a_steps_wait_for_data_is_that_of_a_steady_step(cli, tmp_path, fake_time):
    """Warm-up waits for data too, and that is no part of a steady step."""

    def record(name, wait_s):
        with flopsight.Meter(None, tmp_path / name, peak_tflops=1) as meter:
            for work_s in [9, 5, *[1] * 10]:
                with meter.phase("data"):
                    fake_time.sleep(wait_s)
                fake_time.sleep(work_s)
                meter.step(flops=4e11)
        return tmp_path / name

    compared = cli("compare", record("a", 0.5), record("b", 0.1))
    parts = {
        part["name"]: (part["before_step_s"], part["after_step_s"])
        for part in compared["waterfall"]
    }
    assert parts["data"] == approx((0.5, 0.1))
    assert parts["model-arithmetic"] == approx((0.4, 0.4))


def test_a_cause_is_one_row_as_in_a_report(cli, tmp_path):
    def trace(name, norm_us):
        made = fake_traces.Trace()
        for n in range(4):
            start, norm_start = n * (600 + norm_us), n * (600 + norm_us) + 600
            made.step(start, norm_start + norm_us, n).mm(start, start + 400, start)
            made.kernel("vectorized_elementwise_kernel", start + 400, norm_start, start + 1)
            made.kernel("vectorized_layer_norm_kernel", norm_start, norm_start + norm_us, start + 2)
        return made.save(tmp_path, name)

    text = cli.text("compare", trace("a.json", 200), trace("b.json", 600), fake_traces.PEAK)
    assert re.search(r"memory-bound kernels +0.4 ms +0.8 ms +\+50.0%", text)


def test_traces_show_which_parts_moved(cli, log, tmp_path):
    def trace(name, exposed):
        made = fake_traces.Trace()
        for n in range(4):
            start = n * (400 + exposed)
            made.step(start, start + 400 + exposed, n).mm(start, start + 400, start)
            made.kernel(fake_traces.ALL_REDUCE, start + 400, start + 400 + exposed, start + 1)
        return made.save(tmp_path, name)

    compared = cli("compare", trace("a.json", 100), trace("b.json", 600), fake_traces.PEAK)
    first, *_, last = compared["waterfall"]
    moved = {
        "before": 0.2,
        "after": 0.6,
        "change": 0.4,
        "before_step_s": 1e-4,
        "after_step_s": 6e-4,
        "before_s": 4e-4,
        "after_s": 24e-4,
        # A step of 500 us gains another 500 us.
        "slowdown": 1,
    }
    assert first == approx({"name": "comm-all-reduce", "measured": True, **moved})
    assert (last["name"], last["change"], compared["interval"]) == (
        "model-arithmetic",
        approx(-0.1),
        approx([-0.5, -0.5]),
    )
    assert (
        "window-differs"
        in cli("compare", tmp_path / "a.json", log("log", 2.5), "--device h100")["codes"]
    )


def test_markdown_keeps_a_users_words_as_words(log, cli):
    name = "<b>@team|*x*[a](b)#1"
    shown = cli.text("compare", log("a", 2.5), log(name, 2.75), "--device h100 --markdown")
    assert shown.startswith(
        "**Worse: MFU (Model FLOPS Utilization, exact FLOP count) went from 34."
    )
    assert "\\<b\\>@\u200bteam\\|\\*x\\*\\[a\\](b)\\#\u200b1" in shown
    assert "| --- | ---: | ---: | ---: | ---: |" in shown
    assert "█" not in cli.text("report", log("a", 2.5), "--device h100 --markdown")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"schema": 2, "mfu": 0.3}', "newer flopsight"),
        ('{"schema": 1, "devices": []}', "is not a report"),
        ('{"schema": 1, "mfu": "high", "convention": null}', "is not a report"),
        ('{"schema": 1, "mfu": 0.3', "not valid JSON"),
    ],
)
def test_a_saved_report_that_cannot_be_read(content, cause, cli, tmp_path):
    path = save(tmp_path, content, "saved.json")
    assert cause in cli.error("compare", path, path)


def test_a_gate_does_not_pass_a_loss_that_noise_could_hide(cli, tmp_path):
    sides = {"a": [1, 9, 1, 9, 2, 8] * 2, "b": [2, 19, 1, 1, 20, 1, 1, 1, 22, 1, 21, 1]}
    paths = [
        save(tmp_path, megatron_header() + printed(megatron, [2 * s for s in t]), n)
        for n, t in sides.items()
    ]
    assert cli("compare", *paths, "--device h100")["outcome"] == "unknown"
    assert "cannot judge" in cli.error("compare", *paths, "--device h100 --max-regression 2%")


def test_a_finding_of_both_sides_comes_once():
    def stall(message):
        return Code.STALL.warning(message, "Look at the log.")

    few = Code.FEW_STEPS.warning("Few.", "Record more.")
    alone = Code.PADDING.warning("Padded.", "Pack.")
    merged = findings_of_sides([stall("Long."), few], [few, alone, stall("Short.")])
    assert [each.message for each in merged] == [
        "Before: Long. After: Short.",
        "Both: Few.",
        "After: Padded.",
    ]
