"""`flopsight run` on real processes."""

import fcntl
import json
import os
import pty
import runpy
import signal
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support import tiny

import flopsight

TRAIN = str(Path(__file__).parents[1] / "jobs/train.py")
PYTHON = sys.executable
RUN = [PYTHON, "-m", "flopsight", "run", "--peak-tflops", "1"]
FLOPS = 16 * tiny.exact(5, 9)
# It has no optimizer, since torch.optim takes seconds to import.
SMALL = """
import time, torch
model = torch.nn.Linear(8, 8)
for _ in range(12):
    model(torch.ones(4, 8)).sum().backward()
    time.sleep(0.05)
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*words, **options):
    return subprocess.run([*RUN, *words], capture_output=True, text=True, timeout=240, **options)


def totals(report):
    return report.total_steps, report.total_tokens, report.total_model_flops


@pytest.fixture
def plain_output(capsys, monkeypatch):
    """What the job prints with no meter. It runs in this process, which has its imports already."""

    def printed(*flags):
        monkeypatch.setattr(sys, "argv", [TRAIN, *flags])
        monkeypatch.setattr(sys, "path", list(sys.path))
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        runpy.run_path(TRAIN, run_name="__main__")
        return capsys.readouterr().out

    return printed


def test_a_compiled_script_with_workers_is_measured_and_unchanged(plain_output):
    done = run("--", PYTHON, TRAIN, "--compile", "--workers")
    assert (done.returncode, done.stdout) == (0, plain_output("--compile"))
    assert "exact FLOP count" in done.stderr
    report = flopsight.report("flopsight-runs")
    assert (*totals(report), report.attempts) == (8, 16 * 14, FLOPS, 1)
    assert {"start-up", "compilation"} <= {part.name for part in report.lost_time}


def test_an_eager_script_under_accelerate_is_measured_and_unchanged(plain_output):
    accelerate = ["accelerate.commands.launch", "--cpu", TRAIN, "--accelerate", "--workers"]
    done = run("--", PYTHON, "-m", *accelerate)
    assert (done.returncode, done.stdout) == (0, plain_output())
    report = flopsight.report("flopsight-runs")
    assert (*totals(report), report.attempts, report.world_size) == (8, 16 * 14, FLOPS, 1, 1)
    lost = {part.name for part in report.lost_time}
    assert ("start-up" in lost, "compilation" in lost) == (True, False)
    assert "same-batch" not in tiny.codes(report)


def test_torchrun():
    torchrun = ["torch.distributed.run", "--standalone", "--nproc-per-node", "2", TRAIN]
    done = run("--json", "--", PYTHON, "-m", *torchrun)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert (report["world_size"], report["missing_ranks"]) == (2, [])
    assert (report["total_steps"], report["total_model_flops"]) == (8, 2 * FLOPS)
    assert "same-batch" in [finding["code"] for finding in report["findings"]]


def test_a_crash_and_a_resumed_run():
    crashed = run("--out", "o", "--", PYTHON, "-c", SMALL + "raise RuntimeError('its own')")
    assert crashed.returncode == 1
    assert "RuntimeError: its own" in crashed.stderr
    finished = flopsight.run([PYTHON, "-c", SMALL], out="o", resume=True, peak_tflops=1, profile=1)
    report = finished.report
    assert (finished.returncode, report.attempts, report.total_steps) == (0, 2, 24)
    assert report.total_model_flops == 24 * 4 * 4 * 64
    assert "restart" in [part.name for part in report.lost_time]
    assert [Path(path).name for path in report.profiles] == ["attempt-2.rank-0.pt.trace.json.gz"]


def test_status_and_streams_pass_through(monkeypatch):
    # Here the job has no sitecustomize, not even the tests' own.
    monkeypatch.setenv("PYTHONPATH", str(Path(flopsight.__file__).parents[1]))
    code = "import sys; print(input()); print('e', file=sys.stderr); sys.exit(7)"
    done = run("--", PYTHON, "-c", code, "--json", input="hello\n")
    assert (done.returncode, done.stdout, done.stderr) == (7, "hello\n", "e\n")
    assert run("--", "sh", "-c", "kill -KILL $$").returncode == -signal.SIGKILL
    assert "no torch model was trained" in run("--", "true").stderr
    missing = run("--", "no-such-program")
    assert (missing.returncode, missing.stderr.count("\n")) == (127, 1)
    assert not Path("flopsight-runs").exists()


def test_the_users_sitecustomize_and_path_are_kept(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')\nMARK = 1\n")
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    code = "import sys, sitecustomize; print(sitecustomize.MARK, sys.path, 'torch' in sys.modules)"
    plain = subprocess.run([PYTHON, "-c", code], capture_output=True, text=True, env=env)
    # The launcher is a Python process too.
    assert run("--", PYTHON, "-c", code, env=env).stdout == "mine\n" + plain.stdout


def test_a_folder_that_cannot_be_written_stops_nothing():
    Path("file").touch()
    done = run("--out", "file/runs", "--", PYTHON, "-c", SMALL)
    assert done.returncode == 0
    assert "cannot write to file/runs" in done.stderr
    assert "flopsight: step " in done.stderr
    assert "exact FLOP count" in done.stderr


def test_the_live_line_keeps_the_last_row_of_a_terminal():
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    env = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen([*RUN, "--", PYTHON, "-c", SMALL], stderr=theirs, env=env):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert shown.index(b"\033[1;23r") < shown.index(b"flopsight: step ") < shown.index(b"\033[r")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--device h1000", "h100"),
        ("--tp two", "--tp"),
        ("--model no/such/config.json", "config.json"),
        ("--profile 5000", "limit"),
        ("--prometheus metrics", "--prometheus"),
        ("--device a100 --dtype fp8", "fp8"),
    ],
)
def test_a_bad_option_is_refused_before_the_job_starts(cli, options, cause):
    assert cause in cli.error("run", options, "-- touch started")
    assert not Path("started").exists()
