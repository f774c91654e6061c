"""Real Ray on the loopback interface: 40 steps on each of two workers, which Ray then kills."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from stacks import conformance

import flopsight

RANKS, STEPS, ROWS, WIDTH = 2, 40, 8, 64
LAYER_FLOPS = 2 * ROWS * WIDTH**2
# The policy has two layers with three passes each, but the first needs no gradient for its input.
FLOPS = {"trained": RANKS * STEPS * 5 * LAYER_FLOPS, "frozen": RANKS * STEPS * LAYER_FLOPS}
DRIVER = [sys.executable, conformance.SCRIPTS / "train_ray.py"]
LAUNCHED = ["threaded", "train", "async"]
HOOK = "flopsight.integrations.ray.meter_worker"
START_UP_S = 120


@pytest.fixture(scope="module")
def folder():
    """Ray's sockets go in it, and their paths must be short."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as name:
        yield Path(name)


@pytest.fixture(scope="module")
def offline(folder):
    """The environment in which Ray contacts nothing but this machine."""
    # Even with usage statistics off, Ray asks the clouds' metadata servers where it is, unless this
    # file tells it. And `ray start` reports that they are off, unless there is no address for that.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        # Despite its name, this keeps Ray to the loopback interface on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_TMPDIR": str(folder),
        "GLOO_SOCKET_IFNAME": "lo",
    }


@pytest.fixture(scope="module")
def launched(folder, offline):
    """The run of a driver that starts its own Ray. Each group of workers is an attempt."""
    command = [*conformance.METER, "--out", "launched", "--", *DRIVER, "metered", *LAUNCHED]
    printed = conformance.run(command, folder, **offline)
    assert json.loads(printed.splitlines()[-1])["total_steps"] == len(LAUNCHED) * STEPS
    return folder / "launched/run-0001"


@pytest.fixture(scope="module")
def cluster(folder, offline):
    """The environment of a driver that joins a cluster which flopsight did not start."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block"]
    command += [f"--port={port}", "--include-dashboard=false", "--num-cpus=2"]
    command += ["--object-store-memory=100000000"]
    log = folder / "head.log"
    environment = conformance.environment(folder) | offline | {"PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:
        head = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + START_UP_S
        while "Ray runtime started" not in log.read_text():
            assert head.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield offline | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
    finally:
        head.terminate()
        head.wait(START_UP_S)


@pytest.fixture(scope="module")
def unmetered_losses(folder, cluster):
    conformance.run([*DRIVER, "unmetered", "plain"], folder, **cluster)
    return json.loads((folder / "unmetered/plain.json").read_text())


def assert_whole(*records):
    report = flopsight.report(*records, peak_tflops=1)
    assert (report.total_steps, report.layout["dp"]) == (STEPS, RANKS)
    assert {each.role: each.model_flops for each in report.components} == FLOPS
    assert report.mfu is not None
    false_findings = conformance.FALSE_FINDINGS | {"unfinished", "missing-ranks"}
    assert not conformance.finding_codes(report.to_dict()) & false_findings


@pytest.mark.parametrize("case", LAUNCHED)
def test_run_measures_the_workers_of_a_ray_that_the_driver_starts(launched, case):
    assert_whole(*launched.glob(f"attempt-{LAUNCHED.index(case) + 1}.*.jsonl"))


@pytest.mark.parametrize("case", LAUNCHED)
def test_the_losses_are_unchanged(folder, launched, unmetered_losses, case):
    assert len(unmetered_losses) == STEPS
    assert json.loads((folder / f"metered/{case}.json").read_text()) == unmetered_losses


def test_the_hook_reaches_the_workers_of_a_running_cluster(folder, cluster, unmetered_losses):
    out = folder / "hooked-records"
    runtime_env = {"worker_process_setup_hook": HOOK, "env_vars": {"FLOPSIGHT_OUT": str(out)}}
    variables = cluster | {"RUNTIME_ENV": json.dumps(runtime_env)}
    conformance.run([*DRIVER, "hooked", "plain"], folder, **variables)
    assert_whole(out)
    assert json.loads((folder / "hooked/plain.json").read_text()) == unmetered_losses
