"""Products that a job makes outside its modules, such as a head that is fused with its loss."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_VIEWS = ("TBackward", "Transpose", "View", "Reshape", "ToCopy", "Permute", "Expand")
_UNPRICED = ("Bmm", "Baddbmm", "Convolution", "Mv", "Addmv")
_MOST_NODES = 50_000

made_so_far = torch._C._autograd._get_sequence_nr


class Loose:
    """Autograd numbers its nodes in order, so those of a module's call lie in a range."""

    def __init__(self) -> None:
        self.gaps: dict[str, None] = {}
        self._flops: dict[int, tuple[int, ...]] = {}

    def flops(self) -> list[int]:
        """Of the forward pass, and of the gradients of the left and the right operands."""
        return [sum(each[stage] for each in self._flops.values()) for stage in range(3)]

    def walk(self, losses: Any, calls: list[range]) -> None:
        """From a backward pass's start to the results of the modules' `calls`."""
        waiting = [loss.grad_fn for loss in losses if isinstance(loss, torch.Tensor)]
        seen: set[Any] = set()
        while waiting and len(seen) < _MOST_NODES:
            node: Any = waiting.pop()
            if node is None or node in seen or hasattr(node, "variable"):
                continue
            seen.add(node)
            number = node._sequence_nr()
            if any(number in made for made in calls):
                continue
            before, name = [each for each, _ in node.next_functions], node.name()
            waiting += before
            if name in ("MmBackward0", "AddmmBackward0"):
                rows, columns = node._input_metadata[0].shape
                left = "_saved_self_sym_sizes" if name == "MmBackward0" else "_saved_mat1_sym_sizes"
                flops = 2 * rows * getattr(node, left)[1] * columns
                self._flops[number] = flops, *(flops * (each is not None) for each in before[-2:])
            elif name.startswith(_UNPRICED) or isinstance(
                node, torch.autograd.function.FunctionCtx
            ):
                for weight in _weights(before):
                    size = "×".join(map(str, weight.shape))
                    what = name.partition("Backward")[0]
                    self.gaps[f"{what}, which uses a {size} weight outside the model's call"] = None


def _weights(nodes: list[Any]) -> Iterator[torch.Tensor]:
    for node in nodes:
        while node is not None and node.name().startswith(_VIEWS):
            node = node.next_functions[0][0]
        weight = getattr(node, "variable", None)
        if isinstance(weight, nn.Parameter) and weight.ndim > 1:
            yield weight
