"""Jobs that share an `out` folder never write to each other's runs."""

import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from support.launching import PYTHON, TRAINING, finish, python, start
from support.metering import metered

import flopsight
from flopsight.core.process_id import this_process
from flopsight.sources.record import locks

OUT = Path("flopsight-runs")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def wait_for(name):
    deadline = time.monotonic() + 100
    while not Path(name).exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def another_job(**options):
    """Three steps in this process. Returns the codes of their findings."""
    with flopsight.Meter(None, OUT, peak_tflops=1, **options) as meter:
        for _ in range(3):
            meter.step(flops=1)
    return [finding.code for finding in meter.report().findings]


def records():
    return sorted(str(path.relative_to(OUT).with_suffix("")) for path in OUT.glob("*/*.jsonl"))


def test_a_second_model_and_a_later_process_continue_their_own_run():
    first = python("train(8, 4); tell('trained'); wait_for('go'); train(16, 5)")
    between = "touch idle; until [ -e go-on ]; do sleep 0.05; done"
    script = f"{shlex.join(first)}; {between}; {shlex.join(python('train(16, 6)'))}"
    launcher = start("--", "sh", "-c", script)
    wait_for(OUT / "run-0001/attempt-1.rank-0.jsonl")
    wait_for("trained")
    another_job()
    Path("go").touch()
    wait_for("idle")
    # No process of the command is training now, and its run is still not free.
    with flopsight.Meter(None, OUT / "run-0001", resume=True) as meter:
        meter.step(flops=1)
    Path("go-on").touch()
    report = finish(launcher)
    assert (report["total_steps"], report["attempts"]) == (15, 2)
    assert "run-in-use" in [finding.code for finding in meter.report().findings]
    assert records()[2:] == ["run-0002/attempt-1.rank-0", "run-0003/attempt-1.rank-0"]


def test_a_run_is_in_use_before_its_launcher_has_noticed_it():
    first = python("tell('up'); wait_for('go'); train(8, 4)")
    launcher = start("--", "sh", "-c", f"{shlex.join(first)}; touch idle")
    wait_for("up")
    launcher.send_signal(signal.SIGSTOP)
    try:
        Path("go").touch()
        wait_for("idle")
        codes = another_job(resume=True)
    finally:
        launcher.send_signal(signal.SIGCONT)
    assert "run-in-use" in codes
    assert finish(launcher)["total_steps"] == 4
    assert {path.name for path in (OUT / "run-0001").glob(".*")} == {".lock"}


@pytest.mark.parametrize(
    ("launcher", "age_s", "is_in_use"),
    [("running", 0, True), ("killed", 0, False), ("elsewhere", 0, True), ("elsewhere", 60, False)],
)
def test_a_reservation_ends_with_its_launcher(launcher, age_s, is_in_use, tmp_path):
    process = this_process()
    if launcher == "killed":
        with subprocess.Popen(["true"]) as ended:
            process = process._replace(pid=ended.pid)
    elif launcher == "elsewhere":
        process = process._replace(space="another machine")
    locks.reserve(tmp_path, process)
    for path in tmp_path.iterdir():
        os.utime(path, (time.time() - age_s,) * 2)
    assert locks.hold(tmp_path, only_if_free=True) != is_in_use
    locks.release(tmp_path)


def test_a_torchrun_restart_continues_its_own_run():
    Path("job.py").write_text(
        TRAINING
        + """
restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
torch.distributed.init_process_group(
    "gloo", f"file://{os.getcwd()}/store-{restarts}", rank=int(os.environ["RANK"]), world_size=2
)
train(8, 5)
torch.distributed.barrier()
if restarts == "0":
    wait_for("go")
    sys.exit(1)
"""
    )
    torchrun = "-m torch.distributed.run --standalone --nproc-per-node 2 --max-restarts 1"
    launcher = start("--", PYTHON, *torchrun.split(), "job.py")
    wait_for(OUT / "run-0001/attempt-1.rank-0.jsonl")
    wait_for(OUT / "run-0001/attempt-1.rank-1.jsonl")
    another_job()
    Path("go").touch()
    assert finish(launcher)["attempts"] == 2
    ours = [f"run-0001/attempt-{attempt}.rank-{rank}" for attempt in (1, 2) for rank in (0, 1)]
    assert records() == [*ours, "run-0002/attempt-1.rank-0"]


def test_a_restart_before_the_first_record_takes_no_other_run():
    another_job()
    report = finish(start("--", "env", "TORCHELASTIC_RESTART_COUNT=1", *python("train(8, 5)")))
    assert (report["total_steps"], report["attempts"]) == (5, 1)


@pytest.mark.parametrize("overlap", [True, False])
def test_of_two_jobs_that_resume_together_one_gets_the_run(overlap):
    another_job()
    first_code = "wait_for('up'); train(8, 5)" + ("; wait_for('done')" if overlap else "")
    first = start("--resume", "--", *python(first_code))
    second = start("--resume", "--", *python("tell('up'); wait_for('go'); train(8, 7)"))
    if overlap:
        wait_for(OUT / "run-0001/attempt-2.rank-0.jsonl")
    else:
        first.wait(100)
    Path("go").touch()
    late = finish(second)
    Path("done").touch()
    assert finish(first)["total_steps"] == 3 + 5
    assert (late["total_steps"], "run-in-use" in late["codes"]) == (7, True)


def test_a_run_is_in_use_until_its_job_dies():
    code = f"""
import flopsight, sys
meter = flopsight.Meter(None, "{OUT}")
meter.step(flops=1)
meter.report()
print(flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([PYTHON, "-c", code], **pipes) as job:
        job.stdout.readline()
        assert "run-in-use" in another_job(resume=True)
        job.kill()
    with flopsight.Meter(None, OUT / "run-0001", resume=True):
        pass
    assert records()[:2] == ["run-0001/attempt-1.rank-0", "run-0001/attempt-2.rank-0"]


def test_ranks_whose_group_forms_after_their_meters_still_resume():
    another_job()
    code = f"""
import os, sys, torch, flopsight
meter = flopsight.Meter(None, "{OUT}", resume=True)
meter.report()
store = f"file://{{os.getcwd()}}/store"
torch.distributed.init_process_group("gloo", store, rank=int(sys.argv[1]), world_size=2)
meter.step(flops=1)
meter.close()
torch.distributed.barrier()
"""
    ranks = [subprocess.Popen([PYTHON, "-c", code, rank]) for rank in "01"]
    assert [rank.wait(100) for rank in ranks] == [0, 0]
    assert records()[1:] == ["run-0001/attempt-2.rank-0", "run-0001/attempt-2.rank-1"]


def test_a_job_with_no_launcher_continues_its_own_run():
    def train(width):
        model = torch.nn.Linear(width, width)
        for _ in range(5):
            model(torch.ones(4, width)).sum().backward()

    with metered(OUT) as job:
        train(8)
        job.meter.report()
        another_job()
        train(16)
    assert (job.report.total_steps, job.report.attempts) == (10, 1)
    assert records()[1:] == ["run-0002/attempt-1.rank-0"]
