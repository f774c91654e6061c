"""From the options of `report` to what replaces a record's own basis."""

import os
from collections.abc import Callable
from functools import cache

from flopsight.bench.peak import resolve_observed_peak, resolve_peak
from flopsight.core.errors import InputError
from flopsight.core.ledger import Ledger
from flopsight.core.peak import Peak
from flopsight.core.quantities import Quantity
from flopsight.core.record import Basis, check_layout


def rebaser(
    ledger: Ledger | None,
    split: dict[str, int],
    devices: int | None,
    device: str | None,
    dtype: str | None,
    peak_tflops: Quantity | None,
    devices_file: str | os.PathLike[str] | None,
) -> Callable[[Basis, int], Basis]:
    @cache
    def peak(name: str | None, recorded_dtype: str | None) -> Peak:
        if dtype is None:
            return resolve_observed_peak(device or name, recorded_dtype, peak_tflops, devices_file)
        return resolve_peak(device or name, dtype, peak_tflops, devices_file)

    def rebase(basis: Basis, world_size: int) -> Basis:
        if any(getattr(basis, name) != n for name, n in split.items()):
            if ledger is None and (basis.ledger is None or basis.ledger.origin != "config"):
                raise InputError(
                    "the meter counted the part of the model that one rank holds. With --tp or "
                    "--pp, give --model or --params too."
                )
            basis = basis.changed(**split, repeated=(), observed=False)
            check_layout(world_size, basis.tp, basis.pp, basis.cp)
        if devices:
            if devices % world_size:
                raise InputError(f"--num-devices must be a multiple of the {world_size} ranks.")
            basis = basis.changed(devices=devices // world_size)
        if device or dtype or peak_tflops is not None:
            old = basis.peak
            if old and old.basis != "datasheet" and not device and peak_tflops is None:
                raise InputError(
                    f"the record's peak was {'measured' if old.basis == 'measured' else 'given'} "
                    f"for {old.dtype}. With --dtype, give --device or --peak-tflops too."
                )
            basis = basis.changed(
                peak=peak(old and old.device, old.dtype if old else basis.dtype),
                dtype_is_given=basis.dtype_is_given or dtype is not None,
            )
        return basis.changed(ledger=ledger, stage=None, observed=False) if ledger else basis

    return rebase
