"""The steps of each benchmark. A plan checks its options, and then yields the result so far."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from flopsight.api.flops import flops
from flopsight.api.storage import ByteOptions
from flopsight.bench import kernels, matmul, random_model, saturation, shapes
from flopsight.bench.saturation import SUITE, Task
from flopsight.bench.search import search
from flopsight.bench.session import Session
from flopsight.core import quantities
from flopsight.core.errors import InputError, choice, needs_extra
from flopsight.core.ledger import FORWARD, Ledger
from flopsight.core.measures import Span, measure_of
from flopsight.core.peak import utilization
from flopsight.core.quantities import Quantity, optional
from flopsight.counting.families import as_transformers
from flopsight.counting.source import Source
from flopsight.hardware.device import Device
from flopsight.reports.results.benchmark import DTYPES, Benchmark, MemoryRate, Saturation

_USUAL_LENGTH, _SHORT_LENGTH = 4096, 512
_CACHES, _LEAST_BUFFER = 8, 2**28
_NOISE_BAND, _MAX_BATCH = 0.03, 2**16


def _with_rate(session: Session, found: Benchmark, entry: Device | None, dtype: str) -> Benchmark:
    peak = entry.peak_flops_per_s.get(dtype) if entry else None
    published = entry.sustained_flops_per_s.get(dtype) if entry else None
    rate = replace(
        matmul.measure(session, dtype), peak_flops_per_s=peak, published_flops_per_s=published
    )
    if dtype == found.dtype:
        found = replace(
            found,
            burst_flops_per_s=rate.burst_flops_per_s,
            sustained_flops_per_s=rate.sustained_flops_per_s,
            peak_flops_per_s=peak or rate.burst_flops_per_s,
            peak_basis="datasheet" if peak else "measured" if rate.burst_flops_per_s else None,
        )
    rates = sorted([*found.matmuls, rate], key=lambda each: DTYPES.index(each.dtype))
    return replace(found, matmuls=tuple(rates))


def _must_run(session: Session, dtype: str) -> None:
    if reason := session.objection(matmul.unsupported(session.rig, dtype)):
        raise InputError(f"{dtype} is unsupported: {reason}. Choose another --dtype.")


def _trains(phase: str | None) -> bool:
    return (
        choice(phase or "train", ("train", "inference", "prefill", "decode"), "--phase") == "train"
    )


def _source(model: object) -> Source:
    source = Source(model)
    if not source.config.get("model_type"):
        raise InputError("a benchmark builds its model from a config. Give a transformers model.")
    return source


def _length(source: Source, given: Quantity | None, usual: int) -> int:
    if source.model and source.model.patch and source.max_len:
        return source.max_len
    length = optional(quantities.length, given, "--seq-len")
    return length or min(source.max_len or usual, usual)


def matmuls(
    session: Session,
    found: Benchmark,
    entry: Device | None,
    dtypes: Sequence[str],
    model: object = None,
    **sizes: Any,
) -> Iterator[Benchmark]:
    if sizes and model is None:
        raise InputError(f"--{min(sizes).replace('_', '-')} sizes a model's shapes. Give --model.")
    if model is not None:
        name, layers, how = _layers(_source(model), **sizes)
        _must_run(session, found.dtype)
    for dtype in dict.fromkeys([found.dtype, *(dtypes or DTYPES * (model is None))]):
        yield (found := _with_rate(session, found, entry, dtype))
    held, peak = found.sustained_flops_per_s, found.peak_flops_per_s
    if model is not None and held and peak:
        found = replace(found, model=name)
        for shape in shapes.measure(session, layers, found.dtype, best_per_s=held, **how):
            yield (found := replace(found, shapes=(*found.shapes, shape)))
        yield replace(found, mfu_ceiling=shapes.best_rate(found.shapes, held) / peak)


def _layers(
    source: Source,
    seq_len: Quantity | None = None,
    micro_batch: Quantity | None = None,
    phase: str | None = None,
    tp: Quantity | None = None,
) -> tuple[str, list[shapes.Layer], dict[str, Any]]:
    batch = optional(quantities.count, micro_batch, "--micro-batch") or 1
    length, train = _length(source, seq_len, _USUAL_LENGTH), _trains(phase)
    decode = str(phase).strip().lower() == "decode"
    span = Span(1, length - 1, 1) if decode else Span(length, 0, length)
    own: dict[str, Any] = {"phase": "decode" if decode else "train" if train else "prefill"}
    own |= {"context": length} if decode else {"all_logits": not train}
    count = flops(source.config, seq_len=length, batch=batch, **own)
    if source.model:
        layers = [*shapes.layers_of(source.model, lambda p: batch * measure_of(p.measure, span))]
    else:
        needs_extra(f"tracing {source.name}", "transformers")
        linear = random_model.linear_layers(
            random_model.outline(as_transformers(source.config), source.name)
        )
        layers = [
            shapes.Layer(re.sub(r".*\.\d+\.", "", name), batch * span.new, inputs, outputs, 1)
            for name, inputs, outputs in linear
        ]
    listed = sum(2 * each.rows * each.inputs * each.outputs * each.calls for each in layers)
    forward = (e for e in count.entries if e.pass_ == FORWARD and e.group != "attention_core")
    if not (
        layers and (source.model or abs(listed / (sum(e.flops for e in forward) or 1) - 1) < 0.05)
    ):
        raise InputError(
            f"the work of {source.name} is not that of linear layers which each see every token, "
            "so its shapes are not known. Use `bench model`."
        )
    sized = source.with_bytes(Ledger(origin="config")) if source.model else None
    degree = ByteOptions(tp=tp).degree(None, sized)
    name = f"{source.name}, {own['phase']}, {batch:,} × {length:,} tokens" + f", tp {degree}" * (
        degree > 1
    )
    return name, layers, {"train": train, "tp": degree, "model_flops": count.model_flops}


def memory(
    session: Session, found: Benchmark, entry: Device | None, dtypes: Sequence[str]
) -> Iterator[Benchmark]:
    rig = session.rig
    _must_run(session, found.dtype)
    size = min(max(_CACHES * rig.cache_bytes, _LEAST_BUFFER), rig.free_bytes() // 3)
    if (size := min(session.group.gather(size))) < 2 * rig.cache_bytes:
        raise InputError("there is too little free memory for buffers larger than the cache.")
    rated = entry.bandwidth_bytes_per_s if entry else None
    found = replace(found, buffer_bytes=size, cache_bytes=rig.cache_bytes, peak_bytes_per_s=rated)
    for name, (run, moved) in kernels.memory_kernels(rig, size).items():
        session.tell(f"memory: {name}")
        held, _ = session.hold(name, run, moved)
        rates = (*found.kernels, MemoryRate(kernel=name, bytes_per_s=held.rate, window=held))
        best = max(each.bytes_per_s for each in rates)
        yield (found := replace(found, kernels=rates, bandwidth_bytes_per_s=best))
    del run
    found = _with_rate(session, found, entry, found.dtype)
    rate = found.sustained_flops_per_s
    yield replace(found, ridge_flops_per_byte=rate and rate / best)


def suite(
    session: Session,
    found: Benchmark,
    entry: Device | None,
    dtypes: Sequence[str],
    *,
    noise_band: Quantity | None = None,
    max_batch: Quantity | None = None,
    max_memory: Quantity | None = None,
    **which: Any,
) -> Iterator[Benchmark]:
    limits = saturation.Limits(
        _NOISE_BAND if noise_band is None else quantities.margin(noise_band, "--noise-band"),
        optional(quantities.count, max_batch, "--max-batch") or _MAX_BATCH,
        optional(quantities.size, max_memory, "--max-memory"),
    )
    dtype = choice(found.dtype, ("bf16", "fp16", "tf32", "fp32"), "a model's --dtype")
    tasks = list(_tasks(**which))
    _must_run(session, dtype)
    rated = entry.peak_flops_per_s.get(dtype) if entry else None
    peak = rated or _measured_peak(session, dtype)
    found = replace(
        found,
        suite_version=saturation.SUITE_VERSION,
        software=found.software | {"transformers": version("transformers")},
        peak_flops_per_s=peak,
        peak_basis="datasheet" if rated else "measured",
    )
    for task, config in tasks:
        session.tell(f"{task.name}: counting")
        module = random_model.outline(config, task.name)
        length = task.seq_len or _SHORT_LENGTH
        sample = random_model.sample(module, length, task.target_len or length)
        phase: dict[str, Any] = {"phase": "prefill", "all_logits": True}
        try:
            count = flops(module, inputs=sample, **{} if task.phase == "train" else phase)
        except InputError as error:
            raise InputError(f"{task.name} does not run on token ids or images alone.") from error
        blank = Saturation(
            name=task.name,
            phase=task.phase,
            dtype=dtype,
            seq_len=task.seq_len if "input_ids" in sample else None,
            params=count.params,
            flops_per_sample=None if count.gaps else count.model_flops,
            noise_band=limits.noise_band,
            stopped="",
        )
        done = saturation.saturate(session, blank, config, sample, limits)
        if each := done.flops_per_sample:
            curve = (
                replace(point, mfu=utilization(each, 1 / point.samples_per_s, peak))
                for point in done.curve
            )
            mfu = utilization(each, 1 / done.samples_per_s, peak) if done.samples_per_s else None
            done = replace(done, curve=tuple(curve), mfu=mfu)
        yield (found := replace(found, workloads=(*found.workloads, done)))


def _measured_peak(session: Session, dtype: str) -> float:
    rig = session.rig
    session.tell("measuring the peak")
    with rig.precision(dtype):
        own = search(
            kernels.Products(rig, dtype, 0), 1 if session.quick else 4, rig.free_bytes() // 8
        ).flops_per_s
    return max(session.group.gather(own))


def _tasks(
    model: object = None,
    seq_len: Quantity | None = None,
    phase: str | None = None,
    only: str | Sequence[str] | None = None,
) -> Iterator[tuple[Task, Mapping[str, Any]]]:
    if model is None:
        if seq_len or phase:
            raise InputError("the suite's lengths and phases are fixed. Give --model, or --only.")
        names = [task.name for task in SUITE]
        wanted = [
            choice(n, names, "--only") for n in ([only] if isinstance(only, str) else only or names)
        ]
        yield from ((task, Source(task.model).config) for task in SUITE if task.name in wanted)
        return
    if only:
        raise InputError("--only chooses from the suite. Leave it out, or --model.")
    source = _source(model)
    length = _length(source, seq_len, _SHORT_LENGTH)
    if source.max_len and length > source.max_len:
        raise InputError(f"{source.name} takes up to {source.max_len:,} tokens. Lower --seq-len.")
    word = phase and choice(phase, ("train", "inference", "prefill"), "--phase")
    for each in ["train" if word == "train" else "inference"] if word else ["train", "inference"]:
        yield (
            Task(f"{source.name}-{each}", source.name, each, length),
            as_transformers(source.config),
        )


PLANS: dict[str, Callable[..., Iterator[Benchmark]]] = {
    "matmul": matmuls,
    "memory": memory,
    "model": suite,
}
