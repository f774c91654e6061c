"""What real jobs do to their logs: ranks, restarts, pauses, damage and size."""

import gzip
import random
import subprocess
import sys

import pytest
from pytest import approx
from support import fake_logs, fake_traces
from support.fake_logs import JOB, megatron, megatron_header, mfu, printed, save, steps

import flopsight
from flopsight.sources import text_blocks
from flopsight.sources.logs import steady

CLEAN = megatron_header() + printed(megatron)
FIGURES = ("mfu", "sustained_mfu", "total_steps", "steady_steps", "wall_time_s", "attempts")


@pytest.fixture
def report(cli, tmp_path):
    def of(content, *options):
        found = cli("report", save(tmp_path, content), *options or ["--device h100"])
        return found | {"lost": {part["name"]: part["seconds"] for part in found["lost_time"]}}

    return of


def figures(report):
    return [report[name] for name in FIGURES]


def test_warm_up_is_out_of_mfu_and_in_sustained_mfu(report):
    found = report(CLEAN)
    assert figures(found) == approx([mfu(2.5), mfu(129 / 40), 40, 38, 129, 1])
    assert found["lost"] == approx({"warm-up": 29})
    assert found["total_model_flops"] == approx(40 * fake_logs.TOKENS * fake_logs.EXACT)


def test_time_between_steps_is_named_by_what_was_printed(report):
    lines = [megatron(*each) for each in steps([2.5] * 40, pauses={11: 60, 21: 30, 31: 10})]
    lines[10] = "  successfully saved; saving checkpoint at iteration 10\n" + lines[10]
    lines[20] = " validation loss at iteration 20 | lm loss value: 7.4 |\n" + lines[20]
    found = report(megatron_header() + "".join(lines))
    assert found["lost"] == approx({"checkpoint": 60, "evaluation": 30, "between-steps": 10})
    assert (found["mfu"], found["sustained_mfu"]) == approx((mfu(2.5), mfu(2.5) / 2))
    assert fake_traces.micros(found)["checkpoint"] == approx(60e6)
    assert fake_traces.first_fix(found) == "checkpoint-time"


@pytest.mark.parametrize(
    ("times", "step_s", "lost"),
    [
        ([2.5] * 20 + [52.5] + [2.5] * 19, 2.5, {"stall": 50}),
        # Slow steps that come often, or last, are how the job runs.
        ([2.5] + [2, 2, 2, 4] * 10, 2.5, {}),
        ([2] * 25 + [4] * 8, 2.5, {}),
    ],
)
def test_a_rare_slow_step_is_a_stall(times, step_s, lost, report):
    found = report(megatron_header() + printed(megatron, times))
    assert (found["step_time_s"], found["lost"]) == (approx(step_s), approx(lost))


def test_a_batch_that_ramps_up_is_summed(report):
    lines = (
        megatron(n, 0.15625 * batch, n * 9, batch=batch)
        for n, batch in enumerate([4] * 9 + [8] * 9 + [16] * 9, 1)
    )
    found = report(megatron_header() + "".join(lines))
    assert found["mfu"] == approx(mfu(2.5), rel=1e-4)
    assert found["total_tokens"] == 9 * 28 * 8192


def _late_ranks(content):
    """Three ranks print each step, and one of them a step late."""
    head, lines = content.splitlines(True)[:-40], content.splitlines(True)[-40:]
    mixed = (
        f"0: {now}1: {now}2: {late}" for now, late in zip(lines, lines[:1] + lines, strict=False)
    )
    return "".join([*head, *mixed])


CHANGES = {
    "ranks": _late_ranks,
    "one file for each rank": lambda t: t + "".join(t.splitlines(True)[-40:]),
    "prefix": lambda t: "".join(
        f"\x1b[36m(pretraining, pid=4112)\x1b[0m {line}" for line in t.splitlines(True)
    ),
    "pasted": lambda t: t.replace(": ", ":\xa0"),
    "crlf": lambda t: t.replace("\n", "\r\n"),
    "bars": lambda t: t.replace("\n", "\n\r 40%|██  | 4/10 [00:02<00:03]\r"),
    "gzip": lambda t: gzip.compress(t.encode()),
    "bom": lambda t: "\ufeff" + t.rstrip(),
    "killed": lambda t: t + megatron(41, 2.5, 131.5)[:112],
    "binary": lambda t: (
        t[:5000].rpartition("\n")[0].encode()
        + random.Random(0).randbytes(3 * 2**20)
        + b"\n"
        + t[len(t[:5000].rpartition("\n")[0]) :].encode()
    ),
    "huge line": lambda t: "elapsed time per iteration 1" * 200_000 + "\n" + t,
    "deepspeed too": lambda t: fake_logs.deepspeed(1, 1, 1) * 3 + t + fake_logs.deepspeed(2, 1, 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_same_log_in_another_dress(change, report):
    assert figures(report(CHANGES[change](CLEAN))) == approx(figures(report(CLEAN)))


@pytest.mark.parametrize("seed", range(8))
def test_no_figure_depends_on_where_blocks_end(seed, report, monkeypatch):
    draw = random.Random(seed)
    times = [round(draw.uniform(2.45, 2.55), 4) for _ in range(draw.randrange(300, 600))]
    lines = [megatron(*each) for each in steps(times, pauses={200: 77})]
    lines[199] = "saving checkpoint at iteration 199\n" + lines[199]
    monkeypatch.setattr(text_blocks, "BLOCK", draw.randrange(500, 5000))
    monkeypatch.setattr(text_blocks, "_PIECE", draw.randrange(50, 500))
    monkeypatch.setattr(steady, "_CHUNK", draw.randrange(30, 60))
    found = report(megatron_header() + "".join(lines))
    assert (found["total_steps"], found["attempts"]) == (len(times), 1)
    assert found["step_time_s"] == approx(sum(times[1:]) / len(times[1:]))
    assert (found["wall_time_s"], found["lost"]["checkpoint"]) == approx((sum(times) + 77, 77))


@pytest.mark.parametrize("header", ["", megatron_header()])
def test_a_restart_loses_its_gap_and_the_steps_that_it_does_again(header, report):
    again = printed(megatron, [30] + [2.5] * 29, first=31, at=129 + 300)
    found = report(CLEAN + header + again)
    assert figures(found) == approx([mfu(2.5), mfu(531.5 / 60), 60, 67, 531.5, 2])
    assert found["lost"] == approx({"warm-up": 56.5, "restart": 300 + 25})


def test_a_restart_with_no_timestamps(report):
    content = printed(fake_logs.nanogpt) + printed(fake_logs.nanogpt, [30] + [2.5] * 29, first=31)
    found = report(content, JOB, "--global-batch 16")
    assert figures(found) == [approx(mfu(2.5)), None, 60, 67, None, 2]


@pytest.mark.parametrize(("header", "step_s"), [({"fp8": "hybrid"}, 2.5), ({}, 2)])
def test_another_job_in_the_same_file_is_not_mixed_in(header, step_s, report):
    content = CLEAN + megatron_header(**header) + printed(megatron, [step_s] * 9, at=999)
    latest = report(content)
    assert (latest["total_steps"], latest["step_time_s"]) == (9, approx(step_s))
    assert "latest-run" in latest["codes"]
    assert figures(report(content, "--device h100 --run 1")) == figures(report(CLEAN))


def test_several_files_and_a_pipe_are_one_log(cli, tmp_path):
    files = save(tmp_path, printed(megatron), "rank7.log"), save(tmp_path, megatron_header())
    assert cli("report", *files, "--device h100")["mfu"] == approx(mfu(2.5))
    command = [sys.executable, "-m", "flopsight", "report", "-", "--device", "h100"]
    piped = subprocess.run(command, input=gzip.compress(CLEAN.encode()), capture_output=True)
    assert piped.stdout.startswith(f"MFU {mfu(2.5):.1%} (".encode())


def test_a_gzip_that_is_cut_off_gives_what_it_holds(report):
    packed = gzip.compress((megatron_header() + printed(megatron, [2.5] * 3000)).encode())
    found = report(packed[: len(packed) // 2])
    assert (found["mfu"], "log-damaged" in found["codes"]) == (approx(mfu(2.5)), True)


def test_timestamps_that_cannot_be_true_give_no_sustained_mfu(report):
    found = report(megatron_header() + "".join(megatron(n, 2.5, n / 100) for n in range(1, 20)))
    assert (found["sustained_mfu"], "clock-mismatch" in found["codes"]) == (None, True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("hello\nworld\n", "no step line"),
        (random.Random(0).randbytes(5000), "is binary"),
        (megatron_header(), "no step line"),
        ('{"log_history": [{"loss": 1', "not a complete trainer_state.json"),
        ("".join(fake_logs.nanogpt(n % 5 * 9 + 1, 1, 0) for n in range(12_000)), "2,000 times"),
        ("".join(megatron_header(seed=n) + printed(megatron, [2.5]) for n in range(2100)), "2,000"),
    ],
    ids=range(7),
)
def test_what_is_no_log_is_refused_with_the_cause(content, cause, cli, tmp_path):
    assert cause in cli.error("report", save(tmp_path, content), JOB)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(40))
def test_a_mangled_log_gives_a_report_or_a_message(seed, tmp_path):
    draw = random.Random(seed)
    line = draw.choice(
        [
            megatron,
            fake_logs.torchtitan,
            fake_logs.trainer,
            fake_logs.modded,
            fake_logs.deepspeed,
            fake_logs.maxtext,
            fake_logs.trainer_bar,
        ]
    )
    content = list(megatron_header() + printed(line, [2.5] * draw.randrange(1, 9)))
    for _ in range(draw.randrange(60)):
        at = draw.randrange(len(content))
        content[at] = draw.choice(["", "0", "0", "9" * 9, "e99", ".", "-", "\n", "nan"])
    try:
        found = flopsight.report(
            save(tmp_path, "".join(content)),
            params="8B",
            seq_len=8192,
            device="h100",
            num_devices=8,
            global_batch=16,
        )
    except flopsight.InputError:
        return
    assert found.mfu > 0
    assert "nan" not in str(found).replace("nanogpt", "")


def test_a_record_gains_what_its_log_reported(cli, tmp_path, fake_time):
    with flopsight.Meter(
        "llama-3-8b", tmp_path / "run", device="h100", seq_len=8192, num_devices=8
    ) as meter:
        for _ in range(12):
            fake_time.sleep(2.5)
            meter.step(tokens=fake_logs.TOKENS)
    found = cli("report", tmp_path / "run", save(tmp_path, printed(fake_logs.torchtitan)))
    assert (found["mfu"], found["reported_convention"]) == (approx(mfu(2.5)), "torchtitan")
    assert found["reported_mfu"] == approx(mfu(2.5, fake_logs.TORCHTITAN), abs=1e-4)


def test_a_trace_shows_the_inside_of_a_logs_steps(cli, tmp_path):
    trace = (
        fake_traces.Trace(0, 8)
        .step(0, 2.5e6)
        .mm(0, 2e6, 0)
        .kernel(fake_traces.ALL_REDUCE, 2e6, 2.5e6)
    )
    log = save(tmp_path, printed(megatron, [2.5] * 20))
    found = cli("report", log, trace.save(tmp_path), "--model llama-3-8b --seq-len 8k")
    assert fake_traces.micros(found)["comm-all-reduce"] == approx(20 * 0.5e6)
    assert found["waterfall"][-1]["share"] == approx(mfu(2.5))


def test_a_slowdown_that_lasts_is_no_stall(report):
    found = report(megatron_header() + printed(megatron, [30] + [2.5] * 90 + [5] * 10))
    assert found["mfu"] == approx(mfu(2.75))


def test_a_job_whose_work_changes_midway_is_named(report):
    lines = (
        megatron(*each, fake_logs.MEGATRON / (1 + (each[0] > 20))) for each in steps([2.5] * 40)
    )
    assert "job-changed" in report(megatron_header() + "".join(lines))["codes"]
