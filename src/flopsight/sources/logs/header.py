"""The text before a job's first step, in which frameworks print their settings."""

import re
from collections import deque
from contextlib import suppress

from flopsight.sources.logs.log import Facts

_FIRST, _LAST = 4 * 2**20, 8 * 2**20
_MOST_TRIES = 500
_LARGEST = 2**50
# `key ..... 4`, `key: 4`, `"key": 4`, `key = 4`, and `key  4` where the dots had no room.
_VALUE = r"""[ \t]{0,9}["']?(\[[^\]\n]{0,999}\]|\([^)\n]{0,999}\)|[^\s,"')}]{1,200})"""
_SETTING = re.compile(r"""["']?(?: {0,9}(?:\.{1,99} |[:=])|  )""" + _VALUE)
_OPTION = re.compile("[ =]" + _VALUE)
_DEVICES = (
    r"CUDA capacity: ([^\n]{1,60}?) with \d",
    r"TFRT (TPU[\w ]{1,12})",
    r"GPU \d{1,2}: ([^\n(]{1,60}) \(UUID",
    r"\| {1,3}\d{1,2}  ((?:NVIDIA|Tesla) [\w .-]{1,40}?) {1,30}O(?:n|ff) {1,2}\|",
)


class Gap:
    """The text since the last step line. Of a long one, the beginning and the end are kept."""

    def __init__(self) -> None:
        self._first: list[str] = []
        self._last: deque[str] = deque()
        self._size = 0

    def add(self, text: str) -> None:
        (self._first if self._size < _FIRST else self._last).append(text)
        self._size += len(text)
        while len(self._last) > 1 and self._size > _FIRST + _LAST:
            self._size -= len(self._last.popleft())

    def header(self) -> "Header":
        return Header("\n".join((*self._first, *self._last)))


class Header:
    """The last value that is printed counts, since overrides follow defaults."""

    def __init__(self, text: str) -> None:
        self.text = text

    def value(self, *keys: str) -> str | None:
        """That of the first of `keys` that is set."""
        found = (self._value(key) for key in keys)
        return next((each for each in found if each not in (None, "None", "null")), None)

    def _value(self, key: str) -> str | None:
        text, end = self.text, len(self.text)
        for _ in range(_MOST_TRIES):
            if (end := text.rfind(key, 0, end)) < 0:
                break
            before = text[max(0, end - 80) : end].rpartition("\n")[2]
            if not (re.search(r"\w$", before) or "#" in before):
                pattern = _OPTION if before.endswith("--") else _SETTING
                if match := pattern.match(text, end + len(key)):
                    return match[1]
        return None

    def size(self, *keys: str) -> int | None:
        return next(filter(None, (_whole(self.value(key)) for key in keys)), None)

    def flag(self, *keys: str) -> bool | None:
        value = self.value(*keys)
        return None if value is None else value.lower() not in ("false", "0")

    def words(self, pattern: str) -> str | None:
        found: list[str] = re.findall(pattern, self.text)
        return found[-1].strip() if found else None

    def count(self, *patterns: str) -> int | None:
        return next(filter(None, (_whole(self.words(pattern)) for pattern in patterns)), None)

    def number(self, pattern: str) -> float | None:
        with suppress(ValueError):
            return number if 0 < (number := float(self.words(pattern) or "")) < 1e30 else None
        return None

    def common(self) -> Facts:
        """What launchers and scripts print under any framework."""
        return Facts(
            device=next(filter(None, map(self.words, _DEVICES)), None),
            devices=self.count(r"registered\. Starting with (\d+) proc", r"dist_world_size=(\d+)"),
            name=self.value("model_name_or_path"),
            lora=bool(self.size("lora_r", "lora_rank", "lora_dim"))
            or self.value("peft_scheme", "finetuning_type") == "lora"
            or None,
        )


def _whole(text: str | None) -> int | None:
    with suppress(ValueError):
        number = float((text or "").strip("[]").replace(",", ""))
        return int(number) if 1 <= number < _LARGEST and number.is_integer() else None
    return None
