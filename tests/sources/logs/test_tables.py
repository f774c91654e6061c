"""Exports of one run, whose steady steps take 2.5 s, as trackers and spreadsheets save them."""

import json
from datetime import timedelta

import pytest
from pytest import approx
from support import fake_logs
from support.fake_logs import JOB, TOKENS, mfu, save

STEPS = list(fake_logs.steps([30, *[2.5] * 39]))
RATE = TOKENS / 2.5
EPOCH = 1_741_132_740


def table(header, row, delimiter=",", rows=STEPS):
    return "\n".join([header, *(delimiter.join(map(str, row(*each))) for each in rows)]) + "\n"


def dated(form):
    when = lambda at: format(fake_logs.BEGAN + timedelta(seconds=at), form)  # noqa: E731
    return table("Date;Step;Tokens/s", lambda n, s, at: (when(at), n, round(TOKENS / s)), ";")


def lines(row):
    return "".join(json.dumps(each) + "\n" for step in STEPS for each in row(*step))


TABLES = {
    "plain": table("step,step_time", lambda n, s, at: (n, s)),
    "tsv in ms": table("Iteration\tStep Time (ms)", lambda n, s, at: (n, s * 1000), "\t"),
    "no steps": table("loss,Tokens per second", lambda n, s, at: (2.1, TOKENS / s)),
    "title": "Run 7, H100\n\n,,\n"
    + table("STEP,Step Time", lambda n, s, at: (n, s)).replace("\n", "\r\n,\r\n"),
    "decimal comma": table(
        "step;step time",
        lambda n, s, at: (n, f"{s:.3f}".replace(".", ",").rstrip("0").rstrip(",")),
        ";",
    ),
    "european": table(
        "step;tokens/s",
        lambda n, s, at: (n, f"{TOKENS / s:_.2f}".replace(".", ",").replace("_", ".")),
        ";",
    ),
    "thousands": table("step,tok/s", lambda n, s, at: (n, f'"{TOKENS / s:,.0f}"')),
    "units": table("step,step time", lambda n, s, at: (n, f"{s * 1000} ms")),
    "newest first": table("step,step_time", lambda n, s, at: (n, s), rows=STEPS[::-1]),
    "total": table("step,step_time", lambda n, s, at: (n, s))
    + "Total,127.5\nExported by the lab\n",
    "gaps": table("step,step_time,eval/step_time", lambda n, s, at: (n, "N/A" if n == 7 else s, 9)),
    "per device": table(
        "_step,throughput(tps),mfu(%)", lambda n, s, at: (n, TOKENS / s / 8, 38.36)
    ),
    "running total": table("elapsed,tokens", lambda n, s, at: (at, n * TOKENS)),
    "clock": table("step,Runtime,tokens", lambda n, s, at: (n, timedelta(seconds=at), TOKENS)),
    "mean rate": table(
        "Step,train/num_input_tokens_seen,train/train_tokens_per_second",
        lambda n, s, at: (n, n * TOKENS, n * TOKENS / at),
    ),
    "wandb": table(
        '"Step","a-1 - iteration-time","a-1 - iteration-time__MIN","a-1 - _step"',
        lambda n, s, at: (f'"{n}"', f'"{s}"', '"1"', f'"{n}"'),
    ),
    "tensorboard": table("Wall time,Step,Value", lambda n, s, at: (EPOCH + at, n, 7.1)),
    "mlflow": "key,value,step,timestamp\n"
    + "".join(
        f"{key},{s if key != 'loss' else 7},{n},{round((EPOCH + at) * 1000)}\n"
        for key in ("loss", "step_time")
        for n, s, at in STEPS
    ),
    "serial dates": table(
        "timestamp,step,step_time", lambda n, s, at: (45720.9 + at / 86400, n, s)
    ),
    "iso": dated("%Y-%m-%dT%H:%M:%S.%fZ"),
    "german dates": dated("%d.%m.%Y %H:%M:%S"),
    "american dates": dated("%m/%d/%Y %I:%M:%S %p"),
    "jsonl": lines(
        lambda n, s, at: [{"_step": n, "_timestamp": EPOCH + at, "perf": {"step_time": s}}]
    ),
    "jsonl in parts": lines(
        lambda n, s, at: [{"step": n, "loss": 2}, {"step": n, "samples_per_sec": 16 / s}]
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_every_export_gives_the_same_mfu(name, cli, tmp_path):
    report = cli("report", save(tmp_path, TABLES[name], "export.csv"), JOB, "--global-batch 16")
    assert (report["mfu"], report["step_time_s"]) == approx((mfu(2.5), 2.5), rel=1e-4)
    if "dates" in name or name in ("iso", "jsonl", "mlflow", "clock"):
        assert report["sustained_mfu"] == approx(mfu(127.5 / 40), rel=0.01)


@pytest.mark.parametrize("share", ["38.36", "0.3836", "38.36%"])
def test_a_reported_mfu_in_any_unit(share, cli, tmp_path):
    content = table("step,step_time,MFU", lambda n, s, at: (n, s, share))
    report = cli("report", save(tmp_path, content), JOB, "--tokens", TOKENS)
    assert (report["reported_mfu"], report["reported_convention"]) == (approx(0.3836), "unmasked")


def test_other_columns_are_named_by_the_user_or_by_tensorboards_file(cli, tmp_path):
    content = table("Wall time,Step,Value", lambda n, s, at: (EPOCH + 2 * at, n, TOKENS / s))
    path = save(tmp_path, content, "speed.csv")
    assert "'Value' are not read" in cli.error("report", path, JOB)
    assert cli("report", path, JOB, "--columns tokens_per_s=value")["mfu"] == approx(mfu(2.5))
    named = save(tmp_path, content, "run-a-tag-perf_tokens_per_sec.csv")
    assert cli("report", named, JOB)["mfu"] == approx(mfu(2.5))


def test_one_of_several_runs_is_chosen(cli, tmp_path):
    path = save(tmp_path, table("Step,a - tok/s,b - tok/s", lambda n, s, at: (n, 1, RATE)))
    assert "several runs" in cli.error("report", path, JOB)
    assert cli("report", path, JOB, "--columns tokens_per_s=b-tok/s")["mfu"] == approx(mfu(2.5))


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (
            "step;tokens/s\n1;6,785\n2;6,790\n",
            "",
            "line 2: '6,785' in the column 'tokens/s' is ambiguous",
        ),
        (
            "step,step_time\n1,2.5\n2,fast\n",
            "",
            "line 3: 'fast' in the column 'step_time' is not a number",
        ),
        ("step,step_time\n1,2.5\n2,2,5\n", "", "line 3: more cells"),
        ("step,throughput\n1,400\n2,401\n", "", "Its other columns are 'throughput'"),
        ("step,date\n1,01/02/2025\n2,05/03/2025\n", "", "day first or month first"),
        ("step,step_time\n1,2.5\n", "--columns step_time=t", "has no column 't'"),
        ("step,step_time\n1,2.5\n", "--columns speed=t", "Choose from step,"),
        ("step,step_time\n1,2.5\n", "--columns step_time", "ROLE=NAME"),
    ],
)
def test_a_table_that_is_unclear_says_where(content, options, cause, cli, tmp_path):
    assert cause in cli.error("report", save(tmp_path, content), JOB, "--global-batch 16", options)


def test_a_rate_alone_takes_its_step_time_from_coarse_timestamps(cli, tmp_path):
    report = cli("report", save(tmp_path, TABLES["german dates"]), JOB)
    assert (report["step_time_s"], report["sustained_mfu"]) == approx(
        (2.5, mfu(127.5 / 40)), rel=0.01
    )


def test_a_broken_line_of_json_is_named(cli, tmp_path):
    content = TABLES["jsonl"].replace('"_step": 7,', '"_step": 7')
    report = cli("report", save(tmp_path, content), JOB, "--global-batch 16")
    assert (report["mfu"], "log-damaged" in report["codes"]) == (approx(mfu(2.5)), True)


def test_a_trackers_own_step_and_a_summary_row_are_not_the_speed(cli, tmp_path):
    header = "_step,global_step,_runtime,train_tokens_per_second"
    content = table(header, lambda n, s, at: (3 * n, n, at, "")) + "121,40,128,7\n"
    report = cli("report", save(tmp_path, content), JOB, "--global-batch 16")
    assert report["mfu"] == approx(mfu(2.5))


def test_rows_of_several_runs_or_ranks_are_not_mixed(cli, tmp_path):
    second = table("", lambda n, s, at: ("b", n, 2 * s)).lstrip()
    path = save(tmp_path, table("run,step,step_time", lambda n, s, at: ("a", n, s)) + second)
    assert "--run" in cli.error("report", path, JOB, "--global-batch 16")
    assert cli("report", path, JOB, "--global-batch 16 --run 2")["mfu"] == approx(mfu(5))
    path = save(tmp_path, table("rank,step,tokens_per_s", lambda n, s, at: (n % 2, n // 2, 9000)))
    assert "device_tokens_per_s" in cli.error("report", path, JOB)
