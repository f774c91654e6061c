"""From options to what a server's or a meter's inference is scored with."""

from collections.abc import Sequence
from dataclasses import replace

from flopsight.analysis.benchmark_findings import matmul_rates
from flopsight.analysis.run import Run
from flopsight.analysis.runs.serving import GENERATE, run_from_serving
from flopsight.api.hardware_options import HardwareOptions
from flopsight.api.request import Request
from flopsight.api.storage import ByteOptions
from flopsight.api.subject import Subject
from flopsight.core import quantities
from flopsight.core.errors import InputError
from flopsight.core.quantities import optional
from flopsight.core.record import RankLog, Serving
from flopsight.counting.load_config import built_in, plain_name
from flopsight.counting.source import serving_workloads
from flopsight.reports.results.benchmark import Benchmark

ONE_DEVICE = "Each engine has one device. Give --tp or --num-devices."
AS_CONFIGURED = "Weights are as the model's config has them, or in 16 bits. Give --weight-dtype."


def rebased(basis: Serving, request: Request, held: Sequence[Benchmark]) -> Serving:
    """A server's own name for its model is taken if it is built in. Nothing is fetched for it."""
    subject, of_bytes, (device, dtype, given, file) = (
        request.subject,
        request.bytes,
        request.hardware,
    )
    name = plain_name((basis.served_name or "").lower().rstrip("/"))
    if not (subject.known or basis.decode) and name in built_in():
        subject = Subject(name, {})
    if subject.known:
        if subject.source and subject.source.has_decoder and basis.engine != GENERATE:
            raise InputError("a server of an encoder-decoder cannot be scored. Use `calc`.")
        prefill, decode = (
            subject.with_bytes(subject.ledger(w)) for w in serving_workloads(subject.source)
        )
        basis = basis.changed(prefill=prefill, decode=decode)
    old = basis.peak
    if device or given is not None or (dtype and old) or (held and not old):
        own = device or (old.device if old else None), dtype or (old.dtype if old else None)
        basis = basis.changed(peak=HardwareOptions(*own, given, file).peak(held))
    if basis.peak is not old or of_bytes.bandwidth_gbs is not None or held:
        basis = basis.changed(memory=of_bytes.memory(basis.peak, held, file))
    basis = _stored(basis, subject, of_bytes, bool(dtype))
    devices, tp = request.sizes.get("num_devices"), request.sizes.get("tp")
    if devices or tp:
        if devices and devices % (basis.engines * (tp or 1)):
            raise InputError(
                f"--num-devices must be a multiple of the {basis.engines} engines × --tp {tp or 1}."
            )
        tp = replace(of_bytes, tp=tp).degree(devices and devices // basis.engines, basis.decode)
        basis = basis.changed(tp=tp, devices=devices or tp * basis.engines)
        basis = basis.changed(assumptions=tuple(a for a in basis.assumptions if a != ONE_DEVICE))
    context = optional(quantities.length, request.workload.context, "--context")
    return basis.changed(context=context or basis.context)


def _stored(basis: Serving, subject: Subject, options: ByteOptions, new_dtype: bool) -> Serving:
    """A precision that the user gave, or that a meter saw, stays until another is given."""
    found = options.storage(subject, basis.peak.dtype if basis.peak else "bf16")
    old, typed = basis.storage or found, options.weight_dtype is not None
    guessed = basis.engine != GENERATE and not basis.weight_dtype
    weights = found if typed or (guessed and (subject.known or new_dtype)) else old
    cache = old if options.kv_dtype is None else found
    said = (each for each in basis.assumptions if each != AS_CONFIGURED or not (typed or new_dtype))
    return basis.changed(
        storage=replace(weights, cache_bits=cache.cache_bits),
        weight_dtype=str(options.weight_dtype) if typed else basis.weight_dtype,
        assumptions=tuple(said),
    )


def run_from_inference(
    log: RankLog, source: str | None, request: Request, benchmarks: Sequence[Benchmark]
) -> Run:
    """A record of a server or of `generate`, scored with the options of `request`."""
    basis = rebased(log.serving or Serving(engine=GENERATE), request, benchmarks)
    run = run_from_serving(log, basis, source, request.convention)
    # A benchmark of memory alone has given its bandwidth, and has no more to add.
    with_matmuls = (each for each in benchmarks if matmul_rates([each], run.hardware.dtype))
    return replace(run, benchmarks=tuple(with_matmuls))
