"""What the commands share: flags made from a function's options, and printing a result."""

import json
import sys
from argparse import (
    SUPPRESS,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    _ActionsContainer,
)
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flopsight.api.options.declaration import HelpSection, flag, options_of
from flopsight.core.errors import InputError
from flopsight.reports.result import Result, document_of

# argparse's settings for each value of `Option.takes`.
_ARITY_SETTINGS: dict[str, dict[str, Any]] = {
    "one": {},
    "several": {"nargs": "+", "action": "extend"},
    "repeated": {"action": "append"},
}


def add_options(parser: ArgumentParser, function: Callable[..., Any]) -> None:
    """Add a flag for each option of a function in `api`. Only given flags are passed on to it."""
    sections: dict[HelpSection | None, _ActionsContainer] = {None: parser}
    for keyword, option in options_of(function).items():
        if option.section and option.section not in sections:
            sections[option.section] = parser.add_argument_group(*option.section)
        settings: dict[str, Any] = {"action": "store_true"}
        if option.takes == "negatable":
            settings = {"action": BooleanOptionalAction}
        elif option.metavar:
            settings = {"metavar": option.metavar, **_ARITY_SETTINGS[option.takes]}
        sections[option.section].add_argument(
            flag(keyword),
            *option.aliases,
            help=option.help.replace("%", "%%"),
            default=SUPPRESS,
            **settings,
        )


def add_json(parser: _ActionsContainer) -> None:
    parser.add_argument(
        "--json", dest="as_json", action="store_true", help="print the result as one JSON object"
    )


def add_verbose(
    parser: ArgumentParser,
    help_text: str = "print every finding and table, with other conventions and published peers",
) -> None:
    parser.add_argument("--verbose", action="store_true", help=help_text)


def add_html(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--html",
        metavar="FILE",
        type=HtmlFile,
        help="also write the result to this file, as a self-contained HTML report",
    )


class HtmlFile:
    """The file that `--html` names.

    It is checked while the arguments are parsed, so that a bad path fails before any work is done.
    An existing file is replaced only if it is empty or flopsight wrote it.
    """

    def __init__(self, name: str) -> None:
        if name == "-":
            raise ArgumentTypeError("give the name of a file")
        self._path = Path(name).expanduser()
        try:
            existed = self._path.exists()
            with self._path.open("ab+") as file:
                file.seek(0)
                head = file.read(256)
            if not existed:
                self._path.unlink()
        except OSError as error:
            raise ArgumentTypeError(f"cannot write {name}: {error.strerror}") from None
        if head and b'name="generator" content="flopsight"' not in head:
            raise ArgumentTypeError(f"{name} exists, and is not an HTML report of flopsight's")

    def write(self, result: Result) -> None:
        try:
            self._path.write_text(result.to_html(), encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}.") from None


def add_output_formats(parser: ArgumentParser) -> None:
    """Add `--html`, and a choice of `--json` or `--markdown`."""
    add_html(parser)
    output = parser.add_mutually_exclusive_group()
    add_json(output)
    output.add_argument(
        "--markdown",
        action="store_true",
        help="print the result as Markdown, such as for a pull request",
    )


def emit(
    result: Result,
    as_json: bool,
    markdown: bool = False,
    html: HtmlFile | None = None,
    *,
    verbose: bool = False,
) -> int:
    """Print the result, write any HTML file, and return the exit status: 1 if a gate failed."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    elif markdown:
        print(result.to_markdown(verbose=verbose))
    else:
        from flopsight.reports.text import print_document

        print_document(document_of(result, verbose=verbose))
    if html:
        html.write(result)
    gate = getattr(result, "gate", None)
    return 1 if gate and not gate.passed else 0
