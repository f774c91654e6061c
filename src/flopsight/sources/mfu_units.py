"""Whether an MFU that someone else logged is a fraction or is in percent."""

import re
from collections.abc import Iterable

# No MFU is higher as a fraction, so a larger figure is in percent.
MAX_FRACTION = 1.5


def is_in_percent(name: str, largest: float, cells: Iterable[str] = ()) -> bool:
    """Judges a column or a metric by its name, its largest value and the text of its cells."""
    is_marked = re.search("%|percent|pct", name.lower()) or any("%" in cell for cell in cells)
    return bool(is_marked or largest > MAX_FRACTION)
