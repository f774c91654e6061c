"""Reading a job's mappings without running its code."""

from collections import ChainMap, UserDict
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType, MemberDescriptorType
from typing import Any


def stored_items(mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """What a mapping holds. Its own `__getitem__` may decode, augment or draw random numbers.

    One that is no dict keeps its items in a dict, as `UserDict` does, or as its attributes.
    """
    if type(mapping) is dict:
        return mapping
    if isinstance(mapping, dict):
        return dict(dict.items(mapping))
    if isinstance(mapping, UserDict):
        return stored_items(mapping.data)
    if isinstance(mapping, ChainMap):
        return ChainMap(*(dict(stored_items(each)) for each in mapping.maps))
    if isinstance(mapping, MappingProxyType):
        return mapping
    attributes = _attributes(mapping)
    for held in (attributes, *attributes.values()):
        if isinstance(held, dict) and any(map(_is_array, dict.values(held))):
            return stored_items(held)
    return attributes


def _attributes(owner: object) -> dict[str, Any]:
    attributes = dict(getattr(owner, "__dict__", {}))
    for kind in type(owner).__mro__:
        for name, slot in vars(kind).items():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    attributes[name] = slot.__get__(owner)
    return attributes


def _is_array(value: object) -> bool:
    return hasattr(type(value), "shape")
