"""`calc`'s figure for inference, against its ceiling."""

from dataclasses import replace

from flopsight.analysis import roofline_verdict
from flopsight.api.storage import ByteOptions
from flopsight.core.errors import InputError
from flopsight.core.footprint import Storage
from flopsight.core.ledger import Ledger
from flopsight.core.measures import Span
from flopsight.core.peak import Memory
from flopsight.core.workload import Workload
from flopsight.planner.roofline import Roof
from flopsight.reports.result import Report

# With no length, a prompt is taken to be long enough for arithmetic to be its bound.
_LONG_PROMPT = 4096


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
        lacking = roofline_verdict.NO_BATCH if memory else roofline_verdict.NO_BANDWIDTH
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
    return replace(
        roofline_verdict.beside(report, point, memory.bytes_per_s, copies), assumptions=tuple(said)
    )
