"""Reading a job's mappings without running its code."""

from collections import UserDict
from collections.abc import Mapping
from typing import Any


def stored_items(mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """What a mapping holds. Its own `__getitem__` may decode, augment or draw random numbers.

    One that is no dict keeps its items in a dict, as `UserDict` does, or as its attributes.
    """
    if type(mapping) is dict:
        return mapping
    if isinstance(mapping, dict):
        return dict(dict.items(mapping))
    attributes = getattr(mapping, "__dict__", None)
    if attributes is None:
        return mapping
    if isinstance(mapping, UserDict):
        return stored_items(mapping.data)
    for held in (attributes, *attributes.values()):
        if isinstance(held, dict) and any(map(_is_array, dict.values(held))):
            return stored_items(held)
    return {}


def _is_array(value: object) -> bool:
    return hasattr(type(value), "shape")
