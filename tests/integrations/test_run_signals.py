"""A signal to the launcher reaches the job once, and the launcher gives the job's status."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
from support.launching import PYTHON, RUN

NAMES = "HUP INT QUIT ILL TRAP ABRT BUS FPE USR1 SEGV USR2 ALRM TERM XCPU VTALRM PROF IO SYS"
NAMES += " PWR STKFLT RTMIN RTMAX"
ENDING = sorted(int(n) for name in NAMES.split() if (n := getattr(signal, f"SIG{name}", 0)))
# It prints each signal, and ends a moment after its input does.
COUNTING = f"""
import os, signal, sys, time
if "--own-group" in sys.argv:
    os.setpgid(0, 0)
for number in {ENDING}:
    signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
print("ready", flush=True)
sys.stdin.read()
time.sleep(0.8)
sys.exit(7)
"""


def with_default_signals():
    """A shell starts a background job, such as these tests may be, with some ignored."""
    for number in ENDING:
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def launched(folder, *words, **options):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": folder, **options}
    with subprocess.Popen(
        [*RUN, *words], start_new_session=True, preexec_fn=with_default_signals, **options
    ) as launcher:
        try:
            yield launcher
        finally:
            if launcher.poll() is None:
                os.killpg(launcher.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("send", "flags"), [(os.kill, []), (os.killpg, []), (os.killpg, ["--own-group"])]
)
def test_every_signal_arrives_once(send, flags, tmp_path):
    with launched(tmp_path, "--", PYTHON, "-c", COUNTING, *flags) as launcher:
        launcher.stdout.readline()
        time.sleep(0.2)
        for number in ENDING:
            send(launcher.pid, number)
            time.sleep(0.02)
        seen = launcher.communicate(timeout=30)[0]
    assert (launcher.returncode, sorted(map(int, seen.split()))) == (7, ENDING)


@pytest.mark.parametrize("number", [signal.SIGXCPU, signal.SIGALRM])
def test_a_job_that_dies_of_the_signal_gives_that_status(number, tmp_path):
    with launched(tmp_path, "--", "sh", "-c", "ulimit -c 0; echo $$; exec sleep 30") as launcher:
        job = int(launcher.stdout.readline())
        launcher.send_signal(number)
        assert launcher.wait(20) == -number
    with pytest.raises(ProcessLookupError):
        os.kill(job, 0)


def test_a_signal_during_a_report_that_is_stuck_gives_the_jobs_status(tmp_path):
    unread, full = os.pipe()
    os.set_blocking(full, False)
    with suppress(BlockingIOError):
        while True:
            os.write(full, bytes(4096))
    os.set_blocking(full, True)
    words = "--json", "--", "sh", "-c", "echo >&2; exit 7"
    with launched(tmp_path, *words, stdout=full, stderr=subprocess.PIPE) as launcher:
        launcher.stderr.readline()
        time.sleep(0.5)
        launcher.terminate()
        assert launcher.wait(20) == 7
    os.close(unread)
    os.close(full)


def test_ignored_signals_stay_ignored_and_lose_no_status(tmp_path):
    def ignore():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    command = [*RUN, "--", "sh", "-c", "kill -HUP $$; exit 7"]
    assert subprocess.run(command, preexec_fn=ignore, cwd=tmp_path).returncode == 7
