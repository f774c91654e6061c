"""Closed, full and broken streams, and a cleared temporary folder, change nothing for the job."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from support.launching import PYTHON, RUN, finish, python, start

import flopsight

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux")

NOTE_DESCRIPTORS = """
import os
found = [os.path.exists(f"/proc/self/fd/{n}") and os.fstat(n).st_rdev for n in range(3)]
with open("descriptors", "w") as file:
    file.write(str(found))
"""
# The meter warns inside the job's process, which a broken pipe would now kill.
WARNING = """
import signal
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
from flopsight import Meter
Meter(None, tp="two")
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def redirected(redirection, *command):
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh", *command]
    return subprocess.run(shell, capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize(
    "redirection", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-", ">/dev/full", "2>/dev/full"]
)
def test_the_job_has_the_same_descriptors_and_status(redirection):
    job = [PYTHON, "-c", NOTE_DESCRIPTORS]
    redirected(redirection, *job)
    plain = Path("descriptors").rename("plain").read_text()
    done = redirected(redirection, *RUN, "--json", "--", *job)
    assert (done.returncode, Path("descriptors").read_text()) == (0, plain)
    assert "flopsight:" not in done.stdout


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_the_launchers_own_errors_keep_their_status(redirection):
    assert redirected(redirection, *RUN, "--", "no-such-program").returncode == 127
    refused = redirected(redirection, *RUN, "--tp", "two", "--", "true")
    assert (refused.returncode, refused.stdout) == (2, "")


@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", ">/dev/full 2>/dev/full"])
def test_the_record_is_whole_and_is_none_of_the_jobs_streams(redirection):
    job = python("train(8, 9); time.sleep(0.5)" + WARNING + NOTE_DESCRIPTORS)
    assert redirected(redirection, *RUN, "--profile", "1", "--", *job).returncode == 0
    if "&-" in redirection:
        assert Path("descriptors").read_text() == "[False, False, False]"
    report = flopsight.report("flopsight-runs")
    assert (report.total_steps, len(report.profiles)) == (9, 1)
    assert "record-damaged" not in [finding.code for finding in report.findings]


@pytest.mark.parametrize("opened", [".jsonl", ".lock"])
@pytest.mark.parametrize("number", [0, 2])
def test_a_descriptor_that_the_job_frees_at_the_last_moment_stays_free(opened, number):
    # The job has a file of its own on a closed stream's number, as it does during any import,
    # and closes it just as the record's thread opens a file.
    code = f"""
held = [os.open(os.devnull, os.O_RDONLY)]

def close_just_before(event, arguments):
    if event == "open" and str(arguments[0]).endswith({opened!r}) and held:
        os.close(held.pop())

sys.addaudithook(close_just_before)
train(8, 9)
while held or not os.path.exists("flopsight-runs/run-0001/.lock"):
    time.sleep(0.02)
time.sleep(0.2)
sys.exit(os.path.exists("/proc/self/fd/{number}"))
"""
    assert redirected(f"{number}>&-", *RUN, "--", *python(code)).returncode == 0
    assert flopsight.report("flopsight-runs").total_steps == 9


@pytest.mark.parametrize("state", ["broken", "full"])
def test_a_pipe_that_takes_nothing_neither_kills_nor_stalls_the_job(state):
    reader, writer = os.pipe()
    if state == "broken":
        os.close(reader)
    else:
        os.set_blocking(writer, False)
        with suppress(BlockingIOError):
            while True:
                os.write(writer, bytes(4096))
        os.set_blocking(writer, True)
    flags = ["--json"] if state == "broken" else []
    command = [*RUN, *flags, "--", PYTHON, "-c", WARNING + "raise SystemExit(7)"]
    assert subprocess.run(command, stdout=writer, stderr=writer, timeout=60).returncode == 7
    os.close(writer)
    if state == "full":
        os.close(reader)


def test_a_warning_still_reaches_a_healthy_stream_and_obeys_filters():
    assert "RuntimeWarning: flopsight: " in redirected("", PYTHON, "-c", WARNING).stderr
    assert redirected("", PYTHON, "-W", "ignore", "-c", WARNING).stderr == ""


def test_clearing_the_temporary_folder_loses_nothing(tmp_path):
    code = """
import shutil, tempfile
model = torch.nn.Linear(8, 8)
for _ in range(9):
    shutil.rmtree(os.environ["TMPDIR"], ignore_errors=True)
    model(torch.ones(4, 8)).sum().backward()
sys.exit(7)
"""
    (scratch := tmp_path / "scratch").mkdir()
    env = {**os.environ, "TMPDIR": str(scratch)}
    report = finish(start("--profile", "2", "--", *python(code), env=env), status=7)
    assert (report["total_steps"], len(report["profiles"])) == (9, 1)
    assert os.listdir("flopsight-runs") == ["run-0001"]


def test_the_job_starts_before_the_report_is_imported():
    done = redirected("", PYTHON, "-X", "importtime", *RUN[1:], "--", "true")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "flopsight.integrations.process" in imported
    assert not {"flopsight.api.report", "numpy", "rich", "torch"} & imported
