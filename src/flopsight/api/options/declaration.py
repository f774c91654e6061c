"""What an option is, and the decorator that makes a function a command."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar, get_args

from flopsight.core.errors import InputError, suggest

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
Parsed = TypeVar("Parsed")

# Text in backticks is a command line, and keeps its flags.
_COMMAND_OR_FLAG = r"`[^`]*`|(?<![\w/-])--(?P<flag>[a-z][a-z0-9-]*)(?: (?P<word>\w+))?"


class HelpSection(NamedTuple):
    """A heading in a command's help."""

    title: str
    note: str | None = None


class Option(NamedTuple):
    """How a keyword is given on the command line. With no `metavar`, it is a switch.

    It takes one value, `several` after one flag, or one value each time that it is `repeated`. A
    `negatable` switch also has a flag that begins with `--no-`.
    """

    metavar: str | None
    help: str
    section: HelpSection | None = None
    aliases: tuple[str, ...] = ()
    takes: Literal["one", "several", "repeated", "negatable"] = "one"


def flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def parse_option(
    options: Mapping[str, Any], keyword: str, parse: Callable[[Any, str], Parsed]
) -> Parsed | None:
    """An option's value by one of the parsers in `quantities`, or None if it was not given."""
    value = options.get(keyword)
    return None if value is None else parse(value, flag(keyword))


def keywords_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The annotation of each argument, with `**options: Unpack[...]` spelled out."""
    annotations = dict(function.__annotations__)
    del annotations["return"]
    if unpacked := annotations.pop("options", None):
        (typed_dict,) = get_args(unpacked)
        annotations |= typed_dict.__annotations__
    return annotations


def options_of(function: Callable[..., Any]) -> dict[str, Option]:
    """By keyword. An argument that is for Python alone, or is an operand, has no `Option`."""
    return {
        keyword: annotation.__metadata__[0]
        for keyword, annotation in keywords_of(function).items()
        if hasattr(annotation, "__metadata__")
    }


def with_options(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Refuse unknown keywords, name keywords in errors, and list the options in the docstring."""
    known = keywords_of(function).keys()
    options = options_of(function)

    @wraps(function)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        if unknown := sorted(kwargs.keys() - known):
            raise InputError(f"there is no option {unknown[0]}=.{suggest(unknown[0], known)}")
        try:
            return function(*args, **kwargs)
        except InputError as error:
            error.reword_for_python(_with_keywords(error.with_flags, known, options))
            raise

    lines = [f"        {keyword}: {option.help}." for keyword, option in options.items()]
    checked.__doc__ = "\n".join([(function.__doc__ or "").rstrip(), "", "    Options:", *lines])
    return checked


def _with_keywords(message: str, known: Collection[str], options: Mapping[str, Option]) -> str:
    """`--seq-len` becomes `seq_len=`, and a value after a flag joins its keyword: `tp=4`."""

    def reword(match: re.Match[str]) -> str:
        keyword = (match["flag"] or "").replace("-", "_")
        next_word = match["word"]
        if keyword not in known:
            return match[0]
        if next_word is None:
            return f"{keyword}="
        if next_word[0].isdigit():
            return f"{keyword}={next_word}"
        if keyword in options and next_word in (options[keyword].metavar or "").split("|"):
            return f'{keyword}="{next_word}"'
        return f"{keyword}= {next_word}"

    return re.sub(_COMMAND_OR_FLAG, reword, message)
