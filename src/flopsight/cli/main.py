"""The `flopsight` command: one module for each subcommand."""

import argparse
import os
import re
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from flopsight.cli import (
    bench,
    calc,
    compare,
    devices,
    fleet,
    flops,
    fp8,
    report,
    roofline,
    run,
    watch,
)
from flopsight.core import streams
from flopsight.core.errors import InputError
from flopsight.core.version import __version__

_COMMANDS = (calc, flops, devices, run, report, compare, fleet, roofline, watch, bench, fp8)


class _Parser(argparse.ArgumentParser):
    def _parse_optional(self, arg_string: str) -> Any:
        """`-6.2s` is a wrong value, and is refused as one."""
        return None if re.match(r"-\.?\d", arg_string) else super()._parse_optional(arg_string)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _described(summary: str, rest: str) -> str:
    """The examples come before the options, and are wrapped as a shell would take them."""
    words, _, examples = rest.partition("examples:\n")
    lines = textwrap.wrap(
        f"{summary[0].upper()}{summary[1:]}. {' '.join(words.split())}", 79, break_on_hyphens=False
    )
    lines += ["", "examples:"]
    for example in examples.splitlines():
        cut = example.rfind(" -", 0, 77) if len(example) > 79 else 0
        lines += [f"{example[:cut]} \\", f"     {example[cut:]}"] if cut else [example]
    return "\n".join(lines)


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    """Only the `chosen` command gets its options, since that imports its code."""
    # An abbreviation that works today would break on the day that a like option is added.
    parser = _Parser(
        prog="flopsight",
        description="Model FLOPS Utilization that you can trust, for any model.",
        epilog="example: flopsight calc --tflops 400 --device h100",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"flopsight {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        summary, _, rest = (module.__doc__ or "").partition("\n")
        command = commands.add_parser(
            name := module.__name__.rpartition(".")[2],
            help=summary,
            description=_described(summary, rest),
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name != chosen:
            continue
        module.configure(command)
        operands = (
            str(each.metavar) + "..." * (each.nargs == "+")
            for each in command._get_positional_actions()
        )
        command.usage = " ".join(["%(prog)s [options]", *operands])
        command.set_defaults(handler=module.handle, parser=command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        words = sys.argv[1:] if argv is None else argv
        chosen = next((word for word in words if not word.startswith("-")), None)
        arguments, unknown = _parser(chosen).parse_known_args(words)
        options = vars(arguments)
        command = options.pop("parser")
        if unknown:
            command.error(f"unrecognised arguments: {' '.join(unknown)}")
        handler: Callable[..., int] = options.pop("handler")
        if handler is run.handle:
            # The status is the job's, so it must not depend on our streams.
            return handler(process_ends=argv is None, **options)
        status = handler(**options)
        if sys.stdout:
            sys.stdout.flush()
    except InputError as error:
        # A mistyped command is quoted, and may hold a URL with a password.
        streams.say(re.sub(r"://[^ ]*@", "://***@", error.with_flags))
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    return status
