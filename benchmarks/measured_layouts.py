"""The measured runs of `../shared/reference/layouts.csv`, as the planner's jobs and layouts."""

import csv
import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from flopsight.core.layout import JobSetup, ParallelLayout
from flopsight.core.workload import Workload
from flopsight.counting.count import count_model
from flopsight.counting.families import read_model
from flopsight.counting.shapes import LatentAttentionSizes, from_shapes
from flopsight.hardware.catalogue import catalogue, find
from flopsight.planner.job import TrainingJob, describe_job

REFERENCE = Path(__file__).parents[2] / "shared/reference"
# Their licences allow scoring only, so no constant is ever fitted to them.
SCORING_ONLY = ("hagemann", "ultrascale-core", "ultrascale-rest")
_SHAPE_COLUMNS = (
    "config layers hidden heads kv_heads head_dim ffn gated vocab tied experts top_k expert_ffn "
    "shared_ffn dense_layers q_lora kv_lora rope_dim mtp"
).split()
_POWER_LIMITED = "h100-sxm-hbm2e-500w"


class MeasuredRun(NamedTuple):
    """A row of the table. `step_s` is None if it ran out of memory."""

    row: dict
    study: str
    job: TrainingJob
    layout: ParallelLayout
    step_s: float | None


def measured_runs():
    """All but the flagged rows, and the hybrids, for which the table has no shapes."""
    with (REFERENCE / "layouts.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [
        MeasuredRun(row, _study(row), _job(row), _layout(row), _number(row["step_time_s"]))
        for row in rows
        if row["layers"] and row["flag"] not in ("pp_bug", "partial_layout")
    ]


def _number(cell):
    return float(cell) if cell else None


def _study(row):
    if row["study"] != "ultrascale":
        return row["study"]
    tp, pp, devices = (int(row[name]) for name in ("tp", "pp", "devices"))
    is_core = tp <= 8 and devices <= 128 and (pp == 1 or tp <= 2)
    return "ultrascale-core" if is_core else "ultrascale-rest"


def _layout(row):
    degrees = {name: int(row[name]) for name in "dp tp pp vpp cp ep zero micro_batch".split()}
    return ParallelLayout(
        **degrees, recompute=row["recompute"] or "none", sequence_parallel=row["sp"] == "1"
    )


def _job(row):
    options = row["options"]
    is_fused = None
    if "eager" in options or "fused-norm" in options:
        is_fused = "fused-norm" in options
    setup = JobSetup(
        framework=row["framework"],
        attention=row["attention"],
        fused_kernels=is_fused,
        tp_overlap="asyncTP" in options or None,
        cuda_graphs="cuda-graph" in options,
        devices_per_node=int(row["devices_per_node"]),
        network_bytes_per_s=1e9 * float(row["node_net_gbs"]) if row["node_net_gbs"] else None,
    )
    return describe_job(
        _shape(*(row[name] for name in _SHAPE_COLUMNS)),
        _device(row["device"]),
        setup,
        dtype=row["dtype"],
        seq_len=int(row["seq_len"]),
        global_batch=int(row["global_batch"]),
        num_devices=int(row["devices"]),
    )


@cache
def _device(name):
    if name != _POWER_LIMITED:
        return find(name, catalogue())
    # torchtitan's benchmarks describe it: 96 GB of HBM2e at 2.4 TB/s. What its 500 W sustain is not
    # published, so that stays an H100's.
    return replace(_device("h100-sxm"), memory_bytes=96e9, bandwidth_bytes_per_s=2.4e12)


@cache
def _shape(config, *cells):
    size = {name: int(cell or 0) for name, cell in zip(_SHAPE_COLUMNS[1:], cells, strict=True)}
    if config:
        model = read_model(json.loads((REFERENCE / f"configs/{config}.json").read_text()), config)
        return count_model(model, Workload(mtp=bool(size["mtp"] and model.mtp_depth))).shape
    latent = None
    if size["kv_lora"]:
        width = size["head_dim"]
        latent = LatentAttentionSizes(
            size["q_lora"], size["kv_lora"], width, size["rope_dim"], width
        )
    model = from_shapes(
        depth=size["layers"],
        **{
            name: size[name] for name in ("hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab")
        },
        **{name: size[name] or None for name in ("experts", "top_k", "expert_ffn", "shared_ffn")},
        gated=bool(size["gated"]),
        tied=bool(size["tied"]),
        sparse=[layer >= size["dense_layers"] for layer in range(size["layers"])],
        latent=latent,
    )
    return count_model(model, Workload()).shape
