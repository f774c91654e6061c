"""Runs Python processes offline, in a scratch folder, and ends them at a deadline."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[2]
# How long a process has to end after SIGTERM, which torchrun passes on to its worker.
GRACE_S = 3.0
# A shell inside a distributed job has these, and they would make a lone process wait for others.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")


class ProcessFailed(Exception):
    """A process crashed, hung, or left no result. `stderr` is all that it wrote there."""

    def __init__(self, message: str, stderr: str = "") -> None:
        super().__init__(message)
        self.stderr = stderr


class ProcessTimedOut(ProcessFailed):
    """The case's time is spent, so it can start nothing more."""


def child_environment(scratch: Path, device: str) -> dict[str, str]:
    """The user's environment, with every cache in `scratch`, so that each check starts cold."""
    environment = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
    own_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    environment |= {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in own_path),
        "PYTHONFAULTHANDLER": "1",
        "HF_HUB_OFFLINE": "1",
        "XDG_CACHE_HOME": str(scratch / "cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
        "TRITON_INTERPRET": "1" if device == "cpu" else "0",
    }
    if sys.platform == "linux":
        environment |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    if device == "cpu":
        # With one thread, sums add up in one order, and a busy machine stalls no thread pool.
        environment["OMP_NUM_THREADS"] = "1"
    if _torch_lacks_bytecode():
        # Each of some thirty processes would compile torch anew, and together use up the budget.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        environment["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
    return environment


def _torch_lacks_bytecode() -> bool:
    """As when uv has installed it in a container that may not write `.pyc` files."""
    spec = find_spec("torch")
    return bool(spec and spec.cached and not os.path.exists(spec.cached))


@dataclass(kw_only=True)
class Processes:
    """The processes of one case. They work in `folder`, and end by `deadline`, a Unix time.

    `last_stderr` is that of the latest one.
    """

    folder: Path
    environment: dict[str, str]
    deadline: float
    last_stderr: str = ""

    def run(self, name: str, arguments: list[str]) -> str:
        """Runs this Python with `arguments`, and returns its standard output."""
        limit_s = self.deadline - time.time()
        if limit_s <= 0:
            raise ProcessTimedOut(f"{name} was not started: the time was up. Raise --budget.")
        self.folder.mkdir(parents=True, exist_ok=True)
        # Files, since a pipe would stay open for as long as any stray child lives.
        stdout_file, stderr_file = self.folder / "stdout", self.folder / "stderr"
        with stdout_file.open("wb") as stdout, stderr_file.open("wb") as stderr:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            status = process.wait(limit_s)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _end_group(process)
        self.last_stderr = stderr_file.read_text(errors="replace")
        # faulthandler starts with these words when a job's own watchdog ends it.
        if status is None or (status and "Timeout (" in self.last_stderr):
            message = f"{name} did not end within {limit_s:.0f} s. If it is slow, raise --budget."
            raise ProcessTimedOut(message, self.last_stderr)
        if status:
            raise ProcessFailed(f"{name} exited with status {status}.", self.last_stderr)
        return stdout_file.read_text(errors="replace")

    def run_for_json(self, name: str, arguments: list[str]) -> dict[str, Any]:
        """The last JSON object of the output. NCCL and others print there too."""
        stdout = self.run(name, arguments)
        start = stdout.rfind("\n{") + 1
        try:
            return json.JSONDecoder().raw_decode(stdout, start)[0]
        except json.JSONDecodeError:
            raise ProcessFailed(f"{name} printed no JSON.", self.last_stderr) from None


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """Ends the process and its children, so that none keeps the card from the next case."""
    for ending in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, ending)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S)
