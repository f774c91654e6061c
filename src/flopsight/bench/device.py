"""The device that a benchmark runs on: a GPU by CUDA or ROCm, or the CPU."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from flopsight.core.errors import InputError
from flopsight.hardware import detect, host, torch_device

_CAPABILITIES = {"fp16": (5, 3), "int8": (7, 5), "tf32": (8, 0), "bf16": (8, 0), "fp8": (8, 9)}
_AMD_PARTS = {"tf32": "gfx94", "fp8": "gfx9[45]|gfx12", "bf16": "gfx9(08|0a|4|5)|gfx1[12]"}
# AMD's last level is not in torch's figure.
_LEAST_GPU_CACHE = 256 * 2**20
_USUAL_FREE = 4 * 2**30
_ROOM = 0.85
_MOST_WATTS = 5000
_TYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "int8": torch.int8,
}


def chosen(name: str | None) -> "Rig":
    """Under torchrun, each rank takes the GPU of its local rank."""
    word = (name or "local").strip().lower()
    if word == "cpu" or (word in ("local", "auto") and not torch.cuda.is_available()):
        return Rig(torch.device("cpu"))
    if not (found := re.fullmatch(r"local|auto|cuda(?::(\d{1,4}))?", word)):
        raise InputError(
            f"--device cannot be {word[:40]!r}: a benchmark runs on this machine. Choose cuda, "
            "cuda:N or cpu."
        )
    if found[1] and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise InputError(f"every rank would take {word}. Leave out --device.")
    count, local = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    if (index := int(found[1] or local)) >= count:
        raise InputError(
            f"torch sees {count} GPUs here, so there is no cuda:{index}. Start one rank for each "
            "GPU, or give --device cpu."
        )
    torch.cuda.set_device(index)
    return Rig(torch.device("cuda", index))


class Rig:
    """A matmul's result is cut into `tile`s, and `units` of them are worked on at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_gpu = device, device.type == "cuda"
        self.described = torch_device.describe(device)
        if self.is_gpu:
            self._card = card = torch.cuda.get_device_properties(device)
            self.name, self.units, self.tile = card.name, card.multi_processor_count, (128, 256)
            self.cache_bytes = max(_LEAST_GPU_CACHE, getattr(card, "L2_cache_size", 0))
        else:
            self.name, self.units, self.tile = (
                detect.cpu().name,
                torch.get_num_threads(),
                (192, 192),
            )
            self.cache_bytes = host.cache_bytes()
        self._architecture = self._card.gcnArchName if self.is_gpu and torch.version.hip else None

    def wait(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self.device)

    def lacks(self, dtype: str) -> str | None:
        """Why the hardware cannot multiply in this precision."""
        if not self.is_gpu:
            return None if host.executes(dtype) else "this CPU has no instructions for it"
        if self._architecture:
            able = re.match(_AMD_PARTS.get(dtype, ""), self._architecture)
            return None if able else f"{self._architecture.partition(':')[0]} does not execute it"
        own, least = (self._card.major, self._card.minor), _CAPABILITIES.get(dtype, (0, 0))
        return None if own >= least else f"it needs compute capability {least[0]}.{least[1]}"

    def type_of(self, dtype: str) -> torch.dtype:
        if dtype == "fp8" and (self._architecture or "").startswith("gfx94"):
            return torch.float8_e4m3fnuz
        return _TYPES[dtype]

    @contextmanager
    def precision(self, dtype: str) -> Iterator[None]:
        """fp32 means fp32, whatever the process had allowed."""
        backends: Any = torch.backends
        switches, key = [backends.cuda.matmul, backends.cudnn], "allow_tf32"
        wanted: object = dtype == "tf32"
        # Since torch 2.9 there is a new switch, and reading the old one fails once that is set.
        if hasattr(backends.cuda.matmul, "fp32_precision"):
            switches, key = [backends.cuda.matmul, backends.cudnn.conv], "fp32_precision"
            wanted = "tf32" if wanted else "ieee"
        before = [(switch, getattr(switch, key)) for switch in switches if self.is_gpu]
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
        sharers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return int((host.free_bytes() or _USUAL_FREE) * _ROOM) // sharers

    @contextmanager
    def within(self, most_bytes: int | None) -> Iterator[None]:
        """Running out of memory raises, on a CPU too."""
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
        """Those that the driver gives."""
        found = {"sm_clock_hz": 0.0 if self.is_gpu else host.clock_hz() or 0.0}
        if self.is_gpu:
            with suppress(Exception):
                found["sm_clock_hz"] = torch.cuda.clock_rate(self.device) * 1e6
            with suppress(Exception):
                # Milliwatts, but watts from some of torch's builds for ROCm.
                power = torch.cuda.power_draw(self.device)
                found["power_w"] = power / 1000 if power > _MOST_WATTS else float(power)
            with suppress(Exception):
                found["temperature_c"] = float(torch.cuda.temperature(self.device))
        return {name: value for name, value in found.items() if value}

    def software(self) -> dict[str, str]:
        found = {"python": platform.python_version(), "torch": str(torch.__version__)}
        if not self.is_gpu:
            return found | {"threads": str(self.units)}
        own = {"rocm": torch.version.hip, "cuda": torch.version.cuda}
        return found | {name: version for name, version in own.items() if version}


def out_of_memory(error: BaseException) -> bool:
    said = "out of memory|allocate memory|bad_alloc|ALLOC_FAILED|could not (create|execute) a prim"
    return isinstance(error, MemoryError) or bool(re.search(said, str(error)))
