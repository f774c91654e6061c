"""The exporters' metrics and labels, by their old names and their new."""

import re
from collections.abc import Mapping
from functools import lru_cache

from flopsight.core.counters import CLOCK, DRAM, ENGINE, POWER, REASONS, SM, TENSOR, UTIL, Gpu

# Each reading's names, with what turns a value into its unit. AMD's prefix can be configured.
_AMD = r"(?:[a-z0-9]+_)?gpu_"
PATTERNS = (
    (TENSOR, r"DCGM_FI_PROF_(?:PIPE_TENSOR_ACTIVE|TENSOR_UTIL_RATIO)", 1.0),
    (TENSOR, _AMD + "prof_tensor_active_percent", 0.01),
    (CLOCK, r"DCGM_FI_DEV_SM_CLOCK|" + _AMD + "clock", 1e6),
    (UTIL, r"DCGM_FI_DEV_GPU_UTIL(?:_RATIO)?|" + _AMD + "gfx_activity", 0.01),
    (ENGINE, r"DCGM_FI_PROF_GR_ENGINE_(?:ACTIVE|UTIL_RATIO)", 1.0),
    (SM, r"DCGM_FI_PROF_SM_(?:ACTIVE|UTIL_RATIO)", 1.0),
    (DRAM, r"DCGM_FI_PROF_DRAM_(?:ACTIVE|UTIL_RATIO)", 1.0),
    (DRAM, _AMD + "umc_activity", 0.01),
    (POWER, r"DCGM_FI_DEV_(?:POWER_USAGE|BOARD_POWER_WATTS)|" + _AMD + "power_usage", 1.0),
    (REASONS, r"DCGM_FI_DEV_(?:CLOCKS_EVENT|CLOCK_THROTTLE)_REASONS", 1.0),
)
# Of AMD's many clocks, the one that the compute units run at.
CLOCK_TYPES = "|system|GPU_CLOCK_TYPE_SYSTEM"
_HOSTS = ("Hostname", "hostname", "kubernetes_node", "node", "instance")
_PARTITIONS = {"dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}


@lru_cache(maxsize=1024)
def _known(name: str) -> tuple[str, float] | None:
    return next(((f, scale) for f, names, scale in PATTERNS if re.fullmatch(names, name)), None)


def reading(name: str, labels: Mapping[str, str]) -> tuple[str, float] | None:
    """What a series holds, and its scale. None if that is of no use."""
    found = _known(name)
    if not found or labels.get("clock_type", "") not in CLOCK_TYPES.split("|"):
        return None
    # A MIG instance has no utilisation, and of AMD's partitions only the first has the power.
    later = labels.get("gpu_partition_id", "0") not in ("0", "", "NA")
    blank = (found[0] == UTIL and labels.get("GPU_I_ID")) or (found[0] == POWER and later)
    return None if blank else found


def gpu_of(labels: Mapping[str, str], host: str = "") -> Gpu:
    host = next(filter(None, map(labels.get, _HOSTS)), host)
    index = labels.get("gpu") or labels.get("gpu_id") or labels.get("device") or ""
    model = labels.get("modelName") or labels.get("card_model") or ""
    uuid, instance, share = (
        labels.get("UUID") or labels.get("uuid"),
        labels.get("GPU_I_ID", ""),
        1.0,
    )
    if slices := re.match(r"(?:\dc\.)?(\d)g\.", labels.get("GPU_I_PROFILE", "")):
        share = int(slices[1]) / (4 if "A30" in model else 7)
    if parts := _PARTITIONS.get(labels.get("gpu_compute_partition_type", "").lower()):
        instance, share = labels.get("gpu_partition_id", ""), 1 / parts
    name = f"{host} GPU {index or uuid or 0}".strip() + f" instance {instance}" * bool(instance)
    return Gpu(uuid or f"{host}/{index}", name, model, instance, share)
