"""Typed, checked access to a Hugging Face config."""

from collections.abc import Mapping
from typing import Any

from flopsight.core.errors import InputError

MAX_LAYERS = 10_000
_MAX_SIZE = 2**31


class Config:
    """A config whose values are checked as they are read, with a family's defaults behind them.

    `defaulted` collects the required sizes that were missing, with the default that each took.
    `keys_read` collects the keys of all the sizes that were asked for.
    """

    def __init__(self, data: Mapping[str, Any], name: str) -> None:
        self.data = dict(data)
        self.name = name
        self.defaulted: dict[str, int] = {}
        self.keys_read: set[str] = set()

    def error(self, problem: str, remedy: str = "Correct the config") -> InputError:
        return InputError(f"{self.name}: {problem}. {remedy}.")

    def accept_aliases(self, **usual_keys: str) -> None:
        """Accept other spellings, given as `alias="usual"`. An alias wins, as in transformers."""
        self.keys_read.update(usual_keys)
        for alias, usual in usual_keys.items():
            if self.data.get(alias) is not None:
                self.data[usual] = self.data[alias]

    def refuse_other_spellings(self, key: str, taken: int, spellings: str) -> None:
        """Refuse a default for `key` that a size under one of these other names contradicts."""
        # What transformers saved is what it built, whatever other keys came along.
        if key in self.data or "transformers_version" in self.data:
            return
        for other in spellings.split():
            if type(self.data.get(other)) is int and self.data[other] != taken:
                raise self.error(
                    f"it has {other}, which flopsight does not read", f"Rename it to {key}"
                )

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.optional(key, default, least=least)
        if value is None:
            raise self.error(f"{key} is {'null' if key in self.data else 'missing'}")
        if key not in self.data:
            self.defaulted[key] = value
        return value

    def optional(self, key: str, default: int | None = None, *, least: int = 1) -> int | None:
        """A size that may be null. Only an omitted key takes the default."""
        self.keys_read.add(key)
        value = self.data.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is None:
            return None
        if type(value) is not int or not least <= value <= _MAX_SIZE:
            raise self.error(
                f"{key} must be a whole number from {least} to 2^31, not {repr(value)[:40]}"
            )
        return value

    def size_or_zero(self, key: str, default: int) -> int:
        return self.optional(key, default, least=0) or 0

    def layers(self, key: str, default: int) -> int:
        layers = self.size(key, default)
        if layers > MAX_LAYERS:
            raise self.error(f"{key} is {layers:,}, over the limit of {MAX_LAYERS:,} layers")
        return layers

    def flag(self, key: str, default: bool) -> bool:
        value = self.data.get(key, default)
        if value not in (True, False, None):
            raise self.error(f"{key} must be true or false, not {repr(value)[:40]}")
        return bool(value)

    def text(self, key: str, default: str) -> str:
        value = self.data.get(key)
        if value is not None and not isinstance(value, str):
            raise self.error(f"{key} must be a string, not {repr(value)[:40]}")
        return value or default

    def items(self, key: str, kind: type = int) -> list[Any] | None:
        value = self.data.get(key)
        if value is None:
            return None
        if not isinstance(value, list | tuple) or not all(isinstance(v, kind) for v in value):
            raise self.error(f"{key} must be a list of {kind.__name__}, not {repr(value)[:40]}")
        if len(value) > MAX_LAYERS:
            raise self.error(f"{key} is over the limit of {MAX_LAYERS:,} entries")
        return list(value)

    def layer_types(self, default: list[str], allowed: tuple[str, ...]) -> list[str]:
        """`layer_types` if the config has it, checked against the number of layers."""
        types = self.items("layer_types", str) or default
        if len(types) != len(default):
            raise self.error(f"layer_types has {len(types)} entries for {len(default)} layers")
        if unknown := set(types).difference(allowed):
            raise self.error(f"layer_types has {min(unknown)!r}; this family has {allowed}")
        return types

    def head_width(self, hidden: int, heads: int) -> int:
        """A head's width, in a family whose heads must divide the model's width evenly."""
        if hidden % heads:
            raise self.error(f"the width {hidden} is not a multiple of the {heads} heads")
        return hidden // heads

    @property
    def architecture(self) -> str:
        return str((self.items("architectures", str) or [""])[0])

    @property
    def labels(self) -> int:
        names = self.data.get("id2label")
        return self.size_or_zero("num_labels", len(names) if isinstance(names, dict) else 2)
