"""Lets the CUDA graph job run on a CPU, through torch's own `torch.cuda.graph` and `CUDAGraph`.

Only the C++ base class and the streams are replaced. As in CUDA, a capture changes no tensor and
refuses to read one, and a replay runs the captured operators on the same memory, past all hooks.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


@dataclass(kw_only=True)
class CapturedOperator:
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None

    def written_arguments(self) -> Iterator[Tensor]:
        names = [argument.name for argument in self.operator._schema.arguments]
        values = dict(zip(names, self.args, strict=False)) | self.kwargs
        for argument in self.operator._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                yield from _tensors(values.get(argument.name))

    def run_again(self) -> None:
        if self.operator.is_view:
            return
        if "mm" in self.operator.name() or "attention" in self.operator.name():
            # Straight to the kernel, since the meter would not see the matmuls of a real replay.
            result = self.operator.redispatch(_CPU_KERNEL, *self.args, **self.kwargs)
        else:
            result = self.operator(*self.args, **self.kwargs)
        for captured, fresh in zip(_tensors(self.result), _tensors(result), strict=True):
            captured.copy_(fresh)


class Recording(TorchDispatchMode):
    """The operators of one graph. They have to run to give results, so their writes are undone."""

    def __init__(self) -> None:
        super().__init__()
        self._operators: list[CapturedOperator] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if operator.namespace != "aten":
            return operator(*args, **kwargs)
        captured = CapturedOperator(operator=operator, args=args, kwargs=kwargs)
        self._overwritten += [(each, each.clone()) for each in captured.written_arguments()]
        captured.result = operator(*args, **kwargs)
        self._operators.append(captured)
        return captured.result

    @torch.no_grad()
    def undo_writes(self) -> None:
        while self._overwritten:
            tensor, before = self._overwritten.pop()
            tensor.copy_(before)

    @torch.no_grad()
    def replay(self) -> None:
        for captured in self._operators:
            captured.run_again()


class Stream:
    """A CPU runs each operator at once, so there is nothing to wait for."""

    def wait_stream(self, other: "Stream") -> None:
        pass


def install() -> None:
    """Changes `torch.cuda` for the rest of the process."""
    capturing: list[Recording] = []

    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        graph.recording = Recording()
        capturing.append(graph.recording.__enter__())

    def capture_end(graph: Any) -> None:
        capturing.pop().__exit__(None, None, None)
        graph.recording.undo_writes()

    base_class, graph_class = torch._C._CUDAGraph, torch.cuda.CUDAGraph
    base_class.capture_begin = capture_begin
    base_class.capture_end = capture_end
    base_class.replay = lambda graph: graph.recording.replay()
    if not torch.backends.cuda.is_built():
        # The base class is then a placeholder, which refuses to make an instance.
        base_class.__new__ = lambda subclass, *args: object.__new__(subclass)
    # This leaves out the C++ constructor, which needs a device.
    torch.cuda.CUDAGraph = lambda: graph_class.__new__(graph_class)
    torch.cuda.Stream = torch.cuda.current_stream = Stream
    torch.cuda.stream = lambda stream: nullcontext()
    torch.cuda.synchronize = torch.cuda.empty_cache = torch._C._host_emptyCache = lambda: None
    torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: bool(capturing)


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
