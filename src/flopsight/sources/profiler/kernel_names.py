"""Classifying a kernel by its name, with the rules in `kernels.csv` and in the user's file."""

import os
import re
from fnmatch import translate
from glob import escape
from pathlib import Path
from typing import NamedTuple

from flopsight.core.errors import InputError, parse_choice
from flopsight.core.files import read_table
from flopsight.core.kernel_classes import CLASSES, UNKNOWN

FILE_VARIABLE = "FLOPSIGHT_KERNELS"
_LONGEST_NAME = 2000


class _NameRule(NamedTuple):
    """A class for names that hold `text` and, if the rule has wildcards, match `pattern` too."""

    kernel_class: str
    text: str
    pattern: re.Pattern[str] | None


class KernelClassifier:
    """Gives a kernel's class from the first rule that matches. The user's rules come first."""

    def __init__(self, user_file: str | os.PathLike[str] | None = None) -> None:
        user_file = user_file or os.environ.get(FILE_VARIABLE)
        self._rules = _read_rules(Path(user_file).expanduser()) if user_file else []
        self._rules += _read_rules(Path(__file__).with_name("kernels.csv"))

    def __call__(self, name: str) -> str:
        name = name[:_LONGEST_NAME].lower()
        for kernel_class, text, pattern in self._rules:
            if text in name and (pattern is None or pattern.match(name)):
                return kernel_class
        return UNKNOWN


def _read_rules(path: Path) -> list[_NameRule]:
    """Read a table of patterns. One may match anywhere in a name, in any letter case.

    `;` separates patterns, and `*` is the only wildcard. The text before it is a quick filter.
    """
    rules = []
    for line, row in read_table(path, ("class", "pattern")):
        where = f"{path}, line {line}"
        kernel_class = parse_choice(
            re.sub("[ _]", "-", row.get("class", "")), CLASSES, f"{where}: the class"
        )
        patterns = [each.strip().lower() for each in row.get("pattern", "").split(";")]
        if not any(patterns):
            raise InputError(f"{where}: there is no pattern. Give a part of the kernel's name.")
        for first, *rest in (pattern.split("*") for pattern in patterns if pattern):
            wildcard = "*".join(("", *map(escape, (first, *rest)), ""))
            rules.append(
                _NameRule(kernel_class, first, re.compile(translate(wildcard)) if rest else None)
            )
    return rules
