"""Telling an XPlane file from others, and choosing among those of a folder."""

import re
from pathlib import Path

from flopsight.core.file_opening import COMPRESSED_SUFFIX, read_head

_NAME = re.compile(rf"\.xplane\.pb{COMPRESSED_SUFFIX}$", re.IGNORECASE)
# It has no magic number. It begins with its first plane: a length, perhaps an id, and a name.
_FIRST_PLANE = re.compile(rb"(?s)\n.{1,5}(\x08.{1,10})?\x12.(/host:|/device:|Task Environment)")


def is_named_as_xplane(path: Path) -> bool:
    return bool(_NAME.search(path.name))


def is_xplane(path: Path) -> bool:
    """A file with such a name counts too, so that its reader can say what is wrong with it."""
    return is_named_as_xplane(path) or bool(_FIRST_PLANE.match(read_head(path, 64)))


def is_session_folder(parent: Path) -> bool:
    """Whether each of a folder's subfolders holds one profile, and is named by its time."""
    return parent.absolute().parts[-2:] == ("plugins", "profile")
