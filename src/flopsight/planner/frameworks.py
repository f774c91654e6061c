"""What each training framework does that changes a step's time or memory.

These are facts of each framework's source and usual recipe. Nothing here is fitted.
"""

from typing import Literal, NamedTuple

from flopsight.core.errors import InputError, suggest
from flopsight.core.layout import AttentionKernel, RecomputePolicy


class StateBytes(NamedTuple):
    """The bytes that a trained parameter keeps under Adam.

    ZeRO shards `optimizer` from stage 1, `gradient` from stage 2, and `weight` at stage 3.
    `reduced` is a gradient's size when the ranks add it up.
    """

    weight: int
    gradient: int
    optimizer: int
    reduced: int


class LossKernel(NamedTuple):
    """The bytes that a loss holds at its peak, and moves in both passes, for each logit."""

    held: int
    moved: int


# 16-bit weights, fp32 gradients, and fp32 master weights with two moments.
MEGATRON_STATE = StateBytes(weight=2, gradient=4, optimizer=12, reduced=4)
# The same with 16-bit gradients (Rajbhandari et al., arXiv:1910.02054).
DEEPSPEED_STATE = StateBytes(weight=2, gradient=2, optimizer=12, reduced=2)
# fp32 throughout. A 16-bit copy of a layer exists only while it runs.
FP32_STATE = StateBytes(weight=4, gradient=4, optimizer=8, reduced=4)
# A model that is loaded in 16 bits, and given to torch's own Adam.
HALF_STATE = StateBytes(weight=2, gradient=2, optimizer=4, reduced=2)

# One kernel that writes the gradient over the 16-bit logits.
FUSED_LOSS = LossKernel(held=2, moved=8)
# A cast to fp32, and then a kernel each for the maximum, the exponential, the sum and the quotient.
SHARDED_FP32_LOSS = LossKernel(held=10, moved=52)
# A cast to fp32, then torch's log-softmax, whose backward pass makes two more fp32 tensors.
TORCH_LOSS = LossKernel(held=12, moved=36)


class Framework(NamedTuple):
    """A framework's ways. The defaults are those of Megatron-Core with Transformer Engine."""

    name: str
    state: StateBytes = MEGATRON_STATE
    attention: AttentionKernel = "te"
    loss: LossKernel = FUSED_LOSS
    # Whether each of these is one kernel, and not a chain of torch's elementwise operators.
    fuses_norm: bool = True
    fuses_activation: bool = True
    fuses_rope: bool = True
    # Megatron's linear layers add a weight's gradient to its running total within the matmul, and
    # keep buffers of their own from step to step.
    has_megatron_layers: bool = True
    # Whether gradients are freed after each step, as torch does, and not kept in a buffer.
    frees_gradients: bool = False
    has_dropout: bool = False
    # Whether every tensor-parallel rank gathers all the logits, and computes the whole loss.
    gathers_logits: bool = False
    # Whether the collectives of data and of tensor parallelism run beside the kernels of the
    # backward pass, or of both passes.
    overlaps_dp: Literal["no", "backward", "both"] = "both"
    overlaps_tp: Literal["no", "backward", "both"] = "backward"
    # Whether ZeRO-1 sends each rank only its own part of the gradients, and does not all-reduce.
    scatters_gradients: bool = True
    # Whether its launcher turns on the allocator's expandable segments.
    expands_segments: bool = False
    # Whether the layers are spread evenly, or so that the head counts by its own cost.
    stage_split: Literal["layers", "cost"] = "layers"

    # What a search may choose.
    degrees: tuple[str, ...] = ("tp", "pp", "vpp", "cp", "ep")
    zero_stages: tuple[int, ...] = (1, 3)
    partial_recompute: RecomputePolicy | None = "modules"
    has_sequence_parallel: bool = True
    pipelines_fsdp: bool = False

    def with_fused_kernels(self, are_fused: bool) -> "Framework":
        """With or without fused elementwise kernels, as torch.compile or Liger would give."""
        return self._replace(fuses_norm=are_fused, fuses_activation=are_fused, fuses_rope=are_fused)


_MEGATRON = Framework("megatron-lm")
_OLD_MEGATRON = Framework(
    "megatron-lm-2022",
    attention="fused-softmax",
    loss=SHARDED_FP32_LOSS,
    has_dropout=True,
    overlaps_dp="no",
    degrees=("tp", "pp", "vpp"),
    zero_stages=(0,),
    partial_recompute="selective",
)
_TRANSFORMERS = Framework(
    "transformers",
    state=HALF_STATE,
    frees_gradients=True,
    attention="sdpa",
    loss=TORCH_LOSS,
    fuses_norm=False,
    fuses_activation=False,
    fuses_rope=False,
    has_megatron_layers=False,
    gathers_logits=True,
    overlaps_dp="backward",
    overlaps_tp="no",
    degrees=(),
    zero_stages=(0, 2, 3),
    partial_recompute=None,
    has_sequence_parallel=False,
)
_TORCHTITAN = Framework(
    "torchtitan",
    state=FP32_STATE,
    frees_gradients=True,
    attention="sdpa",
    loss=LossKernel(held=4, moved=8),
    has_megatron_layers=False,
    overlaps_tp="no",
    zero_stages=(3,),
    partial_recompute="selective-op",
    pipelines_fsdp=True,
    expands_segments=True,
)
FRAMEWORKS = (
    _MEGATRON,
    _MEGATRON._replace(
        name="megatron-bridge", state=DEEPSPEED_STATE, overlaps_tp="both", expands_segments=True
    ),
    _OLD_MEGATRON,
    _OLD_MEGATRON._replace(
        name="megatron-deepspeed",
        state=DEEPSPEED_STATE,
        has_megatron_layers=False,
        degrees=("tp", "pp"),
        zero_stages=(1,),
        has_sequence_parallel=False,
    ),
    _TORCHTITAN,
    Framework(
        "nanotron",
        state=StateBytes(weight=2, gradient=6, optimizer=12, reduced=4),
        attention="flash2",
        loss=SHARDED_FP32_LOSS,
        fuses_activation=False,
        has_megatron_layers=False,
        overlaps_dp="backward",
        scatters_gradients=False,
        stage_split="cost",
        degrees=("tp", "pp"),
        zero_stages=(0, 1),
        partial_recompute=None,
    ),
    _TRANSFORMERS._replace(
        name="aa-scaling",
        frees_gradients=False,
        state=DEEPSPEED_STATE._replace(reduced=4),
        scatters_gradients=False,
        # The pipeline's buffer keeps the 16-bit logits too.
        loss=TORCH_LOSS._replace(held=14),
        attention="flash2",
        overlaps_dp="no",
        degrees=("tp", "pp"),
        zero_stages=(1,),
    ),
    _TRANSFORMERS._replace(
        name="composer-fsdp",
        state=FP32_STATE._replace(reduced=2),
        attention="flash2",
        loss=LossKernel(held=4, moved=8),
        zero_stages=(2, 3),
    ).with_fused_kernels(True),
    _TRANSFORMERS._replace(
        name="deepspeed", state=DEEPSPEED_STATE, frees_gradients=False, zero_stages=(1, 2, 3)
    ),
    _TRANSFORMERS,
    _TRANSFORMERS._replace(name="pytorch", state=FP32_STATE).with_fused_kernels(True),
    _TORCHTITAN._replace(name="jax", attention="cudnn", degrees=("tp", "cp", "ep")),
)
DEFAULT_FRAMEWORK = _MEGATRON
_OTHER_NAMES = {
    "megatron": "megatron-lm",
    "megatron-core": "megatron-lm",
    "nemo": "megatron-bridge",
    "composer": "composer-fsdp",
    "llm-foundry": "composer-fsdp",
    "hf": "transformers",
    "huggingface": "transformers",
    "trl": "transformers",
    "torch": "pytorch",
    "fsdp": "pytorch",
}


def find_framework(name: str) -> Framework:
    typed = "-".join(str(name).lower().replace("_", " ").split())
    typed = _OTHER_NAMES.get(typed, typed)
    for framework in FRAMEWORKS:
        if framework.name == typed:
            return framework
    names = [framework.name for framework in FRAMEWORKS]
    raise InputError(
        f"--framework cannot be {typed[:40]!r}.{suggest(typed, names)} Choose the nearest of "
        f"{', '.join(names)}."
    )
