"""The steps of each benchmark. A plan checks its options, and then yields the result so far."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from flopsight.api.flops import flops
from flopsight.api.memory_options import devices_per_copy
from flopsight.bench import kernels, matmul, random_model, saturation, shapes
from flopsight.bench.saturation import SUITE, SuiteTask
from flopsight.bench.search import search
from flopsight.bench.session import BenchSession
from flopsight.core.errors import InputError, needs_extra, parse_choice
from flopsight.core.ledger import FORWARD, Ledger
from flopsight.core.measures import Span, measure_of
from flopsight.core.peak import utilization
from flopsight.counting.families import as_transformers
from flopsight.counting.source import CountableModel
from flopsight.hardware.device import Device
from flopsight.reports.results.benchmark import DTYPES, Benchmark, MemoryRate, Saturation
from flopsight.reports.results.flop_count import FlopCount

_MATMUL_SEQ_LEN = 4096
_MODEL_SEQ_LEN = 512
# The linear layers of a traced model must hold its forward FLOPs to within this share.
_LINEAR_TOLERANCE = 0.05
# A memory benchmark's buffer is this many times the cache, so that it cannot be served from there.
_CACHES_PER_BUFFER = 8
_LEAST_BUFFER_BYTES = 2**28
_DEFAULT_NOISE_BAND = 0.03
_DEFAULT_MAX_BATCH = 2**16


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """The options of `benchmark` that say what is measured. Each plan reads those that it takes."""

    dtypes: Sequence[str]
    model: object
    seq_len: int | None
    phase: str | None
    micro_batch: int | None
    tp: int | None
    only: str | Sequence[str] | None
    noise_band: float | None
    max_batch: int | None
    max_memory: int | None


def measure_matmuls(
    session: BenchSession, result: Benchmark, entry: Device | None, options: PlanOptions
) -> Iterator[Benchmark]:
    """The best matmul of each dtype, and then the matmuls of --model, if there is one."""
    model = None
    dtypes = options.dtypes or DTYPES
    if options.model is not None:
        model = _model_matmuls(options)
        dtypes = options.dtypes
        _require_dtype(session, result.dtype)
    for dtype in dict.fromkeys([result.dtype, *dtypes]):
        result = _with_matmul_rate(session, result, entry, dtype)
        yield result
    sustained, peak = result.sustained_flops_per_s, result.peak_flops_per_s
    if not (model and sustained and peak):
        return
    result = replace(result, model=model.description)
    for shape in shapes.measure(
        session,
        model.layers,
        result.dtype,
        train=model.is_training,
        tp=model.tp,
        model_flops=model.model_flops,
        best_per_s=sustained,
    ):
        result = replace(result, shapes=(*result.shapes, shape))
        yield result
    yield replace(result, mfu_ceiling=shapes.best_rate(result.shapes, sustained) / peak)


def _with_matmul_rate(
    session: BenchSession, result: Benchmark, entry: Device | None, dtype: str
) -> Benchmark:
    """Measure one dtype. The result's own dtype gives its headline figures too."""
    peak = entry.peak_flops_per_s.get(dtype) if entry else None
    published = entry.sustained_flops_per_s.get(dtype) if entry else None
    rate = matmul.measure(session, dtype)
    rate = replace(rate, peak_flops_per_s=peak, published_flops_per_s=published)
    if dtype == result.dtype:
        peak_basis = None
        if peak:
            peak_basis = "datasheet"
        elif rate.burst_flops_per_s:
            peak_basis = "measured"
        result = replace(
            result,
            burst_flops_per_s=rate.burst_flops_per_s,
            sustained_flops_per_s=rate.sustained_flops_per_s,
            peak_flops_per_s=peak or rate.burst_flops_per_s,
            peak_basis=peak_basis,
        )
    rates = sorted([*result.matmuls, rate], key=lambda each: DTYPES.index(each.dtype))
    return replace(result, matmuls=tuple(rates))


def _require_dtype(session: BenchSession, dtype: str) -> None:
    if reason := session.objection(matmul.unsupported(session.rig, dtype)):
        raise InputError(f"{dtype} is unsupported: {reason}. Choose another --dtype.")


def _read_config(model: object) -> CountableModel:
    source = CountableModel(model)
    if not source.config.get("model_type"):
        raise InputError("a benchmark builds its model from a config. Give a transformers model.")
    return source


def _seq_len(source: CountableModel, given: int | None, default: int) -> int:
    """A vision transformer's length is fixed by its config's image size."""
    if source.model and source.model.patch and source.max_len:
        if given not in (None, source.max_len):
            raise InputError(f"{source.name} takes images of one size. Leave out --seq-len.")
        return source.max_len
    return given or min(source.max_len or default, default)


@dataclass(frozen=True, kw_only=True)
class _ModelMatmuls:
    """The linear layers that one micro-batch of a model goes through."""

    description: str
    layers: list[shapes.LinearLayer]
    is_training: bool
    tp: int
    model_flops: int


def _model_matmuls(options: PlanOptions) -> _ModelMatmuls:
    source = _read_config(options.model)
    batch = options.micro_batch or 1
    length = _seq_len(source, options.seq_len, _MATMUL_SEQ_LEN)
    phase = parse_choice(
        options.phase or "train", ("train", "inference", "prefill", "decode"), "--phase"
    )
    if phase == "inference":
        phase = "prefill"
    is_decode = phase == "decode"
    span = Span(1, length - 1, 1) if is_decode else Span(length, 0, length)
    count = flops(
        source.config,
        seq_len=length,
        batch=batch,
        phase=phase,
        context=length if is_decode else None,
        all_logits=phase == "prefill",
    )
    layers = _linear_layers(source, span, batch)
    if not (layers and (source.model or _holds_forward_flops(layers, count))):
        raise InputError(
            f"{source.name} is not made of linear layers that each see every token, so its matmul "
            "shapes are not known. Use `bench model`."
        )
    with_heads = source.with_bytes(Ledger(origin="config")) if source.model else None
    tp = devices_per_copy(options.tp, None, with_heads)
    description = f"{source.name}, {phase}, {batch:,} × {length:,} tokens"
    if tp > 1:
        description += f", tp {tp}"
    return _ModelMatmuls(
        description=description,
        layers=layers,
        is_training=phase == "train",
        tp=tp,
        model_flops=count.model_flops,
    )


def _linear_layers(source: CountableModel, span: Span, batch: int) -> list[shapes.LinearLayer]:
    """From the config's reader, or else from a module that is built without weights."""
    if source.model:
        return [*shapes.layers_of(source.model, lambda p: batch * measure_of(p.measure, span))]
    needs_extra(f"tracing {source.name}", "transformers")
    module = random_model.meta_model(as_transformers(source.config), source.name)
    return [
        shapes.LinearLayer(re.sub(r".*\.\d+\.", "", name), batch * span.new, inputs, outputs, 1)
        for name, inputs, outputs in random_model.linear_layers(module)
    ]


def _holds_forward_flops(layers: list[shapes.LinearLayer], count: FlopCount) -> bool:
    """Whether the layers do all of the forward pass but attention's core."""
    layer_flops = sum(2 * each.rows * each.inputs * each.outputs * each.calls for each in layers)
    forward = (entry for entry in count.entries if entry.pass_ == FORWARD)
    forward_flops = sum(entry.flops for entry in forward if entry.group != "attention_core")
    return abs(layer_flops / (forward_flops or 1) - 1) < _LINEAR_TOLERANCE


def measure_memory(
    session: BenchSession, result: Benchmark, entry: Device | None, options: PlanOptions
) -> Iterator[Benchmark]:
    """The bandwidth of each memory kernel, and then a matmul, for the roofline's ridge."""
    rig = session.rig
    _require_dtype(session, result.dtype)
    wanted_bytes = max(_CACHES_PER_BUFFER * rig.cache_bytes, _LEAST_BUFFER_BYTES)
    buffer_bytes = min(session.group.gather(min(wanted_bytes, rig.free_bytes() // 3)))
    if buffer_bytes < 2 * rig.cache_bytes:
        raise InputError("there is too little free memory for buffers larger than the cache.")
    result = replace(
        result,
        buffer_bytes=buffer_bytes,
        cache_bytes=rig.cache_bytes,
        peak_bytes_per_s=entry.bandwidth_bytes_per_s if entry else None,
    )
    for name, (kernel, moved_bytes) in kernels.memory_kernels(rig, buffer_bytes).items():
        session.tell(f"memory: {name}")
        window, _ = session.hold(name, kernel, moved_bytes)
        rates = (*result.kernels, MemoryRate(kernel=name, bytes_per_s=window.rate, window=window))
        bandwidth = max(rate.bytes_per_s for rate in rates)
        result = replace(result, kernels=rates, bandwidth_bytes_per_s=bandwidth)
        yield result
    del kernel  # It holds the buffers, and the matmul needs their memory.
    result = _with_matmul_rate(session, result, entry, result.dtype)
    sustained = result.sustained_flops_per_s
    yield replace(result, ridge_flops_per_byte=sustained and sustained / bandwidth)


def measure_models(
    session: BenchSession, result: Benchmark, entry: Device | None, options: PlanOptions
) -> Iterator[Benchmark]:
    """The suite's workloads, or those of --model, each at the batch that saturates the device."""
    limits = saturation.SweepLimits(
        _DEFAULT_NOISE_BAND if options.noise_band is None else options.noise_band,
        options.max_batch or _DEFAULT_MAX_BATCH,
        options.max_memory,
    )
    dtype = parse_choice(result.dtype, ("bf16", "fp16", "tf32", "fp32"), "a model's --dtype")
    tasks = _suite_tasks(options) if options.model is None else _model_tasks(options)
    _require_dtype(session, dtype)
    rated = entry.peak_flops_per_s.get(dtype) if entry else None
    peak = rated or _measure_peak(session, dtype)
    result = replace(
        result,
        suite_version=saturation.SUITE_VERSION,
        software=result.software | {"transformers": version("transformers")},
        peak_flops_per_s=peak,
        peak_basis="datasheet" if rated else "measured",
    )
    for task, config in tasks:
        session.tell(f"{task.name}: counting")
        sample, count = _count_sample(task, config)
        has_tokens = "input_ids" in sample
        if options.seq_len and not has_tokens:
            raise InputError(f"{task.name} takes no tokens. Leave out --seq-len.")
        unmeasured = Saturation(
            name=task.name,
            phase=task.phase,
            dtype=dtype,
            seq_len=task.seq_len if has_tokens else None,
            params=count.params,
            flops_per_sample=None if count.gaps else count.model_flops,
            noise_band=limits.noise_band,
            stopped="",
        )
        measured = saturation.saturate(session, unmeasured, config, sample, limits)
        result = replace(result, workloads=(*result.workloads, _with_mfu(measured, peak)))
        yield result


def _count_sample(task: SuiteTask, config: Mapping[str, Any]) -> tuple[dict[str, Any], FlopCount]:
    """One sample's inputs for the task's model, and their FLOPs."""
    module = random_model.meta_model(config, task.name)
    length = task.seq_len or _MODEL_SEQ_LEN
    sample = random_model.sample(module, length, task.target_len or length)
    try:
        if task.phase == "train":
            return sample, flops(module, inputs=sample)
        return sample, flops(module, inputs=sample, phase="prefill", all_logits=True)
    except InputError as error:
        raise InputError(f"{task.name} does not run on token ids or images alone.") from error


def _with_mfu(workload: Saturation, peak_flops_per_s: float) -> Saturation:
    if not workload.flops_per_sample:
        return workload

    def mfu_at(samples_per_s: float | None) -> float | None:
        if not samples_per_s:
            return None
        return utilization(workload.flops_per_sample, 1 / samples_per_s, peak_flops_per_s)

    curve = tuple(replace(point, mfu=mfu_at(point.samples_per_s)) for point in workload.curve)
    return replace(workload, curve=curve, mfu=mfu_at(workload.samples_per_s))


def _measure_peak(session: BenchSession, dtype: str) -> float:
    """The best matmul rate of any rank in a short search, for a device with no datasheet."""
    rig = session.rig
    session.tell("measuring the peak")
    search_s = 1 if session.quick else 4
    with rig.precision(dtype):
        best = search(kernels.TorchMatmuls(rig, dtype, 0), search_s, rig.free_bytes() // 8)
    return max(session.group.gather(best.flops_per_s))


def _suite_tasks(options: PlanOptions) -> list[tuple[SuiteTask, Mapping[str, Any]]]:
    """The suite's tasks, or those of --only, each with its model's config."""
    if options.seq_len or options.phase:
        raise InputError("the suite's lengths and phases are fixed. Give --model, or --only.")
    names = [task.name for task in SUITE]
    only = [options.only] if isinstance(options.only, str) else options.only
    wanted = [parse_choice(name, names, "--only") for name in only or names]
    return [(task, CountableModel(task.model).config) for task in SUITE if task.name in wanted]


def _model_tasks(options: PlanOptions) -> list[tuple[SuiteTask, Mapping[str, Any]]]:
    """Training and inference of --model, or the one of them that --phase names."""
    if options.only:
        raise InputError("--only chooses from the suite. Leave out either --only or --model.")
    source = _read_config(options.model)
    length = _seq_len(source, options.seq_len, _MODEL_SEQ_LEN)
    if source.max_len and length > source.max_len:
        raise InputError(f"{source.name} takes up to {source.max_len:,} tokens. Lower --seq-len.")
    phases = ["train", "inference"]
    if options.phase:
        phase = parse_choice(options.phase, ("train", "inference", "prefill"), "--phase")
        phases = ["train"] if phase == "train" else ["inference"]
    return [
        (
            SuiteTask(f"{source.name}-{phase}", source.name, phase, length),
            as_transformers(source.config),
        )
        for phase in phases
    ]


PLANS: dict[str, Callable[..., Iterator[Benchmark]]] = {
    "matmul": measure_matmuls,
    "memory": measure_memory,
    "model": measure_models,
}
