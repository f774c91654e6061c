"""Several modules that one step calls, as one module for the tracer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from flopsight.pytorch.tracer.values import mapped


def kept(value: Any) -> Any:
    """An argument for a later trace, which holds on to no activation and no graph."""

    def light(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.requires_grad:
            return tensor
        shape = getattr(tensor, "_local_tensor", tensor).shape
        return torch.ones((), dtype=tensor.dtype, device="cpu").expand(shape).requires_grad_()

    return mapped(dict(value) if isinstance(value, Mapping) else value, torch.Tensor, light)


class Replay(nn.Module):
    """Its keywords are each call's number, a space, and the argument's name or place."""

    def __init__(self, calls: Sequence[tuple[nn.Module, tuple[Any, ...], dict[str, Any]]]) -> None:
        super().__init__()
        self.order: list[str] = []
        self.label = " + ".join(dict.fromkeys(type(module).__name__ for module, _, _ in calls))
        names: dict[nn.Module, str] = {}
        for module, _, _ in calls:
            name = names.setdefault(module, f"{type(module).__name__}_{len(names)}")
            self.add_module(name, module)
            self.order.append(name)

    @staticmethod
    def keywords(
        calls: Sequence[tuple[nn.Module, tuple[Any, ...], dict[str, Any]]],
    ) -> dict[str, Any]:
        return {
            f"{number} {name}": value
            for number, (_, args, kwargs) in enumerate(calls)
            for name, value in (*enumerate(args), *kwargs.items())
        }

    def forward(self, **given: Any) -> list[Any]:
        results = []
        for number, name in enumerate(self.order):
            own = {k.partition(" ")[2]: v for k, v in given.items() if k.startswith(f"{number} ")}
            args = [own.pop(key) for key in list(own) if key.isdecimal()]
            result = getattr(self, name)(*args, **own)
            loss = result.get("loss") if isinstance(result, Mapping) else None
            results.append(result if loss is None else loss)
        return results
