"""Reading the job's stack frames, without keeping any of their variables alive."""

import sys
from collections.abc import Iterator
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import FrameType
from typing import Any

# The frame, the meter's own name for it, and the argument of `getrefcount`.
_OWN_REFERENCES_TO_LOCALS = 3


def callers_of_running_module() -> Iterator[FrameType]:
    """From a hook of a module's call: the frame that made the call, and then those around it."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "_wrapped_call_impl":
        frame = frame.f_back
    while frame and (frame := frame.f_back):
        yield frame


def is_method(frame: FrameType) -> bool:
    return frame.f_code.co_varnames[:1] == ("self",)


def arguments_of(frame: FrameType) -> dict[str, Any]:
    """The present values of its function's parameters, with those in `**kwargs` among them."""
    code, variables = frame.f_code, frame.f_locals
    named = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)
    arguments = {name: variables.get(name) for name in code.co_varnames[:named]}
    if code.co_flags & CO_VARKEYWORDS and type(variables.get(code.co_varnames[named])) is dict:
        arguments |= variables[code.co_varnames[named]]
    # Before Python 3.13 `f_locals` is a cached snapshot, which would keep the batch alive. It is
    # also what the job gets from `locals()`, so it is left alone if the job holds it.
    if type(variables) is dict and sys.getrefcount(variables) <= _OWN_REFERENCES_TO_LOCALS:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return arguments
