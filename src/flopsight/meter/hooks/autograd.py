"""Reading autograd's graph, and the state of a running backward pass."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from flopsight.counting.tracer.values import tensors_under

_MOST_OUTPUTS = 16


def output_nodes(result: Any) -> list[Any]:
    """The autograd nodes through which a backward pass reaches a model's `result`."""
    if isinstance(result, torch.Tensor):
        outputs = [result]
    elif isinstance(result, dict) and "logits" in result:
        # The rest of a transformers model's output, its cache above all, is slow to walk.
        outputs = [value for value in result.values() if isinstance(value, torch.Tensor)]
        if "hidden_states" in result:
            outputs += tensors_under(result["hidden_states"])[-1:]
    else:
        outputs = tensors_under(result)
    try:
        return [node for output in outputs if (node := output.grad_fn)][:_MOST_OUTPUTS]
    except RuntimeError:  # One is an unused view, whose base has been changed in place since.
        return []


def graph_nodes(losses: Any) -> Iterator[Any]:
    """The nodes that a backward pass can reach from `losses`, which are tensors or edges."""
    waiting = [loss.grad_fn if isinstance(loss, torch.Tensor) else loss.node for loss in losses]
    seen: set[Any] = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


def is_custom_function(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.FunctionCtx)


def stores_a_gradient(node: Any) -> bool:
    return isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def is_compiled(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def in_gradient_hook() -> bool:
    """In a backward pass: whether the running code is the job's hook, and no checkpoint's."""
    if is_custom_function(torch._C._current_autograd_node()):
        return False
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame is None
