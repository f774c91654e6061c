"""What a kernel does, by its name. The first row that matches decides. The user's come first."""

import os
import re
from fnmatch import translate
from glob import escape
from pathlib import Path

from flopsight.core.errors import InputError, choice
from flopsight.core.files import read_table
from flopsight.core.kernel_classes import CLASSES, UNKNOWN

FILE_VARIABLE = "FLOPSIGHT_KERNELS"
_LONGEST_NAME = 2000


class Classes:
    def __init__(self, own: str | os.PathLike[str] | None = None) -> None:
        own = own or os.environ.get(FILE_VARIABLE)
        paths = [Path(own).expanduser()] if own else []
        self._rows = [
            row for path in (*paths, Path(__file__).with_name("kernels.csv")) for row in _read(path)
        ]

    def __call__(self, name: str) -> str:
        name = name[:_LONGEST_NAME].lower()
        for kind, first, pattern in self._rows:
            if first in name and (pattern is None or pattern.match(name)):
                return kind
        return UNKNOWN


def _read(path: Path) -> list[tuple[str, str, re.Pattern[str] | None]]:
    """A pattern is text that a name holds, in which `*` stands for anything."""
    rows = []
    for line, row in read_table(path, ("class", "pattern")):
        where = f"{path}, line {line}"
        kind = choice(re.sub("[ _]", "-", row.get("class", "")), CLASSES, f"{where}: the class")
        patterns = [each.strip().lower() for each in row.get("pattern", "").split(";")]
        if not any(patterns):
            raise InputError(f"{where}: there is no pattern. Give a part of the kernel's name.")
        for first, *rest in (pattern.split("*") for pattern in patterns if pattern):
            whole = "*".join(("", *map(escape, (first, *rest)), ""))
            rows.append((kind, first, re.compile(translate(whole)) if rest else None))
    return rows
