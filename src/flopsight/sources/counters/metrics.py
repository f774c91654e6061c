"""The metrics and labels of dcgm-exporter and AMD's exporter, by their old names and their new."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from flopsight.core.counters import CLOCK, DRAM, ENGINE, POWER, REASONS, SM, TENSOR, UTIL, Gpu
from flopsight.sources.counters.jobs import first_label
from flopsight.sources.counters.tally import CounterSeries


class FieldPattern(NamedTuple):
    """The names under which a tool gives a field. `scale` turns its value into the field's unit."""

    field: str
    names: str
    scale: float = 1.0


# AMD's prefix can be configured.
_AMD = r"(?:[a-z0-9]+_)?gpu_"
METRICS = (
    FieldPattern(TENSOR, r"DCGM_FI_PROF_(?:PIPE_TENSOR_ACTIVE|TENSOR_UTIL_RATIO)"),
    FieldPattern(TENSOR, _AMD + "prof_tensor_active_percent", 0.01),
    FieldPattern(CLOCK, r"DCGM_FI_DEV_SM_CLOCK|" + _AMD + "clock", 1e6),
    FieldPattern(UTIL, r"DCGM_FI_DEV_GPU_UTIL(?:_RATIO)?|" + _AMD + "gfx_activity", 0.01),
    FieldPattern(ENGINE, r"DCGM_FI_PROF_GR_ENGINE_(?:ACTIVE|UTIL_RATIO)"),
    FieldPattern(SM, r"DCGM_FI_PROF_SM_(?:ACTIVE|UTIL_RATIO)"),
    FieldPattern(DRAM, r"DCGM_FI_PROF_DRAM_(?:ACTIVE|UTIL_RATIO)"),
    FieldPattern(DRAM, _AMD + "umc_activity", 0.01),
    FieldPattern(POWER, r"DCGM_FI_DEV_(?:POWER_USAGE|BOARD_POWER_WATTS)|" + _AMD + "power_usage"),
    FieldPattern(REASONS, r"DCGM_FI_DEV_(?:CLOCKS_EVENT|CLOCK_THROTTLE)_REASONS"),
)
# Of AMD's many clocks, the one that the compute units run at. Other metrics have no such label.
CLOCK_TYPES = ("", "system", "GPU_CLOCK_TYPE_SYSTEM")
_HOST_LABELS = ("Hostname", "hostname", "kubernetes_node", "node", "instance")
_AMD_PARTITION_COUNTS = {"dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}


def describe_series(
    name: str, labels: Mapping[str, str], job: tuple[str, ...]
) -> CounterSeries | None:
    """What an exporter's series measures, or None if that is of no use."""
    metric = _find_metric(name)
    if not metric or labels.get("clock_type", "") not in CLOCK_TYPES:
        return None
    # A MIG instance has no utilisation, and of AMD's partitions only the first has the power.
    if metric.field == UTIL and labels.get("GPU_I_ID"):
        return None
    if metric.field == POWER and labels.get("gpu_partition_id", "0") not in ("0", "", "NA"):
        return None
    return CounterSeries(metric.field, metric.scale, _gpu_of(labels), job)


@lru_cache(maxsize=1024)
def _find_metric(name: str) -> FieldPattern | None:
    return next((metric for metric in METRICS if re.fullmatch(metric.names, name)), None)


def _gpu_of(labels: Mapping[str, str]) -> Gpu:
    host = first_label(labels, *_HOST_LABELS)
    index = first_label(labels, "gpu", "gpu_id", "device")
    model = first_label(labels, "modelName", "card_model")
    uuid = first_label(labels, "UUID", "uuid")
    instance = labels.get("GPU_I_ID", "")
    share = 1.0
    # A MIG profile such as 3g.40gb has three of the card's seven slices. An A30 has four.
    if profile := re.match(r"(?:\dc\.)?(\d)g\.", labels.get("GPU_I_PROFILE", "")):
        share = int(profile[1]) / (4 if "A30" in model else 7)
    if count := _AMD_PARTITION_COUNTS.get(labels.get("gpu_compute_partition_type", "").lower()):
        instance = labels.get("gpu_partition_id", "")
        share = 1 / count
    name = f"{host} GPU {index or uuid or 0}".strip()
    if instance:
        name += f" instance {instance}"
    return Gpu(uuid or f"{host}/{index}", name, model, instance, share)
