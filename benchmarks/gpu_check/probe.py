"""Prints this Python's versions and its first GPU as JSON. It runs in a process of its own.

NVML is asked directly, so that a reading which the meter lacks can be told from one that the card
does not give.
"""

import json
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import pynvml
import torch

from flopsight import __version__ as flopsight_version


def software() -> dict[str, Any]:
    versions = {
        "flopsight": flopsight_version,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "triton": None,
    }
    with suppress(ImportError):
        versions["triton"] = import_module("triton").__version__
    return versions


def card() -> dict[str, Any]:
    properties = torch.cuda.get_device_properties(0)
    facts = {
        "name": properties.name,
        "compute_capability": [properties.major, properties.minor],
        "sm_count": properties.multi_processor_count,
        "memory_bytes": properties.total_memory,
        "free_memory_bytes": torch.cuda.mem_get_info(0)[0],
        "has_nccl": torch.distributed.is_available() and torch.distributed.is_nccl_available(),
    }
    if not torch.version.hip:
        # Each reading that works is kept, up to the first that NVML refuses.
        try:
            _add_nvml_readings(facts, f"GPU-{properties.uuid}")
        except (pynvml.NVMLError, AttributeError) as refusal:
            facts["nvml_refusal"] = str(refusal)
    return facts


def _add_nvml_readings(facts: dict[str, Any], uuid: str) -> None:
    pynvml.nvmlInit()
    driver = pynvml.nvmlSystemGetDriverVersion()
    facts["driver"] = driver.decode() if isinstance(driver, bytes) else driver
    handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    facts["sm_clock_hz"] = pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM) * 1e6
    facts["idle_utilisation"] = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    if pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
        pynvml.nvmlGpmSampleGet(handle, pynvml.nvmlGpmSampleAlloc())
        facts["has_tensor_activity"] = True


if __name__ == "__main__":
    wants_card = sys.argv[1] == "cuda" and torch.cuda.is_available()
    print(json.dumps({"software": software(), "card": card() if wants_card else None}))
