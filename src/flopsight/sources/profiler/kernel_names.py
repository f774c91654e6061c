"""Classifying a kernel by its name, with the rules in the user's file and in `kernels.csv`.

The user's patterns are text anywhere in a name. The built-in ones are whole words of the function's
own name, so that "Hadamard" is not "adam", and a parameter's type decides nothing. There, `a*b`
needs both words, `a::` is a word of a namespace, and `all_reduce` also matches `AllReduce` and
`allreduce`. The rows run from the most telling words to the least.
"""

import os
import re
from collections.abc import Iterator
from fnmatch import translate
from functools import cache, lru_cache
from glob import escape
from pathlib import Path

from flopsight.core.errors import InputError, parse_choice
from flopsight.core.files import read_table
from flopsight.core.kernel_classes import CLASSES, UNKNOWN
from flopsight.core.kernel_symbols import parse_kernel_name

FILE_VARIABLE = "FLOPSIGHT_KERNELS"
_LONGEST_NAME = 2000
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_MOST_WORDS_IN_A_PHRASE = 6


class KernelClassifier:
    """Gives a kernel's class from the first rule that matches. The user's rules come first."""

    def __init__(self, user_file: str | os.PathLike[str] | None = None) -> None:
        user_file = user_file or os.environ.get(FILE_VARIABLE)
        rules = _read_rules(Path(user_file).expanduser()) if user_file else ()
        self._user_rules = [(kernel_class, _anywhere(parts)) for kernel_class, parts in rules]

    def __call__(self, name: str) -> str:
        text = name[:_LONGEST_NAME].lower()
        for kernel_class, pattern in self._user_rules:
            if pattern.match(text):
                return kernel_class
        return built_in_class(name)


@lru_cache(maxsize=2**14)
def built_in_class(name: str) -> str:
    namespaces, function, _ = parse_kernel_name(name)
    phrases = _phrases(function)
    for namespace in namespaces:
        phrases |= {f"{phrase}::" for phrase in _phrases(namespace)}
    for kernel_class, needed in _built_in_rules():
        if needed <= phrases:
            return kernel_class
    return UNKNOWN


def _phrases(identifier: str) -> set[str]:
    """Every run of whole words in an identifier, joined and in lower case."""
    words = [word.lower() for word in _WORD.findall(identifier)]
    lengths = range(1, _MOST_WORDS_IN_A_PHRASE + 1)
    return {"".join(words[start : start + n]) for start in range(len(words)) for n in lengths}


@cache
def _built_in_rules() -> list[tuple[str, frozenset[str]]]:
    """Each class, with phrases that a name must all have."""
    return [
        (kernel_class, frozenset(part.replace("_", "") for part in parts))
        for kernel_class, parts in _read_rules(Path(__file__).with_name("kernels.csv"))
    ]


def _anywhere(parts: list[str]) -> re.Pattern[str]:
    return re.compile(translate("*".join(("", *map(escape, parts), ""))))


def _read_rules(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each pattern's class, and its parts in lower case. `;` ends a pattern, and `*` a part."""
    for line, row in read_table(path, ("class", "pattern")):
        where = f"{path}, line {line}"
        kernel_class = parse_choice(
            re.sub("[ _]", "-", row.get("class", "")), CLASSES, f"{where}: the class"
        )
        patterns = [each.strip().lower() for each in row.get("pattern", "").split(";")]
        if not any(patterns):
            raise InputError(f"{where}: there is no pattern. Give a part of the kernel's name.")
        yield from ((kernel_class, pattern.split("*")) for pattern in patterns if pattern)
