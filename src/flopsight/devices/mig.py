"""A MIG slice of a card, which has its share of the card's SMs and memory."""

import re
from dataclasses import replace
from typing import NamedTuple

from flopsight.core.errors import InputError
from flopsight.core.result import Device

# The driver's name for a slice ends in its profile, as in "MIG 3g.40gb" or "MIG 1c.3g.40gb". Our
# own id for it adds the number of SMs, so that a record can be scored again.
_NAME = re.compile(
    r"(?P<card>.+?)[ -]MIG[ -](?:(?P<compute>\d)c\.)?(?P<slices>\d)g\.(?P<gb>\d{1,3})gb[+\-\w.]*?"
    r"(?:-(?P<sms>\d{1,3})sm)?",
    re.IGNORECASE,
)
# By NVIDIA's MIG user guide, a card has seven compute slices and eight of memory. An A30 has four.
_COMPUTE_SLICES, _MEMORY_SLICES, _SLICES_OF_AN_A30 = 7, 8, 4


class Slice(NamedTuple):
    """So many compute `slices` and `memory_gb` of the `card` of that name."""

    card: str
    slices: int
    memory_gb: int
    sm_count: int | None


def named(name: str) -> Slice | None:
    found = _NAME.fullmatch(name.strip())
    if found is None:
        return None
    sm_count = int(found["sms"]) if found["sms"] else None
    return Slice(
        found["card"], int(found["compute"] or found["slices"]), int(found["gb"]), sm_count
    )


def slice_of(card: Device, part: Slice) -> Device:
    """Its share is that of its SMs. Where only the profile is known, it is that of the slices."""
    is_a30 = card.id == "a30"
    name = f"{card.name} MIG {part.slices}g.{part.memory_gb}gb"
    slice_id = f"{card.id}-mig-{part.slices}g.{part.memory_gb}gb"
    if part.sm_count and card.sm_count:
        share = part.sm_count / card.sm_count
        slice_id += f"-{part.sm_count}sm"
        note = f"Its peak is that of {part.sm_count} of the card's {card.sm_count} SMs."
    else:
        slices = _SLICES_OF_AN_A30 if is_a30 else _COMPUTE_SLICES
        share = part.slices / slices
        note = (
            f"Its peak is taken as {part.slices}/{slices} of the card's. For the share of its real "
            f"number of SMs, add that, as in {slice_id}-16sm."
        )
    if not 0 < share <= 1:
        raise InputError(f"{name} would be {share:.2f} of the card. Correct the slice's name.")

    bandwidth = None
    if card.bandwidth_bytes_per_s and card.memory_bytes:
        slices = _SLICES_OF_AN_A30 if is_a30 else _MEMORY_SLICES
        own = max(1, round(slices * part.memory_gb * 1e9 / card.memory_bytes))
        bandwidth = card.bandwidth_bytes_per_s * min(own, slices) / slices
    return replace(
        card,
        id=slice_id,
        name=name,
        peak_flops_per_s={dtype: rate * share for dtype, rate in card.peak_flops_per_s.items()},
        burst_flops_per_s={},
        sustained_flops_per_s={},
        sm_count=part.sm_count,
        memory_bytes=part.memory_gb * 10**9,
        bandwidth_bytes_per_s=bandwidth,
        note=note,
    )
