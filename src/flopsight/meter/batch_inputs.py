"""Finding the inputs and masks in whatever a loader or a model's call holds."""

import sys
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from flopsight.core.errors import InputError

Parts = Mapping[str, Any]

_SURE_INPUTS = ("input_ids", "inputs_embeds")
_LIKELY_INPUTS = ("tokens", "input", "inputs", "ids", "idx", "x", "src", "pixel_values")
_MASKS = ("attention_mask", "attn_mask", "input_mask", "inputs_segmentation", "segment_ids")
POSITIONAL = "part "


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def shape_of(value: Any) -> tuple[int, ...] | None:
    if hasattr(value, "shape"):
        return tuple(value.shape)
    if isinstance(value, list | tuple) and value:
        if isinstance(value[0], int):
            return (len(value),)
        if isinstance(value[0], list) and value[0] and isinstance(value[0][0], int):
            return len(value), max(map(len, value))
    return None


def first(parts: Parts, keys: tuple[str, ...]) -> Any:
    return next((value for key in keys if (value := parts.get(key)) is not None), None)


def named(batch: Any) -> Parts:
    """The batch's parts by name. Those of a tuple are numbered."""
    if isinstance(batch, Mapping):
        return batch
    if hasattr(batch, "_asdict"):
        return dict(batch._asdict())
    if is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in fields(batch)}
    if not isinstance(batch, list | tuple) or not batch or _is_list_of_ids(batch):
        return {"input": batch}
    if mapping := next((part for part in batch if isinstance(part, Mapping)), None):
        before = batch[: next(i for i, part in enumerate(batch) if part is mapping)]
        if not any(len(shape_of(part) or ()) > 1 for part in before):
            return mapping
    if isinstance(batch[0], list | tuple) and batch[0] and not shape_of(batch[0]):
        return named(batch[0])
    return {f"{POSITIONAL}{index}": part for index, part in enumerate(batch)}


def arguments_by_name(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Parts:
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
    if holds_parts and not shape_of(first_argument) and not isinstance(first_argument, type):
        del given[next(iter(given))]
        return {**named(first_argument), **given}
    return given


def _is_list_of_ids(batch: Any) -> bool:
    return bool(shape_of(batch)) and not any(hasattr(part, "shape") for part in batch[:2])


def passes(batch: Any) -> list[Parts]:
    """One set of parts for each pass: micro-batches in a list, or chosen and rejected answers."""
    listed = isinstance(batch, list | tuple) and len(batch) > 1
    if listed and all(isinstance(m, Mapping) and m.keys() == batch[0].keys() for m in batch):
        return [parts for micro_batch in batch for parts in passes(micro_batch)]
    parts = named(batch)
    if "input_ids" in parts:
        return [parts]
    keys = [key for key in map(str, parts) if "input_ids" in key and "decoder" not in key]
    if len(keys) > 1 and any("prompt" in key for key in keys):
        raise InputError(
            f"the batch holds {', '.join(keys)}, and how they are joined is not known. Pass what "
            "the model is called with."
        )
    return [
        {name: parts.get(key.replace("input_ids", name)) for name in ("input_ids", _MASKS[0])}
        for key in keys
    ] or [parts]


def main_input(parts: Parts) -> Any:
    """An array of one dimension is an index or a label, where there is a larger one."""
    if (sure := first(parts, _SURE_INPUTS)) is not None:
        return sure
    others = (part for key, part in parts.items() if key != "labels" and "mask" not in str(key))
    arrays = [
        part for part in (*map(parts.get, _LIKELY_INPUTS), *others, mask(parts)) if shape_of(part)
    ]
    return next((part for part in arrays if len(shape_of(part) or ()) > 1), [*arrays, None][0])


def mask(parts: Parts) -> Any:
    return first(parts, _MASKS)


def possible_masks(parts: Parts, ids: Any) -> list[Any]:
    """Parts that may mark padding, or may be labels or a loss mask."""
    return [
        part
        for key, part in parts.items()
        if part is not ids
        and (str(key).startswith(POSITIONAL) or "mask" in str(key))
        and getattr(part, "shape", None) == getattr(ids, "shape", ())
    ]
