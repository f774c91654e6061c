"""How fast one device runs a job's kernels: matmuls by shape, attention by kernel, and the rest.

Rates here are those of kernels that are timed alone. `Constants` says what share a job gets.
"""

from typing import NamedTuple

from flopsight.core.layout import AttentionKernel
from flopsight.hardware.device import Device


class _Generation(NamedTuple):
    """What a family of chips shares. `prefixes` begin the catalogue's ids.

    `matmul_share` is the share of the 16-bit peak that matmuls sustain. A matmul
    also takes `launch_s`, and `traffic_weight` of the time that its bytes would take alone.
    """

    prefixes: tuple[str, ...]
    matmul_share: float
    launch_s: float
    traffic_weight: float
    # The shares of the 16-bit peak that causal attention reaches on long sequences, in both passes:
    # with FlashAttention-2, and with a kernel that is written for the chip.
    flash2_share: float
    native_share: float


# The matmul's figures are fitted to the GEMM tables of ai-dynamo/aiconfigurator@095f58a51, and
# their share is multiplied by the sustained over the burst rate, where the catalogue has both. On
# an H100, FlashAttention-2 reaches 35% of the peak, and FlashAttention-3 1.5 to 2 times as much
# (arXiv:2407.08608). The other shares of attention are estimates from those.
_GENERATIONS = (
    _Generation(("a100", "a800", "a30"), 0.89, 5.9e-6, 0.76, 0.57, 0.57),
    _Generation(("h100", "h800", "gh200"), 0.85 * 0.92, 3.1e-6, 0.45, 0.33, 0.55),
    _Generation(("h200",), 0.84 * 0.89, 3.2e-6, 0.41, 0.33, 0.55),
    _Generation(("b200",), 0.74 * 0.83, 2.6e-6, 0.46, 0.16, 0.48),
    _Generation(("gb200",), 0.72 * 0.83, 2.6e-6, 0.46, 0.16, 0.48),
    _Generation(("b300",), 0.78 * 0.80, 2.4e-6, 0.40, 0.16, 0.55),
    _Generation(("gb300",), 0.84 * 0.80, 2.6e-6, 0.53, 0.16, 0.55),
)
# A chip with no published kernels is taken to be as efficient as the middle of those above.
_OTHER_GENERATION = _Generation((), 0.78, 5e-6, 0.6, 0.5, 0.5)
# The catalogue's sustained rates are about this share of its burst rates.
_SUSTAINED_OVER_BURST = 0.92
# Of its own peak, each halving of the bits is taken to sustain this much of what 16 bits do. Those
# tables give 0.81 to 0.86 for FP8, with the quantisation that is a term of its own here.
_NARROWER_SHARE = 0.95
# FlashAttention-2 is about twice as fast as the first.
_FLASH1_SHARE = 0.5
# Where the memory's bandwidth is not published, it is as far from the peak as an A100's.
_USUAL_FLOPS_PER_BYTE = 150
# HBM and GDDR come in GiB, which datasheets call GB.
_GIB_PER_GB = 2**30 / 1e9
# These ship with ECC on, which takes a sixteenth of GDDR: an L40S has 45 GiB left of 48.
_GDDR_WITH_ECC = ("t4", "a10", "a10g", "a40", "l4", "l20", "l40", "l40s")


class Chip(NamedTuple):
    """One device's rates for a job. `dtype` is that of the layers' matmuls.

    `wide_flops_per_s` is the rate of what stays in 16 bits or more, such as the head.
    """

    dtype: str
    flops_per_s: float
    wide_flops_per_s: float
    attention_flops_per_s: float
    bytes_per_s: float
    launch_s: float
    traffic_weight: float
    capacity_bytes: float | None
    is_known_generation: bool

    @property
    def element_bytes(self) -> int:
        """The size of an activation."""
        return 4 if self.dtype in ("fp32", "tf32") else 2

    @property
    def is_quantized(self) -> bool:
        return self.dtype in ("fp8", "fp4", "int8")

    def faster_by(self, factor: float) -> "Chip":
        """The same chip, with all of its arithmetic that much faster."""
        return self._replace(
            flops_per_s=factor * self.flops_per_s,
            wide_flops_per_s=factor * self.wide_flops_per_s,
            attention_flops_per_s=factor * self.attention_flops_per_s,
        )

    def matmul_s(self, m: float, n: float, k: float, flops_per_s: float) -> float:
        """The time of an m × k matrix times a k × n one: a launch, the FLOPs and the bytes."""
        moved_bytes = self.element_bytes * (m * n + m * k + n * k)
        traffic_s = self.traffic_weight * moved_bytes / self.bytes_per_s
        return self.launch_s + 2 * m * n * k / flops_per_s + traffic_s


def describe_chip(device: Device, dtype: str, attention: AttentionKernel) -> Chip:
    """`device` must have a peak for `dtype`."""
    generation = next(
        (each for each in _GENERATIONS if device.id.startswith(each.prefixes)), _OTHER_GENERATION
    )
    wide_dtype = dtype
    if dtype in ("fp8", "fp4", "int8"):
        wide_dtype = next(filter(device.peak_flops_per_s.__contains__, ("bf16", "fp16")), dtype)
    wide_peak = device.peak_flops_per_s[wide_dtype]
    wide_share = generation.matmul_share
    if generation is _OTHER_GENERATION:
        wide_share = _sustained_share(device, "bf16") or wide_share
    halvings = {"fp8": 1, "int8": 1, "fp4": 2}.get(dtype, 0)
    share = wide_share * _NARROWER_SHARE**halvings

    kernel_share = generation.native_share
    if attention in ("flash2", "sdpa"):
        kernel_share = generation.flash2_share
    elif attention == "flash1":
        kernel_share = generation.flash2_share * _FLASH1_SHARE
    if generation is _OTHER_GENERATION:
        kernel_share *= wide_share / generation.matmul_share

    capacity_bytes = device.memory_bytes
    if capacity_bytes and device.basis != "user":
        capacity_bytes *= _GIB_PER_GB * (15 / 16 if device.id in _GDDR_WITH_ECC else 1)
    return Chip(
        dtype=dtype,
        flops_per_s=share * device.peak_flops_per_s[dtype],
        wide_flops_per_s=wide_share * wide_peak,
        attention_flops_per_s=kernel_share * wide_peak,
        bytes_per_s=device.bandwidth_bytes_per_s or wide_peak / _USUAL_FLOPS_PER_BYTE,
        launch_s=generation.launch_s,
        traffic_weight=generation.traffic_weight,
        capacity_bytes=capacity_bytes,
        is_known_generation=generation is not _OTHER_GENERATION,
    )


def _sustained_share(device: Device, dtype: str) -> float | None:
    """The share of a dtype's peak that large matmuls are measured to sustain."""
    burst = device.burst_flops_per_s.get(dtype, 0)
    rate = device.sustained_flops_per_s.get(dtype) or burst * _SUSTAINED_OVER_BURST
    return rate / device.peak_flops_per_s[dtype] if rate else None
