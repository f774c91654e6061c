"""The software and the card that are checked, and whether the check can run on them."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from gpu_check.processes import CHECKOUT, Processes

OLDEST_TORCH = (2, 11)
# What the commands of the check import, with the name that pip knows each by.
_PACKAGES = {
    "torch": "torch",
    "msgspec": "msgspec",
    "numpy": "numpy",
    "pynvml": "nvidia-ml-py",
    "rich": "rich",
}
_OTHER_PYTHON = "or name another Python: make gpu-check PYTHON=path/to/python"


class CannotCheck(Exception):
    """Something that every case needs is missing. The message gives the remedy."""


@dataclass(frozen=True, kw_only=True)
class Card:
    """The fields from `driver` on are NVML's, and keep their defaults where it refuses."""

    name: str
    compute_capability: list[int]
    sm_count: int
    memory_bytes: int
    free_memory_bytes: int
    has_nccl: bool
    driver: str | None = None
    sm_clock_hz: float | None = None
    idle_utilisation: float | None = None
    has_tensor_activity: bool = False
    nvml_refusal: str | None = None

    def is_at_least(self, major: int, minor: int) -> bool:
        return self.compute_capability >= [major, minor]


@dataclass(frozen=True, kw_only=True)
class Machine:
    """`software` has each library's version, or None. With no `card`, the jobs run on the CPU."""

    software: dict[str, str | None]
    card: Card | None

    @property
    def device(self) -> str:
        return "cuda" if self.card else "cpu"

    @property
    def dtype(self) -> str:
        """The 16-bit dtype of autocast. Cards before Ampere have no bf16 matmul."""
        if self.card and not self.card.is_at_least(8, 0):
            return "fp16"
        return "bf16"

    @property
    def has_fp8_cores(self) -> bool:
        """NVIDIA's, from Ada on. AMD's cards number their generations otherwise."""
        return bool(self.card and self.card.is_at_least(8, 9) and not self.software["rocm"])


def describe_host() -> dict[str, Any]:
    """What is known before torch is loaded. It names neither the machine nor its user."""
    return {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu_count": os.cpu_count(),
        "commit": _commit(),
    }


def _commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            command, cwd=CHECKOUT, stderr=subprocess.DEVNULL, text=True, timeout=10
        ).strip()
    return None


def probe_machine(device: str, processes: Processes) -> Machine:
    missing = [package for module, package in _PACKAGES.items() if not find_spec(module)]
    if missing:
        raise CannotCheck(
            f"This Python lacks {', '.join(missing)}, and the check installs nothing. "
            f"Run `pip install {' '.join(missing)}`, {_OTHER_PYTHON}"
        )
    if not find_spec("flopsight"):
        raise CannotCheck("flopsight is not on the path. Run `make gpu-check` in a checkout.")
    facts = processes.run_for_json("The probe of torch", ["-m", "gpu_check.probe", device])
    software = facts["software"]
    for package in _PACKAGES.values():
        with suppress(metadata.PackageNotFoundError):
            software.setdefault(package, metadata.version(package))
    return Machine(software=software, card=Card(**facts["card"]) if facts["card"] else None)


def require_support(machine: Machine, device: str) -> None:
    version = machine.software["torch"] or ""
    if tuple(int(number) for number in re.findall(r"\d+", version)[:2]) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise CannotCheck(f"torch {version} is older than {oldest}. Upgrade it, {_OTHER_PYTHON}")
    if machine.device != device:
        raise CannotCheck(
            f"torch {version} sees no GPU. Check the driver and CUDA_VISIBLE_DEVICES, "
            f"{_OTHER_PYTHON}. To run on the CPU, add ARGS='--device cpu'."
        )
