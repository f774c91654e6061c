"""Finding a device by name. Names match whole or not at all: H20 is not H200."""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from flopsight.core.errors import InputError
from flopsight.hardware import mig
from flopsight.hardware.catalogue_file import read_devices
from flopsight.hardware.device import Device

FILE_VARIABLE = "FLOPSIGHT_DEVICES"
_VENDOR_WORDS = {"nvidia", "amd", "intel", "google", "aws", "tesla", "geforce", "instinct"}


@cache
def _built_in() -> tuple[Device, ...]:
    return tuple(read_devices(Path(__file__).with_name("catalogue.csv"), "datasheet"))


def catalogue(devices_file: str | os.PathLike[str] | None = None) -> tuple[Device, ...]:
    """The user's devices, then the built-in ones whose ids they leave free."""
    path = devices_file or os.environ.get(FILE_VARIABLE)
    own = read_devices(Path(path).expanduser(), "user") if path else []
    taken = {device.id for device in own}
    return (*own, *(device for device in _built_in() if device.id not in taken))


def _key(name: str) -> str:
    """A name without its case, punctuation or vendor."""
    return "".join(w for w in re.findall(r"[^\W_]+", name.lower()) if w not in _VENDOR_WORDS)


def by_driver_name(
    name: str, devices: tuple[Device, ...], sm_count: int | None = None
) -> list[Device]:
    """The entries that list this driver name; of several, those with this many SMs."""
    wanted = name.strip().casefold()
    found = [d for d in devices if wanted in map(str.casefold, d.driver_names or (d.name,))]
    own = [device for device in found if device.basis == "user"]
    return own or [device for device in found if device.sm_count == sm_count] or found


def find(name: str, devices: tuple[Device, ...]) -> Device:
    """The entry that a typed id, alias, product name or driver name stands for."""
    key = _key(name)
    found = by_driver_name(name, devices)
    found = found or [d for d in devices if key in map(_key, (d.id, d.name, *d.aliases))][:1]
    found = found or [d for d in devices if key in map(_key, d.driver_names)]
    if len(found) == 1:
        return found[0]
    if found:
        options = " or ".join(f"{device.id} ({device.sm_count} units)" for device in found)
        raise InputError(f"the driver gives the name {name!r} to several parts. Choose {options}.")
    if part := mig.named(name):
        return mig.slice_of(find(part.card, devices), part)
    raise unknown(name, devices)


def printed(name: str | None, devices: tuple[Device, ...]) -> Device | None:
    """The entry for a name that a tool printed. nvidia-smi cuts long names short, which is enough
    if all parts that begin so have the same peaks."""
    if name and name.endswith("..."):
        like = [d for d in devices if any(n.startswith(name[:-3]) for n in d.driver_names)]
        same = like and all(each.peak_flops_per_s == like[0].peak_flops_per_s for each in like)
        return like[-1] if same else None
    with suppress(InputError):
        return find(name, devices) if name else None
    return None


def unknown(name: str, devices: tuple[Device, ...]) -> InputError:
    from difflib import get_close_matches

    ids = {_key(label): d.id for d in devices for label in (d.id, *d.aliases, *d.driver_names)}
    key = _key(name[:100])
    close = [label for label in ids if len(key) > 2 and label.startswith(key)]
    close += get_close_matches(key, ids, n=6, cutoff=0.55)
    near = list(dict.fromkeys(ids[label] for label in close))[:4]
    return InputError(
        f"unknown device {name[:100]!r}."
        + (f" The nearest names are {', '.join(near)}." if near else "")
        + " Run `flopsight devices` for the list, or give the dense peak with --peak-tflops."
    )
