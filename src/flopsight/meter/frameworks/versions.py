"""What the meter says of a framework's version that it does not understand."""

import sys

from flopsight.core.errors import InputError


def not_understood(package: str, what: str) -> InputError:
    """`what` is the part of the imported `package` that has changed."""
    version = getattr(sys.modules.get(package), "__version__", "of an unknown version")
    return InputError(
        f"flopsight does not understand {what} in {package} {version}. Try a newer flopsight."
    )
