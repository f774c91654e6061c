"""Triton kernels that multiply matrices. The others, such as Liger's norms, have no model FLOPs."""

import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from flopsight.pytorch.patching import Patches
from flopsight.pytorch.wrappers import has_base_class

# The interpreter runs kernels on a CPU.
_KERNEL_CLASSES = (
    ("triton.runtime.jit", "JITFunction"),
    ("triton.runtime.interpreter", "InterpretedFunction"),
)
_MATMUL_FUNCTIONS = frozenset(("dot", "dot_scaled", "warpgroup_mma", "tcgen05_mma"))


def on_matmul_launch(patches: Patches, launched: Callable[[str], None]) -> None:
    """Tell `launched` the name of each such kernel that runs, if Triton is imported by now."""

    def launch_begins(args: Any, kwargs: Any) -> None:
        if not kwargs.get("warmup") and (name := matmul_kernel_name(args[0])):
            launched(name)

    for home, name in _KERNEL_CLASSES:
        if kernel_class := getattr(sys.modules.get(home), name, None):
            patches.listen(kernel_class, "run", launch_begins)


def matmul_kernel_in_graph(launch: Any) -> str | None:
    """`matmul_kernel_name` for a node of Dynamo's graph, which has the kernel by its number."""
    table = sys.modules["torch._higher_order_ops.triton_kernel_wrap"].kernel_side_table
    return matmul_kernel_name(table.get_kernel(launch.kwargs["kernel_idx"]))


def matmul_kernel_name(kernel: Any) -> str | None:
    """None for a kernel that multiplies no matrices."""
    function = _python_function(kernel)
    return function.__name__ if function and _multiplies(function) else None


def _python_function(kernel: Any) -> FunctionType | None:
    """`triton.jit`, `autotune` and `heuristics` each keep what they wrap as `fn`."""
    if not has_base_class(kernel, "KernelInterface"):
        return None
    while not isinstance(kernel, FunctionType) and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel if isinstance(kernel, FunctionType) else None


@lru_cache(maxsize=1024)
def _multiplies(kernel: FunctionType) -> bool:
    """Whether the kernel, or any Triton function that it calls, uses `tl.dot`."""
    functions = [kernel]
    for function in functions:
        names = set(_names(function.__code__))
        if not names.isdisjoint(_MATMUL_FUNCTIONS):
            return True
        functions += [callee for callee in _callees(function, names) if callee not in functions]
    return False


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _callees(function: FunctionType, names: set[str]) -> Iterator[FunctionType]:
    """It may name one directly, or as a member of a module of the job's own."""
    named = [function.__globals__.get(name) for name in names]
    for module in [value for value in named if isinstance(value, ModuleType)]:
        if module.__name__.partition(".")[0] != "triton":
            named += [vars(module).get(name) for name in names]
    return filter(None, map(_python_function, named))
