"""Refusing an option that would change nothing, so that nobody takes it to have counted."""

from collections.abc import Collection, Iterable, Mapping

from flopsight.api.options.declaration import flag
from flopsight.core.errors import InputError

# These values say what is assumed anyway, so a script may pass them to any job.
_HARMLESS_DEFAULTS = {
    "batch": "1",
    "context": "0",
    "frozen_layers": "0",
    "jobs": "1",
    "pp": "1",
    "tp": "1",
    "window": "steps",
}


def given_options(options: Mapping[str, object]) -> list[str]:
    """The keywords whose values ask for something."""
    return [keyword for keyword, value in options.items() if not _is_default(keyword, value)]


def _is_default(keyword: str, value: object) -> bool:
    if value is None or value is False:
        return True
    if isinstance(value, list | tuple | dict):
        return not value
    if isinstance(value, str | int):
        return str(value).strip().lower() == _HARMLESS_DEFAULTS.get(keyword)
    return False


def refuse_options(given: Iterable[str], unused: Collection[str], message: str) -> None:
    """Raise `InputError` for the first `given` keyword that is `unused`.

    `message` gives the reason and the remedy, and has `{option}` where the flag goes.
    """
    for keyword in given:
        if keyword in unused:
            raise InputError(message.replace("{option}", flag(keyword)))
