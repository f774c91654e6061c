"""Finding the inputs and masks in whatever a loader or a model's call holds."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from flopsight.core.errors import InputError
from flopsight.core.mappings import stored_items

# The tensors and other values of one batch, by name.
BatchParts = Mapping[str, Any]

_SURE_INPUTS = ("input_ids", "inputs_embeds")
_LIKELY_INPUTS = ("tokens", "input", "inputs", "ids", "idx", "x", "src", "pixel_values")
MASKS = ("attention_mask", "attn_mask", "input_mask", "inputs_segmentation", "segment_ids")
POSITIONAL = "part "


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def shape_of(value: Any) -> tuple[int, ...] | None:
    """The shape of an array, or of a list of token ids. Ragged lists are taken as padded."""
    if is_tensor(value) and value.is_nested and str(value.layout) == "torch.strided":
        return None  # Unlike a jagged tensor, it has no shape.
    if isinstance(value, Mapping):
        return None  # One that gives its items as attributes may raise a `KeyError`.
    if hasattr(value, "shape"):
        return tuple(value.shape) if isinstance(value.shape, Iterable) else None
    if isinstance(value, list | tuple) and value:
        if isinstance(value[0], int):
            return (len(value),)
        if isinstance(value[0], list) and value[0] and isinstance(value[0][0], int):
            return len(value), max(map(len, value))
    return None


def first_present(parts: BatchParts, keys: tuple[str, ...]) -> Any:
    """The value of the first of `keys` that the batch has."""
    return next((value for key in keys if (value := parts.get(key)) is not None), None)


def parts_by_name(batch: Any) -> BatchParts:
    """The batch's parts by name. Those of a tuple are numbered."""
    if isinstance(batch, Mapping):
        return batch
    if hasattr(batch, "_asdict"):
        return dict(batch._asdict())
    if is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in fields(batch)}
    if _is_batch_object(batch):
        return dict(vars(batch))
    if not isinstance(batch, list | tuple) or not batch or _is_list_of_ids(batch):
        return {"input": batch}
    if mapping := next((part for part in batch if isinstance(part, Mapping)), None):
        before = batch[: next(i for i, part in enumerate(batch) if part is mapping)]
        if not any(len(shape_of(part) or ()) > 1 for part in before):
            return mapping
    if isinstance(batch[0], list | tuple) and batch[0] and not shape_of(batch[0]):
        return parts_by_name(batch[0])
    return {f"{POSITIONAL}{index}": part for index, part in enumerate(batch)}


def arguments_by_name(
    names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> BatchParts:
    """A call's arguments, given the `names` of its positional ones."""
    if not args and "input_ids" in kwargs:
        return kwargs
    given = dict(zip(names, args, strict=False))
    for index in range(len(names), len(args)):
        given[f"{POSITIONAL}{index}"] = args[index]
    given.update(kwargs)
    first_argument = next(iter(given.values()), None)
    # A model may take the whole batch as one argument.
    holds_parts = isinstance(first_argument, Mapping | list | tuple) or is_dataclass(first_argument)
    if not (holds_parts or _is_batch_object(first_argument)):
        return given
    if shape_of(first_argument) or isinstance(first_argument, type):
        return given
    del given[next(iter(given))]
    parts = {**stored_items(parts_by_name(first_argument)), **given}
    if texts := _nested_texts(parts):
        first_text = stored_items(parts.pop(texts[0]))
        return {**parts, **first_text}
    return parts


def _is_batch_object(value: object) -> bool:
    """Whether it holds its ids as an attribute."""
    return not is_tensor(value) and "input_ids" in getattr(value, "__dict__", ())


def _nested_texts(parts: BatchParts) -> list[str]:
    """The names of the tokenizer's outputs, in a batch that has no other input beside them."""
    if "input_ids" in parts:
        return []
    texts = [
        name
        for name, part in stored_items(parts).items()
        if isinstance(part, Mapping) and "input_ids" in stored_items(part)
    ]
    return texts if texts and len(shape_of(main_input(parts)) or ()) <= 1 else []


def _is_list_of_ids(batch: Any) -> bool:
    return bool(shape_of(batch)) and not any(hasattr(type(part), "shape") for part in batch[:2])


def split_passes(batch: Any) -> list[BatchParts]:
    """One set of parts for each pass: micro-batches in a list, or chosen and rejected answers."""
    listed = isinstance(batch, list | tuple) and len(batch) > 1
    if listed and all(isinstance(m, Mapping) and m.keys() == batch[0].keys() for m in batch):
        return [parts for micro_batch in batch for parts in split_passes(micro_batch)]
    parts = parts_by_name(batch)
    if "input_ids" in parts:
        return [parts]
    if texts := _nested_texts(parts):
        return [parts[name] for name in texts]
    keys = [key for key in map(str, parts) if "input_ids" in key and "decoder" not in key]
    if len(keys) > 1 and any("prompt" in key for key in keys):
        raise InputError(
            f"the batch holds {', '.join(keys)}, and how they are joined is not known. Pass what "
            "the model is called with."
        )
    if not keys:
        return [parts]
    return [
        {
            "input_ids": parts.get(key),
            "attention_mask": parts.get(key.replace("input_ids", "attention_mask")),
        }
        for key in keys
    ]


def main_input(parts: BatchParts) -> Any:
    """The array that gives the batch its size. One of a single dimension may be only a label."""
    if (sure := first_present(parts, _SURE_INPUTS)) is not None:
        return sure
    others = (part for key, part in parts.items() if key != "labels" and "mask" not in str(key))
    arrays = [
        part for part in (*map(parts.get, _LIKELY_INPUTS), *others, mask(parts)) if shape_of(part)
    ]
    for part in arrays:
        if len(shape_of(part) or ()) > 1:
            return part
    return arrays[0] if arrays else None


def mask(parts: BatchParts) -> Any:
    return first_present(parts, MASKS)


def possible_masks(parts: BatchParts, ids: Any) -> list[Any]:
    """Parts that may mark padding, or may be labels or a loss mask."""
    return [
        part
        for key, part in parts.items()
        if part is not ids
        and (str(key).startswith(POSITIONAL) or "mask" in str(key))
        and hasattr(type(part), "shape")
        and part.shape == getattr(ids, "shape", ())
    ]
