"""Reading the job's stack frames, without keeping any of their variables alive."""

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType, FrameType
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


def parameter_values(frame: FrameType) -> dict[str, Any]:
    """The present values of its function's parameters, with those in `**kwargs` among them.

    Empty if the function uses `locals()`, since reading a frame rewrites the dict that it returns.
    """
    code = frame.f_code
    if "locals" in code.co_names or "vars" in code.co_names:
        return {}
    variables = frame.f_locals
    named = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)
    arguments = {name: variables.get(name) for name in code.co_varnames[:named]}
    if code.co_flags & CO_VARKEYWORDS and type(variables.get(code.co_varnames[named])) is dict:
        arguments |= variables[code.co_varnames[named]]
    # Before Python 3.13 `f_locals` is a cached snapshot, which would keep the batch alive. It is
    # emptied again, unless a library of the job's holds it too.
    if type(variables) is dict and sys.getrefcount(variables) <= _OWN_REFERENCES_TO_LOCALS:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return arguments


def reassigned_names(frame: FrameType) -> frozenset[str]:
    """The variables that its function may have assigned to so far."""
    return _assigned_before(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)
def _assigned_before(code: CodeType, offset: int) -> frozenset[str]:
    names: set[str] = set()
    for instruction in dis.get_instructions(code):
        is_store = instruction.opname.startswith(("STORE_FAST", "STORE_DEREF"))
        if is_store and instruction.offset < offset:
            # Since Python 3.13, one instruction may name two variables.
            named = instruction.argval
            names.update(named if isinstance(named, tuple) else [named])
    return frozenset(names)
