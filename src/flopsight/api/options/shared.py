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
SHAPE = HelpSection(
    "model shape", "With --layers and --heads, these describe a model that has no config file."
)
WORKLOAD = HelpSection("workload")
DEVICE = HelpSection("device")
INFERENCE = HelpSection("inference")
RANKS = HelpSection(
    "ranks", "Give these if the job has no device mesh that shows its parallel layout."
)

ModelSource = Annotated[
    object,
    Option("MODEL", "the model: a config file, its folder, a Hub id or a built-in name", MODEL),
]
SeqLen = Annotated[
    Number, Option("T", "the number of tokens in a sequence, such as 2048 or 8k", WORKLOAD)
]
Recompute = Annotated[
    str | None,
    Option(
        "none|selective|full",
        "the kind of activation checkpointing, which Hardware FLOPS Utilization (HFU) counts",
        WORKLOAD,
    ),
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
    Number,
    Option("X", "the dense peak of one device in TFLOP/s, in place of the catalogue's", DEVICE),
]
DevicesFile = Annotated[
    File, Option("FILE", "a CSV or JSON file that adds your own devices to the catalogue", DEVICE)
]
Benchmarks = Annotated[
    "GivenBenchmarks",
    Option(
        "FILE",
        "use the measured rates in a file that `flopsight bench` saved",
        DEVICE,
        takes="repeated",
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
    Number,
    Option("N", "the number of devices that share one copy of the model (default: all)", INFERENCE),
]
ServingExpertParallel = Annotated[
    Number,
    Option(
        "N",
        "the number of devices that share one copy of the experts, over all of a server's engines",
        INFERENCE,
    ),
]


class ShapeKeywords(TypedDict, total=False):
    """A model by its size or its shape, in place of a config."""

    params: Annotated[
        Number, Option("N", "the model's parameter count with its embeddings, such as 70.6B", MODEL)
    ]
    active_params: Annotated[
        Number,
        Option("N", "the number of parameters that one token uses in a mixture of experts", MODEL),
    ]
    layers: Annotated[Number, Option("L", "the number of layers", MODEL)]
    heads: Annotated[Number, Option("H", "the number of query heads in a layer", MODEL)]
    head_dim: Annotated[Number, Option("Q", "the width of one attention head", MODEL)]
    hidden: Annotated[Number, Option("N", "the model's hidden size", SHAPE)]
    ffn: Annotated[Number, Option("N", "the width of the MLP, or of one expert", SHAPE)]
    vocab: Annotated[Number, Option("N", "the size of the vocabulary", SHAPE)]
    kv_heads: Annotated[
        Number,
        Option("N", "the number of key and value heads (default: as many as query heads)", SHAPE),
    ]
    mlp: Annotated[
        str | None,
        Option(
            "gated|plain",
            "whether the MLP is gated, with three matrices (default), or plain, with two",
            SHAPE,
        ),
    ]
    tied: Annotated[
        bool, Option(None, "count the output head as sharing the embedding's weights", SHAPE)
    ]
    experts: Annotated[Number, Option("N", "the number of experts in a layer", SHAPE)]
    top_k: Annotated[
        Number, Option("N", "the number of experts that one token is routed to", SHAPE)
    ]


class ModelKeywords(ShapeKeywords, total=False):
    """`report` and `compare` give `window` a second meaning, so it is declared apart."""

    window: Annotated[
        Number, Option("N", "the size of the sliding attention window that every layer has", SHAPE)
    ]


class WorkloadKeywords(TypedDict, total=False):
    """What is done with the model, and to which sequences."""

    seq_len: SeqLen
    phase: Annotated[
        str | None,
        Option(
            "train|prefill|decode",
            "whether the model trains, prefills or decodes (default: train, and decode for a "
            "roofline)",
            WORKLOAD,
        ),
    ]
    context: Annotated[
        Number,
        Option(
            "N", "the number of tokens already in the KV cache, for prefill or decode", WORKLOAD
        ),
    ]
    lengths: Annotated[
        Sequence[Quantity] | None,
        Option(
            "N",
            "the unpadded lengths of a batch's sequences, such as 700 4x1024",
            WORKLOAD,
            takes="several",
        ),
    ]
    packed: Annotated[
        bool,
        Option(
            None, "count the sequences of --lengths as packed into rows, with no padding", WORKLOAD
        ),
    ]
    target_len: Annotated[
        Number,
        Option(
            "N",
            "the number of tokens in an encoder-decoder's target (default: as in its source)",
            WORKLOAD,
        ),
    ]
    all_logits: Annotated[
        bool,
        Option(
            None,
            "count prefill as applying the output head to every token, not just the last",
            WORKLOAD,
        ),
    ]
    recompute: Annotated[
        str | None,
        Option(
            "KIND",
            "the kind of activation checkpointing: none, selective, full, modules, selective-op "
            "or layers",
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
            "the layers that have LoRA adapters, such as q_proj v_proj (default: all-linear)",
            WORKLOAD,
            takes="several",
        ),
    ]
    frozen_layers: Annotated[
        Number, Option("N", "count the embedding and the first N layers as frozen", WORKLOAD)
    ]
    mtp: Annotated[
        bool, Option(None, "count the model's multi-token prediction layers too", WORKLOAD)
    ]
    component_dtype: Annotated[
        Mapping[str, str] | Sequence[str] | None,
        Option(
            "GROUP=DTYPE",
            "run a part of the model in another dtype, such as experts=fp8",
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
        Option(
            "X",
            "the memory bandwidth of one device in GB/s, in place of the catalogue's",
            INFERENCE,
        ),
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
