"""A model with random weights, from its config, and one step of it on a random batch."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from flopsight.bench.device import Rig
from flopsight.bench.kernels import Run
from flopsight.core.errors import InputError, brief
from flopsight.counting.tracer import build, inputs

_IDS = 100


def outline(config: Mapping[str, Any], name: str) -> Any:
    """With no weights."""
    return _built(config, name, torch.device("meta"), torch.float32)


def _built(config: Mapping[str, Any], name: str, device: torch.device, kind: torch.dtype) -> Any:
    with build.quiet(), build.offline(), device:
        try:
            model, settings = build.resolve(config, name)
            module = model._from_config(settings, **build.in_dtype(kind))
        except (ValueError, TypeError, ImportError, KeyError) as error:
            raise InputError(f"transformers cannot build {name}: {brief(error)}") from None
    return build.with_own_head(module) if config.get("tie_word_embeddings") is False else module


def linear_layers(module: nn.Module) -> Iterator[tuple[str, int, int]]:
    """Each one's name, inputs and outputs."""
    for name, part in module.named_modules():
        if isinstance(part, nn.Linear):
            yield name, part.in_features, part.out_features
        elif type(part).__name__ == "Conv1D":
            inputs, outputs = part.get_parameter("weight").shape
            yield name, inputs, outputs


def sample(module: nn.Module, length: int, target: int) -> dict[str, Any]:
    """The arguments for one sequence, or for one image."""
    try:
        return inputs.made_up(module, length, target).kwargs
    except InputError:
        raise InputError("`bench model` runs models of token ids or of images alone.") from None


class Steps:
    """Training has fp32 weights, autocast and AdamW. Inference has weights in the dtype itself."""

    def __init__(
        self, config: Mapping[str, Any], name: str, rig: Rig, dtype: str, train: bool
    ) -> None:
        self._rig, self._kind, self._train = rig, rig.type_of(dtype), train
        weights = torch.float32 if train else self._kind
        self._module = _built(config, name, rig.device, weights).train(train)
        if train:
            # Nothing is learned, so that the weights stay as random as they began.
            self._optimizer = torch.optim.AdamW(self._module.parameters(), lr=0.0, fused=True)

    def step(self, one: Mapping[str, Any], batch: int) -> Run:
        device, module = self._rig.device, self._module

        def grown(part: torch.Tensor) -> torch.Tensor:
            shape = batch, *part.shape[1:]
            if part.is_floating_point():
                return torch.randn(shape, device=device, dtype=module.dtype)
            size = min(_IDS, module.get_input_embeddings().num_embeddings - 1)
            return torch.randint(size // 2, size, shape, device=device)

        given = {k: grown(v) if isinstance(v, torch.Tensor) else v for k, v in one.items()}

        def infer() -> None:
            with torch.inference_mode():
                module(**given)

        def train() -> None:
            self._optimizer.zero_grad()
            with torch.autocast(device.type, self._kind, self._kind is not torch.float32):
                # Some models give a loss of their own, and the rest scores.
                if (loss := module(**given)[0]).ndim:
                    labels = torch.zeros(loss.shape[:-1].numel(), dtype=torch.long, device=device)
                    loss = nn.functional.cross_entropy(loss.reshape(len(labels), -1), labels)
            loss.backward()
            self._optimizer.step()

        return train if self._train else infer
