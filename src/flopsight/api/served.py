"""From options to what a server's or a meter's inference is scored with."""

from collections.abc import Sequence
from dataclasses import replace

from flopsight.analysis import benchmarks
from flopsight.analysis.serving.report import GENERATE, report_serving
from flopsight.api import measured
from flopsight.api.request import Request
from flopsight.api.subject import ModelOptions, Subject
from flopsight.core import quantities
from flopsight.core.bench import Benchmark
from flopsight.core.errors import InputError
from flopsight.core.measures import Span
from flopsight.core.quantities import optional
from flopsight.core.run import RankLog, Serving
from flopsight.core.serving import ServingReport
from flopsight.core.workload import Workload
from flopsight.models.load import built_in, plain_name

_TRACED_AT = 4096


def rebased(basis: Serving, request: Request, held: Sequence[Benchmark]) -> Serving:
    """A server's own name for its model is taken if it is built in. Nothing is fetched for it."""
    subject, of_bytes, (device, dtype, given, file) = (
        request.subject,
        request.bytes,
        request.hardware,
    )
    name = plain_name((basis.served_name or "").lower().rstrip("/"))
    if not (subject.known or basis.decode) and name in built_in():
        subject = Subject(name, ModelOptions())
    if subject.known:
        if subject.source and subject.source.has_decoder and basis.engine != GENERATE:
            raise InputError("a server of an encoder-decoder cannot be scored. Use `calc`.")
        length = min((subject.source and subject.source.max_len) or _TRACED_AT, _TRACED_AT)
        prefill, decode = (
            subject.with_bytes(subject.ledger(Workload(phase=phase, spans={span: 1})))
            for phase, span in (("prefill", Span(length)), ("decode", Span(1, length - 1)))
        )
        basis = basis.changed(prefill=prefill, decode=decode)
    old = basis.peak
    if device or given is not None or (dtype and old) or (held and not old):
        own = device or (old.device if old else None), dtype or (old.dtype if old else None)
        basis = basis.changed(peak=measured.peak_of(held, *own, given, file))
    if basis.peak is not old or of_bytes.bandwidth_gbs is not None or held:
        basis = basis.changed(memory=of_bytes.memory(basis.peak, held, file))
    precision = basis.peak.dtype if basis.peak else "bf16"
    storage = of_bytes.storage(subject, precision)
    if basis.storage and not (dtype or (subject.known and basis.engine != GENERATE)):
        storage = replace(
            storage if of_bytes.weight_dtype is not None else basis.storage,
            cache_bits=(storage if of_bytes.kv_dtype is not None else basis.storage).cache_bits,
        )
    devices, tp = request.sizes.get("num_devices"), request.sizes.get("tp")
    if devices or tp:
        if devices and devices % (basis.engines * (tp or 1)):
            raise InputError(
                f"--num-devices must be a multiple of the {basis.engines} engines × --tp {tp or 1}."
            )
        tp = replace(of_bytes, tp=tp).degree(devices and devices // basis.engines, basis.decode)
        basis = basis.changed(tp=tp, devices=devices or tp * basis.engines)
    said = [each for each in basis.assumptions if not _answered(each, request)]
    context = optional(quantities.length, request.workload.context, "--context")
    return basis.changed(storage=storage, context=context or basis.context, assumptions=(*said,))


def _answered(assumption: str, request: Request) -> bool:
    given = {"--tp": request.sizes.keys() & {"tp", "num_devices"}}
    typed = request.bytes.weight_dtype is not None or request.hardware.dtype
    return any(
        option in assumption and each for option, each in {**given, "--weight-dtype": typed}.items()
    )


def report_inference(
    log: RankLog, source: str | None, request: Request, held: Sequence[Benchmark]
) -> ServingReport:
    basis = rebased(log.serving or Serving(engine=GENERATE), request, held)
    report = report_serving(log, basis, source, request.convention)
    return benchmarks.beside(
        report, [b for b in held if benchmarks.matmul_rates([b], report.dtype)]
    )
