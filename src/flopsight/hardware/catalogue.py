"""Finding a device by name. Names match whole or not at all: H20 is not H200."""

import csv
import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from flopsight.core.errors import InputError
from flopsight.core.quantities import plural
from flopsight.hardware.catalogue_file import device_of_row, read_devices
from flopsight.hardware.device import Device

FILE_VARIABLE = "FLOPSIGHT_DEVICES"
BUILT_IN_FILE = Path(__file__).with_name("catalogue.csv")
_VENDOR_WORDS = set("nvidia amd intel google aws huawei tesla geforce instinct".split())


@cache
def _built_in_rows() -> list[dict[str, str]]:
    with BUILT_IN_FILE.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _built_in_device(row: dict[str, str]) -> Device:
    filled = {column: cell for column, cell in row.items() if cell}
    return device_of_row(filled, "datasheet", BUILT_IN_FILE)


@cache
def _built_in() -> tuple[Device, ...]:
    return tuple(map(_built_in_device, _built_in_rows()))


def built_in_by_alias(name: str, devices_file: str | os.PathLike[str] | None) -> Device | None:
    """The built-in device with just this id or alias, unless a user's file may redefine it.

    `find` gives the same, but needs every row parsed, which would be a tenth of the time of `calc`.
    """
    if devices_file or os.environ.get(FILE_VARIABLE) or not name:
        return None
    for row in _built_in_rows():
        if name.lower() in (row["id"], *row["aliases"].split(";")):
            return _built_in_device(row)
    return None


def catalogue(devices_file: str | os.PathLike[str] | None = None) -> tuple[Device, ...]:
    """The user's devices, then the built-in ones whose ids they leave free."""
    path = devices_file or os.environ.get(FILE_VARIABLE)
    user_devices = read_devices(Path(path).expanduser(), "user") if path else []
    taken = {device.id for device in user_devices}
    return (*user_devices, *(device for device in _built_in() if device.id not in taken))


def _key(name: str) -> str:
    """A name without its case, punctuation or vendor."""
    return "".join(w for w in re.findall(r"[^\W_]+", name.lower()) if w not in _VENDOR_WORDS)


def by_driver_name(
    name: str, devices: tuple[Device, ...], sm_count: int | None = None
) -> list[Device]:
    """The entries that list this driver name; of several, those with this many SMs."""
    wanted = name.strip().casefold()
    matches = [d for d in devices if wanted in map(str.casefold, d.driver_names or (d.name,))]
    from_user = [device for device in matches if device.basis == "user"]
    return from_user or [device for device in matches if device.sm_count == sm_count] or matches


def _by_name(name: str, devices: tuple[Device, ...]) -> list[Device]:
    """The entries with this name. `NVIDIA H100` is the usual part, unless a user's file has it."""
    key = _key(name)
    from_driver = by_driver_name(name, devices)
    return (
        [d for d in from_driver if d.basis == "user"]
        or [d for d in devices if key in map(_key, (d.id, d.name, *d.aliases))][:1]
        or from_driver
        or [d for d in devices if key in map(_key, d.driver_names)]
    )


def find(name: str, devices: tuple[Device, ...]) -> Device:
    """The entry that a typed id, alias, product name, driver name or slice's name stands for."""
    from flopsight.hardware import mig, tpu_slices

    matches = _by_name(name, devices)
    if len(matches) == 1:
        return matches[0]
    if matches:
        options = " or ".join(f"{device.id} ({device.sm_count} units)" for device in matches)
        raise InputError(
            f"the driver gives the name {name!r} to several devices. Choose {options}."
        )
    if mig_slice := mig.parse_name(name):
        return mig.slice_of(find(mig_slice.card, devices), mig_slice)
    if tpu_slice := tpu_slices.parse_name(name):
        chips, seen = plural(tpu_slice.chips, "chip"), plural(tpu_slice.devices, "device")
        note = f"The slice {name.strip()} has {chips}, which software sees as {seen}."
        return replace(find(tpu_slice.device, devices), note=note)
    raise unknown_device_error(name, devices)


def count_devices(
    name: object, given: int | None, devices_file: str | os.PathLike[str] | None = None
) -> int | None:
    """How many devices a job has: those of the TPU slice that `name` is, or else the `given`."""
    if not isinstance(name, str) or built_in_by_alias(name, devices_file):
        return given
    from flopsight.hardware import tpu_slices

    tpu_slice = tpu_slices.parse_name(name)
    if tpu_slice is None or _by_name(name, catalogue(devices_file)):
        return given
    if given not in (None, tpu_slice.devices):
        raise InputError(
            f"--device {name.strip()} is {plural(tpu_slice.devices, 'device')} on "
            f"{plural(tpu_slice.chips, 'chip')}, but --num-devices is {given:,}. Leave out "
            f"--num-devices, or give --device {tpu_slice.device} with the number of all devices."
        )
    return tpu_slice.devices


def find_printed_name(name: str | None, devices: tuple[Device, ...]) -> Device | None:
    """The entry for a name that a tool printed, if there is one.

    nvidia-smi cuts long names short. The start is enough if all its devices have the same peaks.
    """
    if not name:
        return None
    if name.endswith("..."):
        matches = [d for d in devices if any(n.startswith(name[:-3]) for n in d.driver_names)]
        return matches[-1] if have_same_peaks(matches) else None
    with suppress(InputError):
        return find(name, devices)
    return None


def have_same_peaks(devices: list[Device]) -> bool:
    """Whether there are any devices, and any one of them can stand for the rest."""
    return bool(devices) and all(d.peak_flops_per_s == devices[0].peak_flops_per_s for d in devices)


def unknown_device_error(name: str, devices: tuple[Device, ...]) -> InputError:
    from difflib import get_close_matches

    ids = {_key(label): d.id for d in devices for label in (d.id, *d.aliases, *d.driver_names)}
    key = _key(name[:100])
    close = [label for label in ids if len(key) > 2 and label.startswith(key)]
    close += get_close_matches(key, ids, n=6, cutoff=0.55)
    nearest = list(dict.fromkeys(ids[label] for label in close))[:4]
    hint = f" The nearest names are {', '.join(nearest)}." if nearest else ""
    return InputError(
        f"unknown device {name[:100]!r}.{hint} Run `flopsight devices` for the list, or give the "
        "dense peak with --peak-tflops."
    )
