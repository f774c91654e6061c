"""A command's flags, from its function's options, and the forms in which its result is printed."""

import json
import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, _ActionsContainer
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flopsight.api.options.declaration import Section, flag, options_of
from flopsight.core.errors import InputError
from flopsight.reports.result import Result

_SEVERAL_VALUES: dict[str, dict[str, Any]] = {
    "one": {},
    "several": {"nargs": "+", "action": "extend"},
    "repeated": {"action": "append"},
}


def add_options(parser: ArgumentParser, function: Callable[..., Any]) -> None:
    """A flag for each option of a function in `api`. One that is not given is not passed on."""
    sections: dict[Section | None, _ActionsContainer] = {None: parser}
    for keyword, option in options_of(function).items():
        if option.section and option.section not in sections:
            sections[option.section] = parser.add_argument_group(*option.section)
        kind: dict[str, Any] = {"action": "store_true"}
        if option.metavar:
            kind = {"metavar": option.metavar, **_SEVERAL_VALUES[option.takes]}
        sections[option.section].add_argument(
            flag(keyword),
            *option.aliases,
            help=option.help.replace("%", "%%"),
            default=SUPPRESS,
            **kind,
        )


def add_json(parser: _ActionsContainer) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")


def add_html(parser: ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", type=PageFile, help="also write one page")


class PageFile:
    """It is tried before any work, and no other file than such a page is ever replaced."""

    def __init__(self, name: str) -> None:
        if name == "-":
            raise ArgumentTypeError("give the name of a file")
        self._path = Path(name).expanduser()
        try:
            was_there = self._path.exists()
            with self._path.open("ab+") as file:
                file.seek(0)
                head = file.read(256)
            if not was_there:
                self._path.unlink()
        except OSError as error:
            raise ArgumentTypeError(f"cannot write {name}: {error.strerror}") from None
        if head and b'name="generator" content="flopsight"' not in head:
            raise ArgumentTypeError(f"{name} exists, and is no page of flopsight's to replace")

    def write(self, result: Result) -> None:
        try:
            self._path.write_text(result.to_html(), encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}.") from None


def add_report_forms(parser: ArgumentParser) -> None:
    add_html(parser)
    output = parser.add_mutually_exclusive_group()
    add_json(output)
    output.add_argument("--markdown", action="store_true", help="print it for a pull request")


def emit(
    result: Result, as_json: bool, markdown: bool = False, html: PageFile | None = None
) -> int:
    """Returns the exit status."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    elif markdown:
        print(result.to_markdown())
    else:
        from flopsight.reports.text import show

        show(result)
    if html:
        html.write(result)
    gate = getattr(result, "gate", None)
    return 1 if gate and not gate.passed else 0
