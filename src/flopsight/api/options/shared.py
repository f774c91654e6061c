"""The options that several commands take. A number may be typed as text, such as "70B" or "8k"."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, TypedDict

from flopsight.api.options.declaration import HelpSection, Option
from flopsight.core.quantities import Quantity

if sys.version_info >= (3, 11):
    from typing import Unpack as Unpack
else:
    from typing_extensions import Unpack as Unpack

if TYPE_CHECKING:
    from flopsight.api.hardware_options import GivenBenchmarks

Number = Quantity | None
File = str | os.PathLike[str] | None

MODEL = HelpSection("model")
SHAPE = HelpSection("whole shape", "With --layers and --heads, these stand in for a config.")
WORKLOAD = HelpSection("workload")
DEVICE = HelpSection("device")
INFERENCE = HelpSection("inference")
RANKS = HelpSection("ranks", "Where no device mesh shows the layout.")

ModelSource = Annotated[
    object, Option("MODEL", "a config file, its folder, a Hub id or a built-in name", MODEL)
]
SeqLen = Annotated[Number, Option("T", "tokens in a sequence: 2048, 8k", WORKLOAD)]
Recompute = Annotated[
    str | None,
    Option("none|selective|full", "the kind of activation checkpointing, for HFU", WORKLOAD),
]
Convention = Annotated[
    str | None,
    Option(
        "NAME",
        "how to count FLOPs: exact, unmasked, 6nd, palm, or a framework's rule such as "
        "megatron or torchtitan@2025-03",
    ),
]
DeviceName = Annotated[
    str | None,
    Option("NAME", "the device: h100, mi300x, cpu, local; see `flopsight devices`", DEVICE),
]
Dtype = Annotated[
    str | None,
    Option("DTYPE", "the dtype that the matmuls run in: bf16, fp16, fp8, tf32, fp32", DEVICE),
]
PeakTflops = Annotated[
    Number, Option("X", "the dense peak of one device, in place of the catalogue's", DEVICE)
]
DevicesFile = Annotated[File, Option("FILE", "a CSV or JSON file of your own devices", DEVICE)]
Benchmarks = Annotated[
    "GivenBenchmarks",
    Option(
        "FILE", "a file that `flopsight bench` saved, to use its rates", DEVICE, takes="repeated"
    ),
]
RatedClock = Annotated[
    Number,
    Option("MHZ", "the clock that the peak is quoted at, in place of the catalogue's", DEVICE),
]
TensorParallel = Annotated[Number, Option("N", "the degree of tensor parallelism", RANKS)]
PipelineParallel = Annotated[Number, Option("N", "the degree of pipeline parallelism", RANKS)]
ContextParallel = Annotated[Number, Option("N", "the degree of context parallelism", RANKS)]
ExpertParallel = Annotated[Number, Option("N", "the degree of expert parallelism", RANKS)]
InferenceParallel = Annotated[
    Number, Option("N", "devices that share one copy of the model (default: all)", INFERENCE)
]
ServingExpertParallel = Annotated[
    Number, Option("N", "devices that share one copy of the experts, over all engines", INFERENCE)
]


class ShapeKeywords(TypedDict, total=False):
    """A model by its size or its shape, in place of a config."""

    params: Annotated[
        Number, Option("N", "the model's parameters, embeddings included: 70.6B", MODEL)
    ]
    active_params: Annotated[
        Number, Option("N", "the parameters that one token visits, in an MoE", MODEL)
    ]
    layers: Annotated[Number, Option("L", "the number of layers", MODEL)]
    heads: Annotated[Number, Option("H", "query heads in a layer", MODEL)]
    head_dim: Annotated[Number, Option("Q", "the width of one head", MODEL)]
    hidden: Annotated[Number, Option("N", "the model's width", SHAPE)]
    ffn: Annotated[Number, Option("N", "the width of the MLP, or of one expert", SHAPE)]
    vocab: Annotated[Number, Option("N", "the size of the vocabulary", SHAPE)]
    kv_heads: Annotated[
        Number, Option("N", "key and value heads (default: as many as query heads)", SHAPE)
    ]
    mlp: Annotated[
        str | None, Option("gated|plain", "an MLP of three matrices (default) or two", SHAPE)
    ]
    tied: Annotated[bool, Option(None, "the head shares the embedding's weights", SHAPE)]
    experts: Annotated[Number, Option("N", "experts in a layer", SHAPE)]
    top_k: Annotated[Number, Option("N", "experts that one token visits", SHAPE)]


class ModelKeywords(ShapeKeywords, total=False):
    """`report` and `compare` give `window` a second meaning, so it is declared apart."""

    window: Annotated[Number, Option("N", "the size of a sliding window on every layer", SHAPE)]


class WorkloadKeywords(TypedDict, total=False):
    """What is done with the model, and to which sequences."""

    seq_len: SeqLen
    phase: Annotated[
        str | None,
        Option(
            "train|prefill|decode",
            "what the model does (default: train, and decode for a roofline)",
            WORKLOAD,
        ),
    ]
    context: Annotated[
        Number, Option("N", "tokens that prefill finds cached, or that decode has seen", WORKLOAD)
    ]
    lengths: Annotated[
        Sequence[Quantity] | None,
        Option(
            "N", "the real lengths of a batch's sequences: 700 4x1024", WORKLOAD, takes="several"
        ),
    ]
    packed: Annotated[
        bool, Option(None, "those sequences share rows, and are not padded", WORKLOAD)
    ]
    target_len: Annotated[
        Number,
        Option("N", "tokens in an encoder-decoder's target (default: as in its source)", WORKLOAD),
    ]
    all_logits: Annotated[bool, Option(None, "prefill applies the head to every token", WORKLOAD)]
    recompute: Annotated[
        str | None,
        Option(
            "none|selective|full",
            "the kind of activation checkpointing; also modules, selective-op or layers",
            WORKLOAD,
        ),
    ]
    lora_rank: Annotated[
        Number, Option("R", "train LoRA adapters of this rank, and freeze the rest", WORKLOAD)
    ]
    lora_targets: Annotated[
        str | Sequence[str] | None,
        Option(
            "NAME",
            "the layers with adapters: q_proj v_proj (default: all-linear)",
            WORKLOAD,
            takes="several",
        ),
    ]
    frozen_layers: Annotated[
        Number, Option("N", "the embedding and the first N layers do not train", WORKLOAD)
    ]
    mtp: Annotated[bool, Option(None, "count multi-token prediction", WORKLOAD)]
    component_dtype: Annotated[
        Mapping[str, str] | Sequence[str] | None,
        Option(
            "GROUP=DTYPE",
            "another dtype for a part of the model: experts=fp8",
            WORKLOAD,
            takes="several",
        ),
    ]


class MemoryKeywords(TypedDict, total=False):
    """What decides the bytes that inference moves, and how fast."""

    weight_dtype: Annotated[
        str | float | None,
        Option(
            "DTYPE",
            "how the weights are stored: fp8, int4, or their bits (default: the matmuls' dtype)",
            INFERENCE,
        ),
    ]
    kv_dtype: Annotated[
        str | float | None,
        Option("DTYPE", "how the KV cache is stored (default: 16 bits)", INFERENCE),
    ]
    bandwidth_gbs: Annotated[
        Number,
        Option("X", "the memory bandwidth of one device, in place of the catalogue's", INFERENCE),
    ]


class HardwareKeywords(TypedDict, total=False):
    """The device, and what is known of its speed."""

    device: DeviceName
    dtype: Dtype
    peak_tflops: PeakTflops
    devices_file: DevicesFile
    bench: Benchmarks


class CountKeywords(ModelKeywords, WorkloadKeywords, total=False):
    """A model and its workload, which together give a count of FLOPs."""


class PassKeywords(CountKeywords, MemoryKeywords, total=False):
    """The same, with what inference needs to count its bytes."""

    tp: InferenceParallel
