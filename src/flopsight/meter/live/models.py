"""What the meter knows of each model that a job calls. None of it keeps the model alive."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any
from weakref import ref

from torch import nn

from flopsight.core.errors import InputError
from flopsight.core.model import Model
from flopsight.counting.megatron import is_causal_model
from flopsight.counting.source import CountableModel
from flopsight.meter import batch_inputs, batches
from flopsight.meter.frameworks import megatron, torchtitan
from flopsight.meter.live.padding.memory import PaddingMemory
from flopsight.meter.live.routes.conditional_weights import ConditionalWeights
from flopsight.meter.live.routes.known_routes import KnownRoutes
from flopsight.meter.live.weight_slots import WeightSlot, trainable_flags, weight_slots
from flopsight.pytorch.wrappers import (
    argument_names,
    class_name,
    find_transformers_model,
    frozen_but_differentiated,
)

_CACHED_STRUCTURE = (
    "paths",
    "paths_with_dropped_gradient",
    "embedding_shapes",
    "only_embeds",
    "token_embedding_path",
    "weight_paths",
    "weight_shapes",
    "stacked_shapes",
    "expert_banks",
)
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def without_layer_numbers(path: str) -> str:
    return _LAYER_NUMBER.sub("*", path)


def is_within(path: str, parent: str) -> bool:
    return not parent or path == parent or path.startswith(f"{parent}.")


def matrix_shape(weight: Any) -> tuple[int, int]:
    """The two sides of a weight as a matmul sees them, the shorter first."""
    first, second = weight.shape[-2:]
    return min(first, second), max(first, second)


@dataclass(frozen=True, kw_only=True)
class ExpertBank:
    """Modules of one shape that may be the experts of a mixture, at each of `paths`.

    They are experts only if a call also makes a top-k choice among as many options.
    """

    experts: int
    weights_per_expert: int
    matrix_shapes: frozenset[tuple[int, int]]
    paths: tuple[str, ...] = ()


class LiveModel:
    """A module that the job calls itself.

    Its `owner` is the model that the report names. That is the module itself, unless it is a part
    of a larger one, as the encoder of a VAE or the base of a PEFT model is.
    """

    def __init__(
        self, module: nn.Module | None, owner: "LiveModel | None" = None, name: str = "model"
    ) -> None:
        self.module = ref(module) if module is not None else lambda: None
        # The module with its DDP or FSDP wrapper, as it was first called.
        self.wrapped = self.module
        self.owner = owner or self
        self.name = name if module is None else class_name(module)
        self.argument_names = [] if module is None else argument_names(module)
        self._framework_arguments: (
            Callable[[Any, batch_inputs.BatchParts], batch_inputs.BatchParts] | None
        ) = None
        # Megatron's interleaved schedule gives a rank several chunks of one model.
        self.virtual_stage: int | None = None if module is None else vars(module).get("vp_stage")
        if is_causal_model(module):
            self._framework_arguments = megatron.batch_arguments
        elif torchtitan.is_decoder(module):
            self._framework_arguments = torchtitan.batch_arguments
        config = getattr(module is not None and find_transformers_model(module), "config", None)
        self.is_of_transformers = config is not None
        self.has_decoder = _is_whole_encoder_decoder(config, self.argument_names)
        self._special_ids = {
            name: special_id
            for name in (batches.PADDING_ID, batches.END_OF_TEXT_ID)
            if self.has_decoder and type(special_id := getattr(config, name, None)) is int
        }
        self.width: int | None = getattr(config, "hidden_size", None)
        self.compilations = 0
        self.routes = KnownRoutes()
        self.conditional_weights = ConditionalWeights(self.module)
        # Stands for the module, and changes when a copy takes its place.
        self.copy = object()
        self.head_skips_unlabelled = False
        # Whether it has been called as a head, on the hidden states of another call's tokens.
        self.takes_hidden_states = False
        # Whether it has been given other vectors in their place. Any later match is then chance.
        self.takes_other_vectors = False
        # By the names of a call's arguments.
        self.padding: dict[tuple[str, ...], PaddingMemory] = defaultdict(PaddingMemory)
        # Submodules whose matmuls have been seen to run on something other than the tokens.
        self.paths_without_tokens: set[str] = set()
        # The same for single matmuls, by the names of the call's arguments. A site is a submodule's
        # path, and a weight's shape or a side of its attention.
        self.sites_without_tokens: dict[tuple[str, ...], set[object]] = defaultdict(set)
        # The names and numbers of axes of a call's inputs, if one was seen not to be of tokens.
        self.inputs_beyond_tokens: set[tuple[tuple[str, ...], tuple[int, ...]]] = set()
        # The sliding window or the chunk that a submodule's attention has been seen to have.
        self.local_masks: dict[str, str] = {}
        # Since a weight was last frozen or unfrozen.
        self.calls_since_freezing = 0
        self._flags = b""
        self._weights: list[WeightSlot] | None = None

    def arguments_by_name(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> batch_inputs.BatchParts:
        """Those of a call of the module."""
        arguments = batch_inputs.arguments_by_name(self.argument_names, args, kwargs)
        if self._framework_arguments:
            arguments = self._framework_arguments(self.module(), arguments)
        elif self._special_ids and arguments.get("labels") is None:
            arguments = {**arguments, **self._special_ids}
        return arguments

    def trainable_flags(self) -> bytes:
        """One byte for each weight. It is asked at most calls, so the modules are not walked."""
        if self._weights is None:
            self._weights = weight_slots(self.module())
        flags = trainable_flags(self._weights)
        self.calls_since_freezing = self.calls_since_freezing + 1 if flags == self._flags else 0
        self._flags = flags
        return flags

    def is_in_train_mode(self) -> bool:
        return bool(getattr(self.module(), "training", False))

    def forget_structure(self) -> None:
        """The job may have added or replaced modules, as adapters and lazy modules do."""
        self._weights = None
        self.conditional_weights.forget_structure(self.module)
        for name in _CACHED_STRUCTURE:
            vars(self).pop(name, None)

    def take_copy(self, module: nn.Module) -> None:
        """The module has been freed, and this one is built just like it."""
        self.module = self.wrapped = ref(module)
        self.copy = object()
        self.forget_structure()

    def pricing_revision(self, argument_names: tuple[str, ...]) -> int:
        """Grows when a layer is found to work on another input than it was taken to."""
        sites = self.sites_without_tokens.get(argument_names, ())
        return len(self.paths_without_tokens) + len(sites) + self.padding[argument_names].revision

    def holds(self, other: "LiveModel") -> bool:
        return id(other.module()) in self.paths

    def has_layer_of_width(self, width: int) -> bool:
        """Whether one of its layers takes or makes vectors that are so wide."""
        return width == self.width or any(width in shape[:2] for shape in self.weight_shapes)

    def nearest_with_matrices(self, path: str) -> str:
        """A submodule with no weights, such as attention's kernel, works on those around it."""
        holders = [holder for paths in self.weight_paths.values() for holder in paths]
        while path and not any(is_within(holder, path) for holder in holders):
            path = path.rpartition(".")[0]
        return path

    def parameter_counts(self) -> tuple[int, int]:
        """All parameters, and the trainable ones."""
        total = trainable = 0
        for _, weight in self._named_weights():
            size = getattr(weight, "ds_numel", None) or weight.numel()
            total += size
            if weight.requires_grad:
                trainable += size
        return total, trainable

    @cached_property
    def paths(self) -> dict[int, str]:
        """Each submodule's name, by its `id`."""
        module = self.module()
        return {} if module is None else {id(part): path for path, part in module.named_modules()}

    @cached_property
    def embedding_shapes(self) -> set[tuple[int, ...]]:
        module = self.module()
        parts = () if module is None else module.modules()
        return {tuple(part.weight.shape) for part in parts if isinstance(part, nn.Embedding)}

    @cached_property
    def only_embeds(self) -> bool:
        """Whether it has embedding tables, and no other matrices."""
        return bool(self.embedding_shapes) and self.weight_shapes <= self.embedding_shapes

    @cached_property
    def token_embedding_path(self) -> str | None:
        """That of the embedding with the most rows."""
        module = self.module()
        parts = () if module is None else module.named_modules()
        rows = {path: part.num_embeddings for path, part in parts if isinstance(part, nn.Embedding)}
        return max(rows, key=rows.__getitem__, default=None)

    @cached_property
    def paths_with_dropped_gradient(self) -> set[str]:
        """The layers whose weight is frozen, and whose gradient is computed all the same."""
        wrapped = self.wrapped()
        layers = [] if wrapped is None else frozen_but_differentiated(wrapped)
        return {self.paths[id(layer)] for layer in layers if id(layer) in self.paths}

    @cached_property
    def weight_paths(self) -> dict[tuple[int, int], list[str]]:
        """The submodules that hold a matrix of each shape. Compiled code shows shapes alone."""
        found: dict[tuple[int, int], list[str]] = {}
        for name, weight in self._named_weights(with_tied=True):
            if weight.ndim in (2, 3):
                found.setdefault(matrix_shape(weight), []).append(name.rpartition(".")[0])
        return found

    @cached_property
    def weight_shapes(self) -> set[tuple[int, ...]]:
        """Of its matrices and its convolutions' kernels."""
        return {tuple(weight.shape) for _, weight in self._named_weights() if weight.ndim > 1}

    @cached_property
    def stacked_shapes(self) -> set[tuple[int, ...]]:
        """Of each 3-D weight: how many matrices it has, and their shape."""
        weights = (weight for _, weight in self._named_weights() if weight.ndim == 3)
        return {(len(weight), *matrix_shape(weight)) for weight in weights}

    @cached_property
    def expert_banks(self) -> list[ExpertBank]:
        module = self.module()
        paths: dict[ExpertBank, list[str]] = {}
        for path, part in module.named_modules() if module is not None else ():
            if bank := _expert_bank(part):
                paths.setdefault(bank, []).append(path)
        return [replace(bank, paths=tuple(own)) for bank, own in paths.items()]

    @cached_property
    def described(self) -> Model | None:
        """The model as a config reader describes it, if one covers it."""
        module = self.module()
        if module is None or find_transformers_model(module) is None:
            return None
        with suppress(InputError):
            return CountableModel(module).model
        return None

    def _named_weights(self, with_tied: bool = False) -> list[tuple[str, nn.Parameter]]:
        module = self.module()
        named = () if module is None else module.named_parameters(remove_duplicate=not with_tied)
        return [(name, weight) for name, weight in named if not nn.parameter.is_lazy(weight)]


def _is_whole_encoder_decoder(config: object, argument_names: list[str]) -> bool:
    """False for its encoder or its decoder alone, which share its config."""
    takes_ids = "input_ids" in argument_names
    is_one_side = takes_ids and "decoder_input_ids" not in argument_names
    return bool(getattr(config, "is_encoder_decoder", False)) and not is_one_side


def _expert_bank(module: nn.Module) -> ExpertBank | None:
    """Experts are stacked in 3-D weights, or listed as modules of one size."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        experts = [_matrices(expert) for expert in module.children()]
        sizes = {sum(matrix.numel() for matrix in matrices) for matrices in experts}
        if len(experts) < 2 or len(sizes) > 1 or not experts[0]:
            return None
        count, matrices = len(experts), experts[0]
    else:
        own = module.parameters(recurse=False)
        matrices = [w for w in own if not nn.parameter.is_lazy(w) and w.ndim == 3]
        if not matrices or len(matrices[0]) < 2 or hasattr(module, "kernel_size"):
            return None
        count = len(matrices[0])
    return ExpertBank(
        experts=count,
        weights_per_expert=sum(prod(matrix.shape[-2:]) for matrix in matrices),
        matrix_shapes=frozenset(map(matrix_shape, matrices)),
    )


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    return [w for w in module.parameters() if not nn.parameter.is_lazy(w) and w.ndim == 2]
