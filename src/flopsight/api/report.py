"""The report of a record."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from flopsight.analysis.run import report_run
from flopsight.api.subject import Subject, flag, split_options
from flopsight.bench.peak import resolve_peak
from flopsight.core import quantities
from flopsight.core.errors import InputError
from flopsight.core.peak import Peak
from flopsight.core.quantities import Quantity, optional
from flopsight.core.result import RunReport
from flopsight.core.run import Basis, check_layout
from flopsight.models.frameworks import convention_name
from flopsight.record.folder import open_run


def report(
    *paths: str | os.PathLike[str],
    model: object = None,
    seq_len: Quantity | None = None,
    device: str | None = None,
    num_devices: Quantity | None = None,
    dtype: str | None = None,
    peak_tflops: Quantity | None = None,
    devices_file: str | os.PathLike[str] | None = None,
    convention: str | None = None,
    tp: Quantity | None = None,
    pp: Quantity | None = None,
    **options: Any,
) -> RunReport:
    """What `flopsight report` prints. Every option of the command is a keyword of the same name.

    Options replace what the meter recorded, and the record is scored again. Bad input raises
    `InputError`.
    """
    if not paths:
        raise InputError("no record. Give the folder that a meter wrote.")
    model_options, workload_options = split_options(options)
    subject = Subject(model, model_options)
    length = optional(quantities.length, seq_len, "--seq-len")
    if not subject.known and (stray := [name for name, value in options.items() if value]):
        raise InputError(f"{flag(stray[0])} counts the model again, so it needs --model too.")
    devices = optional(quantities.count, num_devices, "--num-devices")
    given = {"tp": tp, "pp": pp}
    split = {name: quantities.count(n, flag(name)) for name, n in given.items() if n is not None}
    ledger = None
    if subject.known:
        ledger = subject.ledger(subject.workload(replace(workload_options, seq_len=length)))

    @cache
    def peak(name: str | None, recorded_dtype: str | None) -> Peak:
        return resolve_peak(device or name, dtype or recorded_dtype, peak_tflops, devices_file)

    def rebase(basis: Basis, world_size: int) -> Basis:
        if any(getattr(basis, name) != n for name, n in split.items()):
            if not subject.known and (basis.ledger is None or basis.ledger.origin != "config"):
                raise InputError(
                    "the meter counted the part of the model that one rank holds. With --tp or "
                    "--pp, give --model or --params too."
                )
            basis = basis.changed(**split, repeated=())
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
            basis = basis.changed(peak=peak(old and old.device, old.dtype if old else basis.dtype))
        return basis.changed(ledger=ledger, stage=None) if ledger else basis

    return report_run(
        open_run([Path(path).expanduser() for path in paths]),
        convention=None if convention is None else convention_name(convention),
        seq_len=length,
        rebase=rebase,
    )
