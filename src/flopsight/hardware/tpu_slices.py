"""The name of a Cloud TPU slice, such as v4-8, which gives both the chip and how many there are.

The number counts TensorCores. A chip has two of them, except in v5e and v6e, where it has one.
A topology such as 2x2x1 counts chips. See https://cloud.google.com/tpu/docs/v5p and /v5e.
"""

import re
from math import prod
from typing import NamedTuple

from flopsight.core.errors import InputError


class _Generation(NamedTuple):
    """A catalogue id, and how a chip divides into TensorCores and into what software sees."""

    device: str
    cores_per_chip: int
    devices_per_chip: int


_GENERATIONS = {
    "v2": _Generation("tpu-v2", 2, 2),
    "v3": _Generation("tpu-v3", 2, 2),
    "v4": _Generation("tpu-v4", 2, 1),
    "v5p": _Generation("tpu-v5p", 2, 1),
    **dict.fromkeys(("v5e", "v5lite", "v5litepod"), _Generation("tpu-v5e", 1, 1)),
    **dict.fromkeys(("v6e", "v6lite", "trillium"), _Generation("tpu-v6e", 1, 1)),
    **dict.fromkeys(("v7", "v7x", "ironwood"), _Generation("tpu-v7", 2, 2)),
}
# Spaces and underscores have become hyphens. MaxText writes two slices as "2x v5e-256".
_NAME = re.compile(
    r"(?:(?P<slices>[1-9]\d{0,3})-?x-?)?(?:google-)?(?:cloud-)?(?:tpu-?(?:vm-)?)?"
    r"(?P<generation>(?:v|(?<=tpu))\d[a-z-]{0,12}|trillium|ironwood)"
    r"-(?P<size>[1-9]\d{0,5}(?:x[1-9]\d{0,2}){0,2})"
)


class TpuSlice(NamedTuple):
    """The catalogue id of a slice's devices, how many software sees, and the chips they are on."""

    device: str
    devices: int
    chips: int


def parse_name(name: str) -> TpuSlice | None:
    """The slice that a name stands for, if it has the form of one."""
    match = _NAME.fullmatch(re.sub(r"[\s_:-]+", "-", name.strip().lower().replace("×", "x")))
    if match is None:
        return None
    spelling = match["generation"].replace("-", "")
    generation = _GENERATIONS.get(spelling) or _GENERATIONS.get(f"v{spelling}")
    if generation is None:
        return None
    if "x" in match["size"]:
        chips = prod(map(int, match["size"].split("x")))
    else:
        chips, spare_cores = divmod(int(match["size"]), generation.cores_per_chip)
        if spare_cores:
            raise InputError(
                f"{name!r} is not a TPU slice: its number counts cores, and a chip has two. "
                f"Correct it, or give --device {generation.device} and --num-devices."
            )
    chips *= int(match["slices"] or 1)
    return TpuSlice(generation.device, chips * generation.devices_per_chip, chips)
