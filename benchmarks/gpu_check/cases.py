"""The cases, in the order in which they run. Those that compile come last, as the slowest."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from gpu_check import bench, counting, timing
from gpu_check.checks import Check
from gpu_check.launcher import Job, Launcher
from gpu_check.machine import Machine

Checks = Callable[[Launcher], Iterator[Check]]


@dataclass(frozen=True, kw_only=True)
class Case:
    """`checks` runs the case. `skip_reason` says why a machine cannot, or gives None."""

    name: str
    checks: Checks
    skip_reason: Callable[[Machine], str | None] = lambda machine: None


def _lacks_fp8(machine: Machine) -> str | None:
    if machine.card and not machine.has_fp8_cores:
        return "FP8 needs an NVIDIA card of compute capability 8.9 or more."
    return None


def _lacks_nccl(machine: Machine) -> str | None:
    if machine.card and not machine.card.has_nccl:
        return "This torch was built without NCCL."
    return None


def _lacks_triton(machine: Machine) -> str | None:
    return None if machine.software["triton"] else "Triton is not installed."


def _lacks_compiler(machine: Machine) -> str | None:
    """Inductor writes Triton for a GPU, and C++ for a CPU."""
    return _lacks_triton(machine) if machine.card else None


def _lacks_jax(machine: Machine) -> str | None:
    if not find_spec("jax"):
        return "JAX is not installed."
    if machine.card and not find_spec("jax_plugins"):
        return "This JAX has no plugin for a GPU."
    return None


def _causal(script: str, *arguments: str, under_torchrun: bool = False) -> Checks:
    job = Job(script=script, arguments=arguments, under_torchrun=under_torchrun)
    return partial(counting.check_causal_job, job)


CASES = (
    Case(name="bf16", checks=_causal("eager")),
    Case(name="timing", checks=timing.check_timing),
    Case(name="profiler", checks=counting.check_profilers),
    Case(name="fp8", checks=counting.check_fp8, skip_reason=_lacks_fp8),
    Case(name="cuda-graph", checks=_causal("cuda_graph")),
    Case(name="cuda-graph-optimizer", checks=_causal("cuda_graph", "--capture-optimizer")),
    Case(name="nccl", checks=_causal("distributed", under_torchrun=True), skip_reason=_lacks_nccl),
    Case(name="bench-matmul", checks=bench.check_matmul),
    Case(name="bench-memory", checks=bench.check_memory),
    Case(name="triton", checks=_causal("triton_elementwise"), skip_reason=_lacks_triton),
    Case(name="triton-matmul", checks=counting.check_triton_matmul, skip_reason=_lacks_triton),
    Case(name="compile", checks=_causal("compiled"), skip_reason=_lacks_compiler),
    Case(
        name="compile-cuda-graphs",
        checks=_causal("compiled", "--reduce-overhead"),
        skip_reason=_lacks_compiler,
    ),
    Case(name="flex", checks=counting.check_flex, skip_reason=_lacks_compiler),
    Case(name="jax", checks=counting.check_jax, skip_reason=_lacks_jax),
)
