"""The options of a training job's parallel layout, its software and its cluster."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, TypedDict

from flopsight.api.options.declaration import HelpSection, Option, parse_option
from flopsight.api.options.shared import Number
from flopsight.core import quantities
from flopsight.core.errors import InputError, parse_choice
from flopsight.core.layout import ATTENTION_KERNELS, RECOMPUTE_POLICIES, SCHEDULES, JobSetup
from flopsight.planner.frameworks import find_framework

LAYOUT = HelpSection(
    "parallel layout", "The prediction takes the fastest choice for what is not given."
)
SOFTWARE = HelpSection("software and cluster", "These change the MFU that is expected.")
_OTHER_ATTENTION_NAMES = {
    "flash": "flash2",
    "flash_attention_2": "flash2",
    "flash_attention_3": "flash3",
    "flash_attention_4": "flash4",
    "fa2": "flash2",
    "fa3": "flash3",
    "fa4": "flash4",
}


class LayoutKeywords(TypedDict, total=False):
    """How a training job is laid out and run. `recompute` is among the workload's keywords."""

    tp: Annotated[Number, Option("N", "the degree of tensor parallelism", LAYOUT)]
    pp: Annotated[Number, Option("N", "the number of pipeline stages", LAYOUT)]
    vpp: Annotated[
        Number,
        Option("N", "the number of interleaved chunks of layers on each pipeline stage", LAYOUT),
    ]
    cp: Annotated[Number, Option("N", "the degree of context parallelism", LAYOUT)]
    ep: Annotated[Number, Option("N", "the degree of expert parallelism", LAYOUT)]
    zero: Annotated[Number, Option("0|1|2|3", "the ZeRO stage, of which 3 is FSDP", LAYOUT)]
    micro_batch: Annotated[
        Number, Option("N", "the number of sequences in one forward pass on one device", LAYOUT)
    ]
    sequence_parallel: Annotated[
        bool | None,
        Option(
            None,
            "whether tensor parallelism also splits the norms along the sequence",
            LAYOUT,
            takes="negatable",
        ),
    ]
    schedule: Annotated[
        str | None, Option("gpipe|1f1b|interleaved", "the pipeline's schedule", LAYOUT)
    ]
    framework: Annotated[
        str | None,
        Option(
            "NAME",
            "the training framework: megatron-lm (default), megatron-bridge, torchtitan, "
            "deepspeed, transformers, nanotron, pytorch",
            SOFTWARE,
        ),
    ]
    attention: Annotated[
        str | None,
        Option(
            "KERNEL",
            "the attention kernel: te, flash2, flash3, sdpa, eager (default: the framework's)",
            SOFTWARE,
        ),
    ]
    fused_kernels: Annotated[
        bool | None,
        Option(
            None,
            "whether norms and activations are fused, as by torch.compile or Liger",
            SOFTWARE,
            takes="negatable",
        ),
    ]
    tp_overlap: Annotated[
        bool | None,
        Option(
            None,
            "whether tensor parallelism's collectives overlap with its matmuls",
            SOFTWARE,
            takes="negatable",
        ),
    ]
    dp_overlap: Annotated[
        bool | None,
        Option(
            None,
            "whether data parallelism's collectives overlap with compute",
            SOFTWARE,
            takes="negatable",
        ),
    ]
    cuda_graphs: Annotated[
        bool, Option(None, "predict the layers as replayed from CUDA graphs", SOFTWARE)
    ]
    devices_per_node: Annotated[
        Number,
        Option("N", "the number of devices in one node (default: the catalogue's)", SOFTWARE),
    ]
    network_gbs: Annotated[
        Number,
        Option(
            "X", "one node's network bandwidth in one direction, in GB/s, such as 400", SOFTWARE
        ),
    ]


LAYOUT_KEYWORDS = frozenset(LayoutKeywords.__annotations__)


def _network_bandwidth(value: quantities.Quantity, what: str) -> float:
    return quantities.bandwidth(value, what, of="one node (400 for eight NICs of 400 Gb/s)")


def read_setup(options: Mapping[str, Any]) -> JobSetup:
    """Pick the `LayoutKeywords` and `recompute` out of a command's keywords."""

    def count(keyword: str) -> int | None:
        return parse_option(options, keyword, quantities.count)

    def switch(keyword: str) -> bool | None:
        return None if options.get(keyword) is None else bool(options[keyword])

    zero = parse_option(options, "zero", partial(quantities.count, zero=True))
    if zero is not None and zero > 3:
        raise InputError(f"--zero cannot be {zero}. Choose from 0, 1, 2, 3.")
    recompute, schedule = options.get("recompute"), options.get("schedule")
    framework = options.get("framework")
    attention = str(options.get("attention") or "").strip().lower()
    attention = _OTHER_ATTENTION_NAMES.get(attention, attention)
    return JobSetup(
        tp=count("tp"),
        pp=count("pp"),
        vpp=count("vpp"),
        cp=count("cp"),
        ep=count("ep"),
        zero=zero,
        micro_batch=count("micro_batch"),
        recompute=parse_choice(recompute, RECOMPUTE_POLICIES, "--recompute") if recompute else None,
        sequence_parallel=switch("sequence_parallel"),
        schedule=parse_choice(schedule, SCHEDULES, "--schedule") if schedule else None,
        framework=find_framework(framework).name if framework else None,
        attention=parse_choice(attention, ATTENTION_KERNELS, "--attention") if attention else None,
        fused_kernels=switch("fused_kernels"),
        tp_overlap=switch("tp_overlap"),
        dp_overlap=switch("dp_overlap"),
        cuda_graphs=switch("cuda_graphs") or None,
        devices_per_node=count("devices_per_node"),
        network_bytes_per_s=parse_option(options, "network_gbs", _network_bandwidth),
    )
