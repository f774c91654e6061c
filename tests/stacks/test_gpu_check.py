"""`make gpu-check` on a CPU, and what it does with faults and with a card's readings."""

import getpass
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch
from stacks import conformance

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks"))

from gpu_check import bench, counting, main, probe, timing, workload  # noqa: E402
from gpu_check.cases import CASES, Case  # noqa: E402
from gpu_check.checks import equal  # noqa: E402
from gpu_check.launcher import Job, JobRun, Launcher  # noqa: E402
from gpu_check.machine import CannotCheck, Card, Machine, require_support  # noqa: E402
from gpu_check.processes import Processes, child_environment  # noqa: E402
from gpu_check.redaction import redact  # noqa: E402

SOFTWARE = {"torch": "2.11.0+cu128", "cuda": "12.8", "rocm": None, "triton": "3.6.0"}
H100 = Card(
    name="NVIDIA H100 80GB HBM3",
    compute_capability=[9, 0],
    sm_count=132,
    memory_bytes=80 * 2**30,
    free_memory_bytes=79 * 2**30,
    has_nccl=True,
    sm_clock_hz=345e6,
    has_tensor_activity=True,
)
TRITON_CASES = ("triton", "triton-matmul")
# What a CPU cannot judge. Every other check of every case has to pass.
NOT_JUDGED_ON_A_CPU = {
    "nvml",
    "step_time_s",
    "overhead",
    "cuda_graphs_used",
    "fp32_flops_per_s_over_datasheet",
    "bytes_per_s_over_datasheet",
}


def make_gpu_check(arguments, **environment):
    command = ["make", "-s", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


def check_on_a_cpu(folder, arguments="", **environment):
    out = folder / "results.json"
    # A loaded machine may be slow, and that is no failure.
    process = make_gpu_check(f"--device cpu --budget 3000 --out {out} {arguments}", **environment)
    results = json.loads(out.read_text())
    assert results["cases"], process.stderr
    cases = {case["name"]: case for case in results["cases"]}
    return SimpleNamespace(process=process, text=out.read_text(), results=results, cases=cases)


@pytest.fixture(scope="module")
def whole_check(tmp_path_factory):
    return check_on_a_cpu(tmp_path_factory.mktemp("gpu-check"))


@pytest.fixture(scope="module")
def triton_check(tmp_path_factory):
    """Triton is on the path for its own cases alone, as it changes what torch does."""
    return check_on_a_cpu(
        tmp_path_factory.mktemp("gpu-check"),
        f"--only {' '.join(TRITON_CASES)}",
        PYTHONPATH=conformance.WITH_GPU_LIBRARIES,
    )


def checks_of(case):
    return {check["name"]: check for check in case["checks"]}


def statuses(checks):
    return {check.name: check.status for check in checks}


@pytest.mark.parametrize("name", [case.name for case in CASES])
def test_the_case_passes_on_a_cpu(request, name):
    check = request.getfixturevalue("triton_check" if name in TRITON_CASES else "whole_check")
    case = check.cases[name]
    assert case["status"] == "passed", json.dumps(case, indent=1)
    not_judged = {check["name"] for check in case["checks"] if check["status"] == "skipped"}
    assert not_judged <= NOT_JUDGED_ON_A_CPU


def test_the_exit_status_follows_the_cases(whole_check):
    has_failure = any(case["status"] == "failed" for case in whole_check.cases.values())
    assert whole_check.results["status"] == ("failed" if has_failure else "passed")
    assert bool(whole_check.process.returncode) == has_failure
    assert "proves nothing of a GPU" in whole_check.process.stdout


def test_times_are_measured_on_a_cpu(whole_check):
    checks = checks_of(whole_check.cases["timing"])
    assert checks["step_time_s"]["measured"] > 0
    assert checks["step_time_s"]["expected"]["value"] > 0
    assert checks["overhead"]["measured"] > -1


@pytest.mark.parametrize("name", ["cuda-graph", "cuda-graph-optimizer", "nccl"])
def test_the_job_trains_as_the_eager_one_does(whole_check, name):
    """So a replay has taken each new batch, and the optimizer each new gradient."""
    own, eager = (checks_of(whole_check.cases[each]) for each in (name, "bf16"))
    assert own["identical_losses"]["expected"] == eager["identical_losses"]["expected"]


def test_the_results_name_no_folder_and_no_host(whole_check):
    assert whole_check.results["software"]["torch"] == torch.__version__
    for private in (f"{Path.home()}/", str(ROOT), sys.prefix, f'"{socket.gethostname()} '):
        assert private not in whole_check.text


def test_with_no_gpu_it_fails_and_says_so(tmp_path):
    process = make_gpu_check(f"--out {tmp_path}/results.json", CUDA_VISIBLE_DEVICES="")
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["status"], bool(process.returncode)) == ("not-run", True)
    assert "sees no GPU" in results["reason"]
    assert results["reason"] in process.stderr


def test_missing_packages_are_named(tmp_path):
    command = [sys.executable, "-S", "-m", "gpu_check", "--out", tmp_path / "results.json"]
    process = subprocess.run(command, cwd=ROOT / "benchmarks", capture_output=True, text=True)
    assert process.returncode == 2
    assert "pip install torch msgspec numpy nvidia-ml-py rich" in process.stderr
    assert json.loads((tmp_path / "results.json").read_text())["status"] == "not-run"


def test_an_old_torch_is_refused():
    require_support(Machine(software=SOFTWARE, card=H100), "cuda")
    with pytest.raises(CannotCheck, match="older than"):
        require_support(Machine(software=SOFTWARE | {"torch": "2.9.1"}, card=H100), "cuda")


def test_a_crash_a_hang_and_a_bug_stop_no_other_case(tmp_path, monkeypatch):
    pid_file = tmp_path / "pid"
    crash = "import os, sys; print('key', os.environ['HF_TOKEN'], file=sys.stderr); os.abort()"
    hang = (
        "import os, signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); "
        f"open({str(pid_file)!r}, 'w').write(str(os.getpid())); time.sleep(600)"
    )

    def running(code):
        def checks(launcher):
            yield equal("before", 1, 1)
            launcher._processes.run("The job", ["-c", code])

        return checks

    cases = [
        Case(name="crash", checks=running(crash)),
        Case(name="hang", checks=running(hang)),
        Case(name="bug", checks=lambda launcher: iter([1 / 0])),
        Case(name="wrong", checks=lambda launcher: iter([equal("loss", float("nan"), 1.0)])),
        Case(name="healthy", checks=running("pass")),
    ]
    monkeypatch.setenv("HF_TOKEN", "hf_not-a-real-token")
    monkeypatch.setattr(main, "CASES", cases)
    monkeypatch.setattr(main, "case_limit_s", lambda *_: 5)
    monkeypatch.setattr(main, "probe_machine", lambda *_: Machine(software=SOFTWARE, card=None))
    assert main.main(["--device", "cpu", "--out", str(tmp_path / "results.json")]) == 1

    text = (tmp_path / "results.json").read_text()
    results = json.loads(text, parse_constant=pytest.fail)["cases"]
    assert [case["status"] for case in results] == ["failed"] * 4 + ["passed"]
    crashed, hung, bug = results[:3]
    assert (crashed["stderr_tail"][0], len(crashed["checks"])) == ("key <secret>", 1)
    assert "did not end within 5 s" in hung["reason"]
    assert "ZeroDivisionError" in bug["reason"]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("if 'FLOPSIGHT_RUN' in os.environ: os.abort()", "so flopsight is at fault"),
        ("os.abort()", "The job without flopsight exited with status -6"),
    ],
)
def test_a_crash_is_tried_again_without_the_meter(tmp_path, monkeypatch, fault, reason):
    monkeypatch.setattr(Launcher, "_next_command", lambda *_: ["-c", f"import os\n{fault}"])
    monkeypatch.setattr(Launcher, "_saved_facts", lambda _: {})
    environment = child_environment(tmp_path, "cpu")
    processes = Processes(folder=tmp_path, environment=environment, deadline=time.time() + 600)
    result = main.run_case(CASES[0], Machine(software=SOFTWARE, card=None), processes)
    assert result.status == "failed"
    assert reason in result.reason


def test_an_interrupted_check_keeps_what_has_finished(tmp_path, monkeypatch):
    def interrupt(launcher):
        raise KeyboardInterrupt

    cases = [Case(name="first", checks=lambda _: iter(())), Case(name="second", checks=interrupt)]
    monkeypatch.setattr(main, "CASES", cases)
    monkeypatch.setattr(main, "probe_machine", lambda *_: Machine(software=SOFTWARE, card=None))
    assert main.main(["--device", "cpu", "--out", str(tmp_path / "results.json")]) == 130
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["status"], len(results["cases"])) == ("unfinished", 1)


def test_if_every_case_hangs_each_is_tried_within_the_budget():
    remaining_s = main.BUDGET_S
    for later_cases in reversed(range(len(CASES))):
        limit_s = main.case_limit_s(main.BUDGET_S, remaining_s, later_cases)
        assert limit_s >= 15
        remaining_s -= limit_s
    assert remaining_s >= -1e-9


def test_redaction_keeps_a_traceback_useful(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "node17.lab.example")
    monkeypatch.setenv("HOME", "/Users/Ada Byron")
    for text, expected in {
        'File "/Users/Ada Byron/env/site-packages/torch/_ops.py", line 8': (
            'File ".../site-packages/torch/_ops.py", line 8'
        ),
        "/scratch/project/src/flopsight/meter/auto/job.py": ".../flopsight/meter/auto/job.py",
        "no such folder: /Users/Ada Byron": "no such folder: .../<user>",
        "node17:41:41 [0] NCCL WARN node17.lab.example": "<host>:41:41 [0] NCCL WARN <host>",
        "connect to 10.1.2.3:29500 failed": "connect to <address>:29500 failed",
        "proxy http://ada:pw@proxy.example/": "proxy <url>",
        "torchinductor_ada is in adam": "torchinductor_<user> is in adam",
        "GPU-0a1b2c3d-0a1b-0a1b-0a1b-0a1b2c3d4e5f": "GPU-<uuid>",
        "torch 2.11.0 at 12:30:59, 1/2 done": "torch 2.11.0 at 12:30:59, 1/2 done",
    }.items():
        assert redact(text) == expected


def test_the_window_has_the_pairs_that_its_mask_allows():
    for sizes in workload.SIZES.values():
        allowed = torch.ones(sizes.length, sizes.length).tril().triu(1 - sizes.window)
        assert sizes.window_pairs == allowed.count_nonzero()


def run_with(*losses):
    return JobRun(facts={"losses": [loss.hex() for loss in losses], "weights_checksum": 7})


@pytest.mark.parametrize(
    ("metered", "repeated", "status", "reason"),
    [
        ((2.0, 1.0), None, "passed", ""),
        ((2.0, 1.0000001), (2.0, 1.0), "failed", "from the loss of step 2"),
        ((2.0, 1.0000001), (2.0, 0.9999999), "skipped", "not repeatable"),
    ],
)
def test_a_job_that_does_not_repeat_is_told_from_a_meter_that_changes_it(
    metered, repeated, status, reason
):
    launcher = SimpleNamespace(plain=lambda job: run_with(*repeated))
    check = counting.same_bits(
        Job(script="eager"), launcher, run_with(*metered), run_with(2.0, 1.0)
    )
    assert check.status == status
    assert reason in (check.reason or "")


@pytest.mark.parametrize(
    ("plain_s", "metered_s", "status"),
    [
        ([1, 1.005], [1.01, 1.01], "passed"),
        ([1, 1.005], [1.04, 1.04], "failed"),
        ([1, 1.1], [1.09, 1.09], "skipped"),
        ([1, 1.1], [1.5, 1.5], "failed"),
    ],
)
def test_overhead_is_judged_only_beyond_the_noise(plain_s, metered_s, status):
    assert timing.overhead_check(plain_s, metered_s).status == status


class CardLauncher(Launcher):
    """Its jobs take 25 ms a step on a card. flopsight's catalogue is the real one."""

    def __init__(self, folder, card=H100, **report_changes):
        environment = child_environment(folder, "cuda")
        processes = Processes(folder=folder, environment=environment, deadline=time.time() + 600)
        super().__init__(Machine(software=SOFTWARE, card=card), processes)
        self._report_changes = report_changes

    def plain(self, job):
        return JobRun(facts=run_with(*[1.0] * 40).facts | {"step_time_s": 0.025})

    def metered(self, job, run_options=()):
        # 3 passes of 16,384 tokens, through 24 square maps and a head, and 2 layers of attention.
        flops = 3 * 16384 * (2 * 2048 * (24 * 2048 + 4096) + 2 * 2 * 2048 * 2049)
        report = {
            "total_steps": 40,
            "total_tokens": 40 * 16384,
            "total_model_flops": 40 * flops,
            "findings": [],
            "gaps": [],
            "device": "h100-sxm",
            "dtype": "bf16",
            "peak_flops_per_s": 989.4e12,
            "step_time_s": 0.025,
            "mfu": flops / 0.025 / 989.4e12,
            "ofu": 0.48,
            "telemetry": {"sm_clock_hz": 1.755e9, "tensor_active": 0.5},
        }
        return replace(self.plain(job), report=report | self._report_changes)


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({}, set()),
        ({"step_time_s": 0.004}, {"step_time_s"}),
        ({"mfu": 0.93}, {"mfu", "ofu"}),
        ({"peak_flops_per_s": 67e12, "dtype": "fp32"}, {"peak", "dtype"}),
        ({"device": None, "mfu": None}, {"device"}),
        ({"telemetry": None, "ofu": None}, {"sm_clock_hz", "tensor_active", "ofu"}),
        ({"findings": [{"code": "meter-stopped"}]}, {"false_findings"}),
    ],
)
def test_what_only_a_card_can_show_is_judged(tmp_path, changes, failed):
    launcher = CardLauncher(tmp_path, **changes)
    checks = [*counting.check_causal_job(Job(script="eager"), launcher)]
    checks += timing.check_timing(launcher)
    assert {check.name for check in checks if check.status == "failed"} == failed
    assert changes or set(statuses(checks).values()) == {"passed"}


def test_what_a_card_lacks_is_skipped(tmp_path):
    card = replace(H100, name="Example X1", compute_capability=[8, 6], has_tensor_activity=False)
    launcher = CardLauncher(tmp_path, card, device=None, mfu=None, ofu=None)
    checks = [*counting.check_causal_job(Job(script="eager"), launcher)]
    checks += timing.check_timing(launcher)
    assert [check.name for check in checks if check.status != "passed"] == ["peak", "ofu"]
    assert "failed" not in statuses(checks).values()
    skipped = {case.name for case in CASES if case.skip_reason(launcher.machine)}
    # Whether JAX can use a card depends on the plugins that are installed here.
    assert skipped - {"jax"} == {"fp8"}


@pytest.mark.parametrize(("fp8_rate", "status"), [(1364e12, "passed"), (9000e12, "failed")])
def test_a_cards_matmuls_are_held_against_its_datasheet(fp8_rate, status):
    result = json.loads((ROOT / "tests/golden/bench-1-matmul.json").read_text())
    result["matmuls"] = [
        result["matmuls"][0]
        | {"dtype": dtype, "sustained_flops_per_s": rate, "peak_flops_per_s": peak}
        for dtype, rate, peak in (("bf16", 786e12, 989.4e12), ("fp8", fp8_rate, 1978.9e12))
    ]
    machine = Machine(software=SOFTWARE, card=H100)
    launcher = SimpleNamespace(machine=machine, details={}, flopsight=lambda *_: result)
    found = statuses(bench.check_matmul(launcher))
    assert found.pop("fp8_flops_per_s_over_datasheet") == status
    assert set(found.values()) == {"passed"}


@pytest.mark.parametrize("may_sample", [True, False])
def test_the_probe_describes_a_card(monkeypatch, may_sample):
    def sample(handle, into):
        if not may_sample:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)

    properties = SimpleNamespace(
        name=H100.name, major=9, minor=0, multi_processor_count=132, total_memory=80, uuid="0a1b"
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (79, 80))
    monkeypatch.setattr(torch.version, "hip", None)
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: b"570.86.15",
        "nvmlDeviceGetHandleByUUID": {"GPU-0a1b": "handle"}.__getitem__,
        "nvmlDeviceGetClockInfo": lambda handle, clock: 345,
        "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=0),
        "nvmlGpmQueryDeviceSupport": lambda handle: SimpleNamespace(isSupportedDevice=1),
        "nvmlGpmSampleAlloc": object,
        "nvmlGpmSampleGet": sample,
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    card = Card(**json.loads(json.dumps(probe.card())))
    assert (card.driver, card.sm_clock_hz, card.is_at_least(8, 9)) == ("570.86.15", 345e6, True)
    assert (card.has_tensor_activity, card.nvml_refusal is None) == (may_sample, may_sample)
