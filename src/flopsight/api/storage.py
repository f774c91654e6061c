"""The options that decide the bytes of inference."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from flopsight.api.options.declaration import flag
from flopsight.api.subject import Subject
from flopsight.bench.peak import resolve_memory
from flopsight.core import quantities
from flopsight.core.errors import InputError
from flopsight.core.footprint import Storage
from flopsight.core.ledger import Ledger
from flopsight.core.peak import Memory, Peak
from flopsight.core.quantities import Quantity, optional
from flopsight.core.workload import Workload

if TYPE_CHECKING:
    from flopsight.reports.results.benchmark import Benchmark


@dataclass(frozen=True, kw_only=True)
class ByteOptions:
    tp: Quantity | None = None
    weight_dtype: object = None
    kv_dtype: object = None
    bandwidth_gbs: Quantity | None = None

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> "ByteOptions":
        """Those of a command's `options` that decide the bytes."""
        return cls(**{each.name: options.get(each.name) for each in fields(cls)})

    def refuse(self, why: str) -> None:
        if given := [name for name, value in vars(self).items() if value is not None]:
            raise InputError(f"{flag(given[0])} is for the bytes of inference. {why}")

    def degree(self, devices: int | None, ledger: Ledger | None = None) -> int:
        """All `devices` share one copy of the model, unless --tp says otherwise."""
        tp = optional(quantities.count, self.tp, "--tp")
        if tp and devices and devices % tp:
            raise InputError(f"--tp {tp} does not divide the {devices:,} devices. Correct one.")
        heads = ledger.footprint.heads if ledger and ledger.footprint else None
        if tp and heads and heads % tp:
            raise InputError(f"--tp {tp} does not divide the model's {heads} heads. Correct it.")
        return tp or devices or 1

    def storage(self, subject: Subject, dtype: str, workload: Workload | None = None) -> Storage:
        from flopsight.counting import footprints

        config = subject.source.config if subject.source else {}
        groups = workload.dtypes if workload else None
        return footprints.storage(config, dtype, self.weight_dtype, self.kv_dtype, groups)

    def memory(
        self,
        peak: Peak | None,
        measured: "Sequence[Benchmark]",
        devices_file: str | os.PathLike[str] | None,
    ) -> Memory | None:
        from flopsight.analysis import benchmark_findings

        return resolve_memory(
            peak, self.bandwidth_gbs, benchmark_findings.bandwidth(measured), devices_file
        )
