"""The options that decide the bytes of inference, and `calc`'s ceiling."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from flopsight.analysis import benchmarks, gap
from flopsight.analysis.roofline import Roof
from flopsight.api.subject import Subject, flag
from flopsight.bench.peak import resolve_memory
from flopsight.core import quantities
from flopsight.core.bench import Benchmark
from flopsight.core.errors import InputError
from flopsight.core.footprint import Storage
from flopsight.core.ledger import Ledger
from flopsight.core.measures import Span
from flopsight.core.peak import Memory, Peak
from flopsight.core.quantities import Quantity, optional
from flopsight.core.result import Report
from flopsight.core.workload import Workload
from flopsight.models import footprints

# With no length, a prompt is taken to be long enough for arithmetic to be its bound.
_LONG_PROMPT = 4096


@dataclass(frozen=True, kw_only=True)
class ByteOptions:
    tp: Quantity | None = None
    weight_dtype: object = None
    kv_dtype: object = None
    bandwidth_gbs: Quantity | None = None

    @classmethod
    def taken(cls, options: dict[str, Any]) -> "ByteOptions":
        return cls(**{each.name: options.pop(each.name, None) for each in fields(cls)})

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
        config = subject.source.config if subject.source else {}
        groups = workload.dtypes if workload else None
        return footprints.storage(config, dtype, self.weight_dtype, self.kv_dtype, groups)

    def memory(
        self,
        peak: Peak | None,
        measured: Sequence[Benchmark],
        devices_file: str | os.PathLike[str] | None,
    ) -> Memory | None:
        return resolve_memory(
            peak, self.bandwidth_gbs, benchmarks.bandwidth(measured), devices_file
        )


def against_its_ceiling(
    report: Report,
    ledger: Ledger,
    workload: Workload,
    storage: Storage,
    memory: Memory | None,
    options: ByteOptions,
    batch: int | None,
) -> Report:
    decode, devices = workload.phase == "decode", report.num_devices or 1
    tp = options.degree(devices, ledger)
    if memory is None or (decode and not report.tokens_per_step):
        lacking = gap.NO_BATCH if memory else gap.NO_BANDWIDTH
        return replace(report, findings=(*report.findings, lacking))
    assert report.peak_flops_per_s and ledger.footprint
    roof = Roof(
        ledger=ledger,
        storage=storage,
        tp=tp,
        flops_per_s=report.peak_flops_per_s,
        memory=memory,
        convention=report.convention,
    )
    said = [*ledger.footprint.assumptions]
    if devices > 1 and options.tp is None:
        said.append(f"The {devices:,} devices share one copy of the model. Give --tp.")
    spans = workload.spans or {
        Span(1 if decode else int(report.tokens_per_step or _LONG_PROMPT)): 1
    }
    if not workload.spans and ledger.footprint.caches:
        said.append(f"The cache is empty. Give {'--context' if decode else '--seq-len'}.")
    each, copies = sum(span.new * n for span, n in spans.items()), devices / tp
    times = report.tokens_per_step / each / copies if report.tokens_per_step else 1
    if decode:
        if batch is None:
            said.append(
                f"A step makes one token a sequence, so the batch is {report.tokens_per_step:,.0f}."
            )
        report = replace(report, global_batch=report.tokens_per_step)
        if times * each < 1:
            raise InputError(f"--batch is less than the {copies:g} copies of the model. Raise it.")
    point = roof.point(spans, times)
    return replace(gap.beside(report, point, memory.bytes_per_s, copies), assumptions=tuple(said))
