"""Keeping Triton kernels from being launched during a trace on the meta device.

A meta tensor's address is 0. Triton takes that for a valid pointer, and the illegal memory access
that follows ruins the process's CUDA context for good.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

from flopsight.counting.tracer.graph import Graph


@contextmanager
def launches_skipped(graph: Graph) -> Iterator[None]:
    """The tracing thread's launches do nothing, and are listed in `graph.skipped_kernels`."""
    thread = threading.get_ident()

    def skipping(run: Callable[..., Any]) -> Callable[..., Any]:
        def run_unless_tracing(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return run(kernel, *args, **kwargs)
            graph.skipped_kernels[_kernel_name(kernel)] = None
            return None

        return run_unless_tracing

    with ExitStack() as stack:
        if graph.meta:
            for kind in _kernel_classes():
                if "run" in vars(kind):
                    stack.enter_context(patch.object(kind, "run", skipping(kind.run)))
        yield


def _kernel_classes() -> list[Any]:
    """Plain, autotuned and heuristic kernels. For each, `kernel[grid](...)` calls `run`."""
    try:
        # A model may import Triton only inside its forward pass, which would be too late.
        jit = import_module("triton.runtime.jit")
    except ImportError:
        return []
    classes = [jit.KernelInterface]
    for kind in classes:
        classes.extend(kind.__subclasses__())
    return list(dict.fromkeys(classes))


def _kernel_name(kernel: Any) -> str:
    """Each of Triton's decorators keeps what it wraps as `fn`."""
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return str(getattr(kernel, "__name__", type(kernel).__name__))
