"""How a job splits its model among ranks, by its meshes, pipeline stages or Megatron."""

import gc
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch.distributed as dist
from torch import nn

from flopsight.meter.frameworks import megatron
from flopsight.pytorch.wrappers import unwrap

_KINDS = {
    "tp": re.compile(r"tp|mp|(tensor|model)(_?parallel)?"),
    "pp": re.compile(r"pp|stages?|pipe(line)?(_?parallel)?"),
    "cp": re.compile(r"cp|sp|ring|ulysses|(context|seq|sequence)(_?parallel)?"),
    "ep": re.compile(r"ep|experts?(_?parallel)?"),
    "dp": re.compile(r".*(dp|data|replica|shard|batch|node|loss|world).*|etp"),
    # verl lays its inference engine out on the same ranks. Training is not split that way.
    "inference": re.compile(r"infer_(tp|pp|dp)"),
}


@dataclass(kw_only=True)
class Layout:
    """`degrees` are by kind, `stage` is this rank's, and `unknown` are mesh dimensions.

    `split` names the weights that tensor or expert parallelism divides. `flat` says that the
    module's weights have lost their shapes to sharding.
    """

    degrees: dict[str, int] = field(default_factory=dict)
    stage: int | None = None
    unknown: set[str] = field(default_factory=set)
    split: set[str] = field(default_factory=set)
    flat: bool = False


def _kind(name: str) -> str | None:
    return next((kind for kind, names in _KINDS.items() if names.fullmatch(name.lower())), None)


def _instances(home: str, name: str) -> list[Any]:
    """A job keeps its mesh in a variable of its own, and every instance refers to its class."""
    kinds = [kind] if (kind := getattr(sys.modules.get(home), name, None)) else []
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds] if kinds else []


def find(module: nn.Module | None) -> Layout:
    layout = Layout()
    parts = set(module.modules()) if module is not None else set()
    of_data = _data_groups(parts)
    stages = _instances("torch.distributed.pipelining.stage", "_PipelineStageBase")
    # Caches keep the mesh of an earlier model alive. Two ranks are peers in one way alone.
    data_peers, stage_peers = _peers(of_data.values()), _peers(stage.group for stage in stages)
    taken = {"pp": data_peers, "tp": data_peers | stage_peers, "cp": stage_peers, "ep": stage_peers}
    for mesh in _instances("torch.distributed.device_mesh", "DeviceMesh"):
        place = mesh.get_coordinate()
        for dim, name in enumerate(mesh.mesh_dim_names or ()):
            kind = _kind(name)
            if kind is None and mesh.size(dim) > 1:
                layout.unknown.add(name)
            elif kind and not (place and taken.get(kind, set()) & _along(mesh, place, dim)):
                layout.degrees[kind] = max(mesh.size(dim), layout.degrees.get(kind, 1))
                if kind == "pp" and place:
                    layout.stage = place[dim]
    for stage in stages:
        layout.degrees["pp"], layout.stage = stage.group_size, stage.group_rank
    if in_megatron := megatron.place(parts):
        layout.degrees, layout.stage = in_megatron
    if module is not None:
        _read_weights(module, set(of_data), layout)
    layout.degrees.pop("dp", None)
    layout.degrees.pop("inference", None)
    return layout


def _peers(groups: Iterable[Any]) -> set[int]:
    ranks = (dist.get_process_group_ranks(group or dist.group.WORLD) for group in groups)
    return set().union(*ranks) - {dist.get_rank()}


def _along(mesh: Any, place: Sequence[int], dim: int) -> set[int]:
    return set(mesh.mesh[(*place[:dim], slice(None), *place[dim + 1 :])].tolist())


def _data_groups(parts: Iterable[Any]) -> dict[str, Any]:
    """The process groups of FSDP and DDP by name, which are ranks with data of their own."""
    groups = []
    for part in parts:
        if isinstance(part, nn.parallel.DistributedDataParallel):
            groups.append(part.process_group)
        state = part._get_fsdp_state() if hasattr(type(part), "_get_fsdp_state") else None
        units = getattr(state, "_fsdp_param_groups", None)
        for unit in filter(None, units or [getattr(state, "_fsdp_param_group", None)]):
            groups += unit.mesh_info.mesh.get_all_groups()
    return {group.group_name: group for group in groups}


def _read_weights(module: nn.Module, of_data: set[str], layout: Layout) -> None:
    for name, weight in unwrap(module).named_parameters(remove_duplicate=False):
        layout.flat |= hasattr(weight, "ds_numel") or hasattr(weight, "_fsdp_flattened")
        layout.flat |= type(weight).__name__ == "FlatParameter" or name.endswith("_flat_param")
        mesh: Any = getattr(weight, "device_mesh", None)
        sizes = []
        for dim, placement in enumerate(getattr(weight, "placements", ())):
            label = mesh.mesh_dim_names[dim] if mesh.mesh_dim_names else ""
            if mesh.get_group(dim).group_name in of_data or _kind(label) == "dp":
                layout.unknown.discard(label)
            elif not placement.is_replicate():
                layout.split.add(name)
                layout.unknown.discard(label)
                sizes += [mesh.size(dim)] * (_kind(label) in (None, "tp"))
        if sizes:
            layout.degrees.setdefault("tp", prod(sizes))
