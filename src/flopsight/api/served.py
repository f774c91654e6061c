"""A record of a server or of `generate`, scored with the options of `report` or `watch`."""

from dataclasses import replace

from flopsight.analysis.benchmark_findings import matmul_rates
from flopsight.analysis.run import Run
from flopsight.analysis.runs.serving import GENERATE, run_from_serving
from flopsight.analysis.runs.serving_layout import oversized_weights, sharing_devices
from flopsight.api.evidence_kinds import EvidenceKind
from flopsight.api.given_model import GivenModel
from flopsight.api.memory_options import devices_per_copy
from flopsight.api.report_options import ReportOptions
from flopsight.core.errors import InputError
from flopsight.core.quantities import plural, si
from flopsight.core.record import RankLog, ServingBasis
from flopsight.counting.load_config import built_in_configs, plain_name
from flopsight.counting.source import serving_workloads

# A record keeps these assumptions as text, until an option settles them.
ONE_DEVICE = "Each engine has one device. If not, give --tp or --num-devices."
AS_CONFIGURED = "Weights have the config's dtype, or else 16 bits. If not, give --weight-dtype."


def inference_kinds(basis: ServingBasis | None, options: ReportOptions) -> EvidenceKind:
    """What there is for options to apply to. `basis` is what was recorded, if anything was."""
    if (basis and basis.peak) or options.hardware.names_device or options.benchmarks:
        return EvidenceKind.INFERENCE_RECORD | EvidenceKind.INFERENCE_WITH_PEAK
    return EvidenceKind.INFERENCE_RECORD


def run_from_inference(log: RankLog, source: str | None, options: ReportOptions) -> Run:
    """`source` is where the record is kept."""
    basis = apply_options(log.serving or ServingBasis(engine=GENERATE), options)
    return with_benchmarks(run_from_serving(log, basis, source, options.convention), options)


def with_benchmarks(run: Run, options: ReportOptions) -> Run:
    # A benchmark of memory alone has given its bandwidth, and has no more to add.
    with_matmuls = (each for each in options.benchmarks if matmul_rates([each], run.hardware.dtype))
    return replace(run, benchmarks=tuple(with_matmuls))


def apply_options(basis: ServingBasis, options: ReportOptions) -> ServingBasis:
    """What is known of the model, the device and the layout, with the user's in their place."""
    model = _served_model(basis, options.model)
    if model.is_known:
        if model.source and model.source.has_decoder and basis.engine != GENERATE:
            raise InputError(
                "a server that runs an encoder-decoder model is not supported. Use `flopsight "
                "calc`."
            )
        workloads = serving_workloads(model.source)
        prefill, decode = (model.with_bytes(model.ledger(workload)) for workload in workloads)
        basis = basis.changed(prefill=prefill, decode=decode, later_states=())
    basis = _with_device(basis, options)
    basis = _with_storage(basis, model, options)
    if basis.dp_attention:
        basis = _with_whole_group(basis, options.num_devices, options.tp)
    else:
        basis = _with_layout(basis, options.num_devices, options.tp)
    basis = _with_ep(basis, options.ep)
    return basis.changed(context=options.workload.context or basis.context)


def _served_model(basis: ServingBasis, given: GivenModel) -> GivenModel:
    """A server's own name for its model is taken if it is built in. Nothing is fetched for it."""
    name = plain_name((basis.served_name or "").lower().rstrip("/"))
    if not (given.is_known or basis.decode) and name in built_in_configs():
        return GivenModel(name, {})
    return given


def _with_device(basis: ServingBasis, options: ReportOptions) -> ServingBasis:
    hardware, benchmarks = options.hardware, options.benchmarks
    if basis.peak:
        has_new_peak = hardware.names_device or bool(hardware.dtype)
        hardware = hardware._replace(
            device=hardware.device or basis.peak.device, dtype=hardware.dtype or basis.peak.dtype
        )
    else:
        has_new_peak = hardware.names_device or bool(benchmarks)
    if has_new_peak:
        basis = basis.changed(peak=hardware.peak(benchmarks))
    if has_new_peak or benchmarks or options.memory.bandwidth_gbs is not None:
        memory = options.memory.device_memory(basis.peak, benchmarks, hardware.devices_file)
        basis = basis.changed(memory=memory)
    return basis


def _with_storage(basis: ServingBasis, model: GivenModel, options: ReportOptions) -> ServingBasis:
    """A precision that the user gave, or that a meter saw, stays until another is given."""
    memory, dtype = options.memory, options.hardware.dtype
    new = memory.storage(model, basis.peak.dtype if basis.peak else "bf16")
    weights = cache = basis.storage or new
    weights_were_guessed = basis.engine != GENERATE and not basis.weight_dtype
    if memory.weight_dtype is not None:
        weights = new
        basis = basis.changed(weight_dtype=str(memory.weight_dtype))
    elif weights_were_guessed and (model.is_known or dtype):
        weights = new
    if memory.kv_dtype is not None:
        cache = new
    if memory.weight_dtype is not None or dtype:
        basis = _without_assumption(basis, AS_CONFIGURED)
    return basis.changed(storage=replace(weights, cache_bits=cache.cache_bits))


def _with_layout(basis: ServingBasis, num_devices: int | None, tp: int | None) -> ServingBasis:
    if not (num_devices or tp):
        return basis
    if num_devices and num_devices % (basis.engines * (tp or 1)):
        raise InputError(
            f"--num-devices must be a multiple of the {basis.engines} engines × --tp {tp or 1}."
        )
    engine_devices = num_devices // basis.engines if num_devices else None
    tp = devices_per_copy(tp, engine_devices, basis.decode)
    basis = basis.changed(tp=tp, devices=num_devices or tp * basis.engines)
    return _without_assumption(basis, ONE_DEVICE)


def _with_whole_group(basis: ServingBasis, num_devices: int | None, tp: int | None) -> ServingBasis:
    """Under data-parallel attention, SGLang's --tp is the devices of all its engines together.

    The server has shown each engine's devices. Any more are those of engines on other nodes.
    """
    if num_devices and (num_devices < basis.devices or num_devices % basis.tp):
        raise InputError(
            f"the server has {basis.engines} engines of {plural(basis.tp, 'device')} each, so "
            f"--num-devices cannot be {num_devices}. Leave it out."
        )
    if tp and tp % basis.tp:
        raise InputError(f"give --tp as SGLang was given it: a multiple of {basis.tp}.")
    if not (num_devices or tp):
        return basis
    return basis.changed(ep=max(num_devices or 0, tp or 0, basis.devices))


def _with_ep(basis: ServingBasis, ep: int | None) -> ServingBasis:
    if ep is None or (ep == 1 and not (basis.ep or basis.pools_experts)):
        return basis
    if ep % basis.tp:
        raise InputError(
            f"--ep must be a multiple of the number of devices per engine, {basis.tp}."
        )
    basis = basis.changed(ep=ep)
    if basis.decode and not sharing_devices(basis):
        raise InputError("--ep is for a model with experts, and this has none. Leave it out.")
    return basis


def refuse_engines_too_small(basis: ServingBasis) -> None:
    """Several engines that cannot hold the model show that their layout is not as assumed."""
    if basis.engines > 1 and (weight_bytes := oversized_weights(basis)):
        raise InputError(
            f"with {basis.engines} engines of {plural(basis.tp, 'device')} each, a device would "
            f"hold {si(weight_bytes, 'B')} of weights, which is more than it has. Give --tp for "
            "an engine's devices, --ep for all the devices that share the experts, or "
            "--weight-dtype."
        )


def _without_assumption(basis: ServingBasis, settled: str) -> ServingBasis:
    return basis.changed(assumptions=tuple(text for text in basis.assumptions if text != settled))
