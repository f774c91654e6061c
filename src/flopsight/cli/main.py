"""The `flopsight` command: one module for each subcommand."""

import argparse
import atexit
import gc
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from flopsight.cli import INTERRUPTED_STATUS
from flopsight.core.errors import InputError
from flopsight.core.version import __version__

_COMMANDS = "calc flops devices run report plan compare fleet roofline watch bench fp8".split()
_HELP_WIDTH = 79
_QUOTED_WORD = r"""(invalid choice|explicit argument):? ['"].*?['"](?= \(choose|$)"""


class _Parser(argparse.ArgumentParser):
    """A parser that raises `InputError` for bad arguments, where argparse would exit.

    Help is laid out only when it is shown, since that takes slow imports. Until then the formatter
    has a fixed width, or argparse would measure the terminal for every argument that is added.
    """

    def __init__(self, *, command_doc: str | None = None, **settings: Any) -> None:
        formatter = partial(argparse.HelpFormatter, width=_HELP_WIDTH)
        # An abbreviation that works today would break on the day that a similar option is added.
        super().__init__(allow_abbrev=False, formatter_class=formatter, **settings)
        self._command_doc = command_doc

    def format_help(self) -> str:
        if self._command_doc:
            self.description = _description(self._command_doc)
            self.formatter_class = argparse.RawDescriptionHelpFormatter
        else:
            self.formatter_class = argparse.HelpFormatter
        return super().format_help()

    def _parse_optional(self, arg_string: str) -> Any:
        """Read `-6.2s` as a negative value, not a flag, so that its error says what is wrong."""
        return None if re.match(r"-\.?\d", arg_string) else super()._parse_optional(arg_string)

    def error(self, message: str) -> NoReturn:
        # argparse quotes a word that it cannot place, which may be the value of a `--token`.
        message = re.sub(_QUOTED_WORD, r"\1", message)
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _description(command_doc: str) -> str:
    """The top of a command's help: its prose, wrapped, and then its examples."""
    import textwrap

    summary, _, details = command_doc.partition("\n")
    prose, _, examples = details.partition("examples:\n")
    paragraph = f"{summary[0].upper()}{summary[1:]}. {' '.join(prose.split())}"
    lines = textwrap.wrap(paragraph, _HELP_WIDTH, break_on_hyphens=False)
    return "\n".join([*lines, "", "examples:", *map(_wrap_example, examples.splitlines())])


def _wrap_example(example: str) -> str:
    """Break a long command before a flag, with a backslash, so that it can still be pasted."""
    if len(example) <= _HELP_WIDTH:
        return example
    cut = example.rfind(" -", 0, _HELP_WIDTH - 2)
    return f"{example[:cut]} \\\n     {example[cut:]}"


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    """The parser. If a command is `chosen`, the others are left out, since imports are slow."""
    parser = _Parser(
        prog="flopsight",
        description="Measure Model FLOPS Utilization (MFU), judge it, and see where the rest went.",
        epilog="example: flopsight calc --tflops 400 --device h100",
    )
    parser.add_argument("--version", action="version", version=f"flopsight {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in [chosen] if chosen in _COMMANDS else _COMMANDS:
        module = import_module(f"flopsight.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, command_doc=module.__doc__)
        if name == chosen:
            _configure(command, module)
    return parser


def _configure(command: argparse.ArgumentParser, module: ModuleType) -> None:
    """Give a command its arguments, its handler, and a usage line that does not list every flag."""
    module.configure(command)
    operands = [
        {"+": "{}...", "*": "[{}...]"}.get(str(action.nargs), "{}").format(action.metavar)
        for action in command._get_positional_actions()
    ]
    command.usage = " ".join(["%(prog)s [options]", *operands])
    command.set_defaults(handler=module.handle, parser=command)


def _without_values(unknown: Sequence[str]) -> str:
    """The flags among these words, with a mask for each value, since any may be a secret."""
    shown = []
    for word in unknown:
        name, equals, _ = word.partition("=")
        if not re.fullmatch(r"-[a-zA-Z]|--?[a-z][a-z0-9]*([_-][a-z0-9]+)+|--[a-z0-9]+", name):
            shown.append("***")
        else:
            shown.append(f"{name}=***" if equals else name)
    return " ".join(shown)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status, which is 2 for bad input."""
    try:
        return _run_command(argv)
    except InputError as error:
        from flopsight.core import streams

        streams.print_diagnostic(error.with_flags)
        return 2
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python's own flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS


def _run_command(argv: Sequence[str] | None) -> int:
    words = sys.argv[1:] if argv is None else argv
    chosen = words[0] if words else None
    if argv is None and chosen in ("calc", "report"):
        # Collecting garbage at exit is wasted time, and so is any in a process as brief as calc's.
        atexit.register(gc.freeze)
        if chosen == "calc":
            gc.disable()
    arguments, unknown = _parser(chosen).parse_known_args(words)
    options = vars(arguments)
    command = options.pop("parser")
    if unknown:
        command.error(f"unrecognised arguments: {_without_values(unknown)}")
    handler: Callable[..., int] = options.pop("handler")
    if chosen == "run":
        # The status is the job's, so a failed flush must not change it.
        return handler(process_ends=argv is None, **options)
    status = handler(**options)
    if sys.stdout:
        sys.stdout.flush()
    return status
