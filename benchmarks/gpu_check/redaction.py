"""Takes what identifies a person or a machine out of text that is meant for a public report."""

import getpass
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

_SECRET_VARIABLE = re.compile("TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH|PROXY", re.IGNORECASE)
# A shorter value is a switch, such as 1 or false, and would match ordinary text.
_SHORTEST_SECRET = 6
_ABSOLUTE_PATH = re.compile(r"(?<![\w.>)\]])/(?:[^\s/\"':,()]+/)+[^\s/\"':,()]*")
# A path says nothing of its machine from one of these folders on.
_PUBLIC_PART = re.compile(r".*/((?:site-packages|dist-packages|flopsight|gpu_check)/.*)")
_IDENTIFIERS = {
    "<url>": re.compile(r"\b[a-z][a-z0-9+]*://[^\s\"']+"),
    "<email>": re.compile(r"[\w.+-]+@[\w-]+(?:\.[a-zA-Z][\w-]*)+"),
    "<uuid>": re.compile(r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"),
    "<address>": re.compile(
        r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)"
        r"|(?<![\w:])[0-9a-f]{4}(?::[0-9a-f]{0,4}){3,7}(?![\w:])"
    ),
}


def redact(text: str) -> str:
    """A traceback keeps its files' names and its line numbers."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    for placeholder, pattern in _IDENTIFIERS.items():
        text = pattern.sub(placeholder, text)
    # The home folder goes first, since a space in its name would end a path early.
    with suppress(RuntimeError):
        if (home := str(Path.home())) != "/":
            text = re.sub(rf"{re.escape(home)}(?![\w-])", "/home/<user>", text)
    text = _ABSOLUTE_PATH.sub(_shortened_path, text)
    host = socket.gethostname().partition(".")[0]
    if host:
        text = re.sub(rf"(?<![\w-]){re.escape(host)}(?:\.[\w-]+)*(?!\w)", "<host>", text)
    with suppress(KeyError, OSError):
        user = re.escape(getpass.getuser())
        text = re.sub(rf"(?<![a-zA-Z0-9<]){user}(?![a-zA-Z0-9])", "<user>", text)
    return text


def _shortened_path(match: re.Match[str]) -> str:
    path = match.group()
    if public := _PUBLIC_PART.fullmatch(path):
        return f".../{public[1]}"
    return f".../{path.rstrip('/').rpartition('/')[2]}"
