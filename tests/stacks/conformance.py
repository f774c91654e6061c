"""Running the scripts in jobs/ with and without `flopsight run`, and checking what it reports."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import flopsight

SCRIPTS = Path(__file__).parent / "jobs"
RUN = [sys.executable, "-m", "flopsight", "run", "--quiet", "--json"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TWO_RANKS = [*TORCHRUN, "--nproc-per-node=2"]
ON_GPU = torch.cuda.is_available()
# NCCL needs a card for each rank, so a GPU runs the jobs that one rank can.
RANKS = 1 if ON_GPU else 2
ALL_RANKS = [*TORCHRUN, f"--nproc-per-node={RANKS}"]
METER = RUN if ON_GPU else [*RUN, "--peak-tflops", "1"]
# A PYTHONPATH with the libraries of gpu-libraries.txt, and the stand-ins for CUDA kernels.
WITH_GPU_LIBRARIES = os.pathsep.join(
    [
        str(Path(sys.prefix, "gpu-libraries")),
        str(Path(__file__).parents[1]),
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
)
TOLERANCE = 0.01
TIMEOUT_S = 1200
# Findings that would be untrue of these jobs. Those about timing depend on the machine's load.
FALSE_FINDINGS = {
    "count-has-gaps",
    "count-mismatch",
    "evaluation-time",
    "layout-unknown",
    "mask-unread",
    "meter-stopped",
    "no-optimizer",
    "outside-engine",
    "same-batch",
}


@dataclass(frozen=True, kw_only=True)
class Job:
    """One case of a script, such as `dpo-plain`, after it has run metered and unmetered."""

    name: str
    folder: Path

    @property
    def case(self):
        return self.name.partition("-")[0]

    @property
    def is_compiled(self):
        return not self.name.endswith("-plain")

    @property
    def metered(self):
        """What the job logged under `flopsight run`."""
        return _logged(self.folder / "metered" / self.name)

    @property
    def unmetered(self):
        return _logged(self.folder / "unmetered" / self.name)

    @property
    def torch_flops(self):
        """Torch's own count of the unmetered loop, in passes that are `trained` and `frozen`."""
        counted = _logged(self.folder / "unmetered" / f"{self.case}-counted")
        assert counted["losses"] == pytest.approx(self.unmetered["losses"], rel=0.01)
        return counted["flops"]

    def report(self, convention="exact"):
        """The JSON report of the attempts that this case added to the script's run."""
        process = _finished_process(self.folder / "metered" / self.name)
        records = [self.folder / record for record in process["records"]]
        if not records:
            pytest.fail(f"{self.name} was not metered")
        return flopsight.report(*records, convention=convention).to_dict()


def each_job(*names):
    """Parametrize a test's `job`."""
    return pytest.mark.parametrize("job", names, indirect=True)


def run_cases(script, names, folder, counted_by_torch, variables, device):
    """Each case's `Job` by name. Torch also counts the cases in `counted_by_torch`."""
    jobs = {name: Job(name=name, folder=folder) for name in names}
    counted = {f"{job.case}-counted" for job in jobs.values() if job.case in counted_by_torch}
    python = [sys.executable, SCRIPTS / script]
    # Metered first, so that Inductor compiles under the meter and not from its cache.
    meter = [*RUN, "--device", device] if device and not ON_GPU else METER
    run([*meter, "--out", "records", "--", *python, "metered", *names], folder, **variables)
    run([*python, "unmetered", *names, *sorted(counted)], folder, **variables)
    return jobs


def environment(folder):
    """One thread keeps sums repeatable, and leaves the other cores to the other tests."""
    return os.environ | {
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "OMP_NUM_THREADS": "1",
        # Asking whether there is a GPU then leaves CUDA unstarted, so that a fork can use it.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def run(command, folder, **variables):
    """The standard output of a command that must succeed."""
    finished = subprocess.run(
        command,
        cwd=folder,
        env=environment(folder) | variables,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    if finished.returncode != 0:
        pytest.fail(f"status {finished.returncode}:\n{finished.stderr[-4000:]}")
    return finished.stdout


def _finished_process(folder):
    process = json.loads((folder / "process.json").read_text())
    if process["status"] != 0:
        pytest.fail(f"{folder} failed:\n{(folder / 'output.txt').read_text()[-4000:]}")
    return process


def _logged(folder):
    _finished_process(folder)
    return json.loads((folder / "result.json").read_text())


def finding_codes(report):
    return {finding["code"] for finding in report["findings"]}


def stated_margin(report):
    """The share of its count by which the report says that it may be off."""
    if report["mfu_range"] is None:
        return 0.0
    low, high = report["mfu_range"]
    assert high is not None, "the report gives only a lower bound"
    return (high - low) / (high + low)


def assert_total(report, expected_flops, tolerance=TOLERANCE):
    ratio = report["total_model_flops"] / expected_flops
    print(f"{report['convention']} total: {ratio:.4f} ± {stated_margin(report):.4f}")
    assert ratio == pytest.approx(1, abs=tolerance)


def assert_component_flops(
    report, expected, roles=("trained", "frozen", "generation"), tolerance=TOLERANCE
):
    """`expected` has the FLOPs of each (name, role). Within a role they are matched by size."""
    for role in roles:
        found = sorted(each["model_flops"] for each in report["components"] if each["role"] == role)
        counted = sorted(flops for (_, own_role), flops in expected.items() if own_role == role)
        assert len(found) == len(counted), role
        for found_flops, counted_flops in zip(found, counted, strict=True):
            print(f"{role}: {found_flops / counted_flops:.4f}")
        assert found == pytest.approx(counted, rel=tolerance), role


def assert_component_names(report, expected):
    assert {(each["name"], each["role"]) for each in report["components"]} == expected.keys()


def assert_undisturbed(job):
    """The same losses to the bit, from the same batches and the same number of compiled graphs."""
    assert job.metered == job.unmetered
    assert (job.metered["graphs"] > 0) == job.is_compiled


def assert_sound(job, true_findings=(), has_formula=True, is_formula_exact=True):
    """The report has an MFU and every step, and nothing to say that is false of this job.

    With no exact cost formula, the meter observes for as many seconds as it may. How many steps
    that is, and so how narrow the range, depends on the machine.
    """
    report = job.report()
    steps, observed_steps = report["total_steps"], report["count_check"]["steps"]
    print(f"{observed_steps} of {steps} steps observed")
    assert finding_codes(report) & FALSE_FINDINGS <= set(true_findings)
    assert steps == len(job.metered["losses"])
    if has_formula:
        assert report["mfu"] is not None
    else:
        assert stated_margin(report) < 0.15
    assert sum(each["model_flops"] for each in report["components"]) == pytest.approx(
        report["total_model_flops"]
    )
    if has_formula and is_formula_exact and job.case.endswith("_long"):
        assert observed_steps < steps / 2
