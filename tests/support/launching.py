"""Starting `flopsight run` as a real process."""

import json
import subprocess
import sys

PYTHON = sys.executable
RUN = [PYTHON, "-m", "flopsight", "run", "--peak-tflops", "1"]
# The start of a job's code. It steps by hand, since torch.optim takes seconds to import.
TRAINING = """
import os, sys, time, torch

def train(width, steps):
    model = torch.nn.Linear(width, width)
    for _ in range(steps):
        model(torch.ones(4, width)).sum().backward()

def tell(name):
    open(name, "w").close()

def wait_for(name):
    deadline = time.monotonic() + 100
    while not os.path.exists(name) and time.monotonic() < deadline:
        time.sleep(0.02)
"""


def python(code):
    return [PYTHON, "-c", TRAINING + code]


def start(*words, **options):
    """The launcher with `--json`, for `finish`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*RUN, "--json", *words], text=True, **pipes, **options)


def finish(launcher, status=0):
    """The report, with its findings' `codes` and the job's `printed` lines."""
    out, err = launcher.communicate(timeout=200)
    assert launcher.returncode == status, err
    *printed, last = out.splitlines()
    report = json.loads(last)
    codes = [finding["code"] for finding in report["findings"]]
    return {**report, "codes": codes, "printed": printed}
