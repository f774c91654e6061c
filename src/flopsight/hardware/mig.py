"""A MIG slice of a card, which has its share of the card's SMs and memory."""

import re
from dataclasses import replace
from typing import NamedTuple

from flopsight.core.errors import InputError
from flopsight.hardware.device import Device

# The driver's name for a slice ends in its profile, as in "MIG 3g.40gb", "MIG 1g.10gb+me" or
# "MIG 1c.3g.40gb". Our own id for it adds the number of SMs, so that a record can be scored again.
_NAME = re.compile(
    r"(?P<card>.+?)[ -]MIG[ -](?:(?P<compute>\d)c\.)?(?P<slices>\d)g\.(?P<gb>\d{1,3})gb"
    r"(?:[+-][a-z][a-z.]*)?(?:-(?P<sms>\d{1,3})sms?)?",
    re.IGNORECASE,
)
# By NVIDIA's MIG user guide, most cards have seven compute slices and eight of memory.
_USUAL_SLICES = 7, 8
_CARDS_WITH_FOUR_SLICES = ("a30", "rtx-pro-6000")


class Slice(NamedTuple):
    """So many compute `slices` and `memory_gb` of the `card` of that name."""

    card: str
    profile: str
    slices: int
    memory_gb: int
    sm_count: int | None


def named(name: str) -> Slice | None:
    found = _NAME.fullmatch(name.strip())
    if found is None:
        return None
    profile = f"{found['slices']}g.{found['gb']}gb"
    return Slice(
        card=found["card"],
        profile=f"{found['compute']}c.{profile}" if found["compute"] else profile,
        slices=int(found["compute"] or found["slices"]),
        memory_gb=int(found["gb"]),
        sm_count=int(found["sms"]) if found["sms"] else None,
    )


def slice_of(card: Device, part: Slice) -> Device:
    """Its share is that of its SMs. Where only the profile is known, it is that of the slices."""
    compute_slices, memory_slices = _USUAL_SLICES
    if card.id.startswith(_CARDS_WITH_FOUR_SLICES):
        compute_slices = memory_slices = 4
    name = f"{card.name} MIG {part.profile}"
    slice_id = f"{card.id}-mig-{part.profile}"
    if part.sm_count and card.sm_count:
        share = part.sm_count / card.sm_count
        slice_id += f"-{part.sm_count}sm"
        note = f"Its peak is that of {part.sm_count} of the card's {card.sm_count} SMs."
    else:
        share = part.slices / compute_slices
        note = (
            f"Its peak is taken as {part.slices}/{compute_slices} of the card's. If you know that "
            f"it has N SMs, give {slice_id}-Nsm."
        )
    if not 0 < share <= 1:
        raise InputError(f"{name} would be {share:.2f} of the card. Correct the slice's name.")

    bandwidth = None
    if card.bandwidth_bytes_per_s and card.memory_bytes:
        own = max(1, round(memory_slices * part.memory_gb * 1e9 / card.memory_bytes))
        bandwidth = card.bandwidth_bytes_per_s * min(own, memory_slices) / memory_slices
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
