"""A model with random weights, from its config, and one step of it on a random batch."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from flopsight.bench.device import BenchRig
from flopsight.bench.window import Operation
from flopsight.core.errors import InputError, describe_error
from flopsight.counting.tracer import build, inputs

_MOST_TOKEN_IDS = 100


def meta_model(config: Mapping[str, Any], name: str) -> Any:
    """The model on the meta device, with no weights."""
    return _build(config, name, torch.device("meta"), torch.float32)


def _build(config: Mapping[str, Any], name: str, device: torch.device, dtype: torch.dtype) -> Any:
    with build.quiet(), build.offline(), device:
        try:
            model, settings = build.resolve_class_and_config(config, name)
            module = model._from_config(settings, **build.dtype_keyword(dtype))
        except (ValueError, TypeError, ImportError, KeyError) as error:
            raise InputError(f"transformers cannot build {name}: {describe_error(error)}") from None
    return build.with_own_head(module) if config.get("tie_word_embeddings") is False else module


def linear_layers(module: nn.Module) -> Iterator[tuple[str, int, int]]:
    """The name, input size and output size of each linear layer."""
    for name, part in module.named_modules():
        if isinstance(part, nn.Linear):
            yield name, part.in_features, part.out_features
        elif type(part).__name__ == "Conv1D":
            in_features, out_features = part.get_parameter("weight").shape
            yield name, in_features, out_features


def sample(module: nn.Module, length: int, target: int) -> dict[str, Any]:
    """The arguments for one sequence, or for one image."""
    try:
        return inputs.make_call_of_length(module, length, target).kwargs
    except InputError:
        raise InputError("`bench model` runs models of token ids or of images alone.") from None


def _loss(output: torch.Tensor) -> Any:
    """Some models return a loss of their own, and the rest return logits."""
    if not output.ndim:
        return output
    labels = torch.zeros(output.shape[:-1].numel(), dtype=torch.long, device=output.device)
    return nn.functional.cross_entropy(output.reshape(len(labels), -1), labels)


class ModelSteps:
    """A model with random weights, which makes a step to time for any batch size.

    Training has fp32 weights, autocast and AdamW. Inference has weights in the dtype itself.
    """

    def __init__(
        self, config: Mapping[str, Any], name: str, rig: BenchRig, dtype: str, train: bool
    ) -> None:
        self._rig, self._train = rig, train
        self._dtype = rig.type_of(dtype)
        weights = torch.float32 if train else self._dtype
        self._module = _build(config, name, rig.device, weights).train(train)
        if train:
            # Nothing is learned, so that the weights stay as random as they began.
            self._optimizer = torch.optim.AdamW(self._module.parameters(), lr=0.0, fused=True)

    def step(self, sample: Mapping[str, Any], batch: int) -> Operation:
        device, module = self._rig.device, self._module

        def randomize(part: torch.Tensor) -> torch.Tensor:
            shape = batch, *part.shape[1:]
            if part.is_floating_point():
                return torch.randn(shape, device=device, dtype=module.dtype)
            size = min(_MOST_TOKEN_IDS, module.get_input_embeddings().num_embeddings - 1)
            return torch.randint(size // 2, size, shape, device=device)

        kwargs = {k: randomize(v) if isinstance(v, torch.Tensor) else v for k, v in sample.items()}

        def infer() -> None:
            with torch.inference_mode():
                module(**kwargs)

        def train() -> None:
            self._optimizer.zero_grad()
            with torch.autocast(device.type, self._dtype, self._dtype is not torch.float32):
                loss = _loss(module(**kwargs)[0])
            loss.backward()
            self._optimizer.step()

        return train if self._train else infer
