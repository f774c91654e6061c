"""The device that a benchmark runs on: a GPU by CUDA or ROCm, or the CPU."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from flopsight.bench.search import CPU_TILE, GPU_TILE
from flopsight.core.errors import InputError
from flopsight.hardware import detect, host, torch_device

# The NVIDIA compute capability, or the AMD architecture, that each dtype's matmul needs.
_CAPABILITIES = {"fp16": (5, 3), "int8": (7, 5), "tf32": (8, 0), "bf16": (8, 0), "fp8": (8, 9)}
_AMD_PARTS = {"tf32": "gfx94", "fp8": "gfx9[45]|gfx12", "bf16": "gfx9(08|0a|4|5)|gfx1[12]"}
# Torch's figure leaves out AMD's last-level cache.
_LEAST_GPU_CACHE_BYTES = 256 * 2**20
_DEFAULT_FREE_BYTES = 4 * 2**30
_USABLE_HOST_MEMORY = 0.85
_MOST_WATTS = 5000
_OUT_OF_MEMORY = re.compile(
    "out of memory|allocate memory|bad_alloc|ALLOC_FAILED|could not (create|execute) a prim"
)
_TYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "int8": torch.int8,
}


def select_device(name: str | None) -> "BenchRig":
    """The device that --device names. Under torchrun, each rank takes its local rank's GPU."""
    word = (name or "local").strip().lower()
    if word == "cpu" or (word in ("local", "auto") and not torch.cuda.is_available()):
        return BenchRig(torch.device("cpu"))
    if not (match := re.fullmatch(r"local|auto|cuda(?::(\d{1,4}))?", word)):
        raise InputError(
            f"--device cannot be {word[:40]!r}: a benchmark runs on this machine. Choose cuda, "
            "cuda:N or cpu."
        )
    if match[1] and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise InputError(f"every rank would use {word}. Leave out --device.")
    count = torch.cuda.device_count()
    index = int(match[1] or os.environ.get("LOCAL_RANK", 0))
    if index >= count:
        raise InputError(
            f"torch sees {count} GPUs here, so there is no cuda:{index}. Start one rank for each "
            "GPU, or give --device cpu."
        )
    torch.cuda.set_device(index)
    return BenchRig(torch.device("cuda", index))


class BenchRig:
    """A GPU or the CPU, as a benchmark uses it.

    A matmul's result is cut into tiles of size `tile`, and the device works on `units` of them at
    a time: one for each SM or thread.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_gpu = device.type == "cuda"
        self.described = torch_device.describe(device)
        if self.is_gpu:
            self._card = card = torch.cuda.get_device_properties(device)
            self.name = card.name
            self.units = card.multi_processor_count
            self.cache_bytes = max(_LEAST_GPU_CACHE_BYTES, getattr(card, "L2_cache_size", 0))
        else:
            self.name = detect.cpu().name
            self.units = torch.get_num_threads()
            self.cache_bytes = host.cache_bytes()
        self.tile = GPU_TILE if self.is_gpu else CPU_TILE
        self._amd_arch = self._card.gcnArchName if self.is_gpu and torch.version.hip else None

    def wait(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self.device)

    def lacks(self, dtype: str) -> str | None:
        """Why the hardware cannot multiply in this precision, or None if it can."""
        if not self.is_gpu:
            return None if host.supports(dtype) else "this CPU has no instructions for it"
        if self._amd_arch:
            able = re.match(_AMD_PARTS.get(dtype, ""), self._amd_arch)
            return None if able else f"{self._amd_arch.partition(':')[0]} does not execute it"
        major, minor = _CAPABILITIES.get(dtype, (0, 0))
        if (self._card.major, self._card.minor) < (major, minor):
            return f"it needs compute capability {major}.{minor}"
        return None

    def type_of(self, dtype: str) -> torch.dtype:
        if dtype == "fp8" and (self._amd_arch or "").startswith("gfx94"):
            return torch.float8_e4m3fnuz
        return _TYPES[dtype]

    @contextmanager
    def precision(self, dtype: str) -> Iterator[None]:
        """Allow TF32 for the dtype tf32 alone, whatever the process had allowed."""
        backends: Any = torch.backends
        # Since torch 2.9 there is a new switch, and reading the old one fails once that is set.
        if hasattr(backends.cuda.matmul, "fp32_precision"):
            switches, key = [backends.cuda.matmul, backends.cudnn.conv], "fp32_precision"
            wanted: object = "tf32" if dtype == "tf32" else "ieee"
        else:
            switches, key = [backends.cuda.matmul, backends.cudnn], "allow_tf32"
            wanted = dtype == "tf32"
        before = [(switch, getattr(switch, key)) for switch in switches] if self.is_gpu else []
        try:
            for switch, _ in before:
                setattr(switch, key, wanted)
            yield
        finally:
            for switch, value in before:
                setattr(switch, key, value)

    def free_bytes(self) -> int:
        if self.is_gpu:
            torch.cuda.empty_cache()
            return int(torch.cuda.mem_get_info(self.device)[0])
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return int((host.free_bytes() or _DEFAULT_FREE_BYTES) * _USABLE_HOST_MEMORY) // local_ranks

    @contextmanager
    def memory_limit(self, most_bytes: int | None) -> Iterator[None]:
        """Cap the memory, so that running out of it raises, on a CPU too."""
        room = min(self.free_bytes(), most_bytes or 2**62)
        if not self.is_gpu:
            with host.memory_limit(room):
                yield
            return
        share = min(1.0, (most_bytes or 2**62) / self._card.total_memory)
        torch.cuda.set_per_process_memory_fraction(share, self.device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, self.device)

    def readings(self) -> dict[str, float]:
        """The clock, power and temperature, as far as the driver gives them."""
        values = {"sm_clock_hz": 0.0 if self.is_gpu else host.clock_hz() or 0.0}
        if self.is_gpu:
            with suppress(Exception):
                values["sm_clock_hz"] = torch.cuda.clock_rate(self.device) * 1e6
            with suppress(Exception):
                # Milliwatts, but watts from some of torch's builds for ROCm.
                power = torch.cuda.power_draw(self.device)
                values["power_w"] = power / 1000 if power > _MOST_WATTS else float(power)
            with suppress(Exception):
                values["temperature_c"] = float(torch.cuda.temperature(self.device))
        return {name: value for name, value in values.items() if value}

    def software(self) -> dict[str, str]:
        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        if not self.is_gpu:
            return versions | {"threads": str(self.units)}
        runtimes = {"rocm": torch.version.hip, "cuda": torch.version.cuda}
        return versions | {name: version for name, version in runtimes.items() if version}


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
