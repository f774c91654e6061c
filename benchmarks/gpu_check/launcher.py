"""Starts a case's commands: a job with and without `flopsight run`, or flopsight by itself."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gpu_check.machine import Machine
from gpu_check.processes import GRACE_S, Processes, ProcessFailed, ProcessTimedOut
from gpu_check.workload import SIZES, Sizes

_TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
_REPORT_KEYS = (
    "device device_name dtype peak_flops_per_s peak_basis mfu mfu_range hfu ofu step_time_s "
    "steady_steps count_check gaps lost_time telemetry findings"
).split()


@dataclass(frozen=True, kw_only=True)
class Job:
    """A script of `jobs/` with its own arguments. Only a `deterministic` one repeats its bits."""

    script: str
    arguments: tuple[str, ...] = ()
    deterministic: bool = True
    under_torchrun: bool = False


@dataclass(frozen=True, kw_only=True)
class JobRun:
    """`facts` are what the job saved of itself. `report` is flopsight's, and empty without it."""

    facts: dict[str, Any]
    report: dict[str, Any] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return len(self.facts["losses"])


class Launcher:
    """For the results file, it keeps `details` of what ran, and the last metered job's stderr."""

    def __init__(self, machine: Machine, processes: Processes) -> None:
        self.machine = machine
        self.sizes: Sizes = SIZES[machine.device]
        self.details: dict[str, Any] = {}
        self.metered_stderr = ""
        self._processes = processes
        self._runs = 0

    def plain(self, job: Job) -> JobRun:
        self._processes.run("The job without flopsight", self._next_command(job))
        return JobRun(facts=self._saved_facts())

    def metered(self, job: Job, run_options: Sequence[str] = ()) -> JobRun:
        """If the job crashes, it runs again without flopsight, to show whose fault that is."""
        flopsight_run = ["-m", "flopsight", "run", "--quiet", "--json", *run_options]
        command = [*flopsight_run, "--", sys.executable, *self._next_command(job)]
        try:
            report = self._processes.run_for_json("The job under flopsight run", command)
        except ProcessTimedOut:
            raise
        except ProcessFailed as failure:
            raise ProcessFailed(f"{failure} {self._blame(job)}", failure.stderr) from None
        self.metered_stderr = self._processes.last_stderr
        self.details["report"] = {key: report[key] for key in _REPORT_KEYS if key in report}
        if "total_steps" not in report:
            raise ProcessFailed("The job ran, and flopsight gave no report.", self.metered_stderr)
        return JobRun(facts=self._saved_facts(), report=report)

    def flopsight(self, *arguments: str) -> dict[str, Any]:
        name = f"flopsight {arguments[0]}"
        return self._processes.run_for_json(name, ["-m", "flopsight", *arguments, "--json"])

    def _blame(self, job: Job) -> str:
        try:
            self.plain(job)
        except ProcessFailed as failure:
            return str(failure)
        return "It works without flopsight, so flopsight is at fault."

    def _next_command(self, job: Job) -> list[str]:
        self._runs += 1
        command = ["-m", f"gpu_check.jobs.{job.script}", *job.arguments]
        command += ["--device", self.machine.device, "--dtype", self.machine.dtype]
        command += ["--out", f"job-{self._runs}.json"]
        # The job's watchdog comes first, since it can say where the job hangs.
        command += ["--deadline", str(self._processes.deadline - GRACE_S)]
        if job.deterministic:
            command.append("--deterministic")
        if job.under_torchrun:
            return [*_TORCHRUN, "--nproc-per-node=1", *command]
        return command

    def _saved_facts(self) -> dict[str, Any]:
        return json.loads((self._processes.folder / f"job-{self._runs}.json").read_text())
