"""Ceilings, servers and FP8, as blocks of plain words."""

from collections.abc import Callable, Iterator, Sequence

from flopsight.core.quantities import duration, figures, percent, plural, short, si, speed
from flopsight.reports.blocks import Block, Facts, Table, Words
from flopsight.reports.report import Report
from flopsight.reports.results.inference import Fp8Report, Point, Roofline
from flopsight.reports.results.serving import PhaseFigures, ServingFigures, ServingPoint

_ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "llamacpp": "llama.cpp", "generate": "generate()"}
_COLUMNS = "time", "prefill/s", "decode/s", "running", "waiting", "MFU", "MBU", "ceiling"
_HEADER_EVERY = 25


def _share(value: float | None) -> str:
    return "-" if value is None else percent(value)


def _amount(value: float | None) -> str:
    return "-" if value is None else short(value)


def assumed(assumptions: Sequence[str]) -> Facts:
    return Facts([("assumed", each) for each in assumptions])


def ceiling(report: Report) -> Iterator[tuple[str, str]]:
    if report.mbu is not None and report.bandwidth_bytes_per_s:
        moved, most = (si(report.bandwidth_bytes_per_s * n, "B/s") for n in (report.mbu, 1))
        yield "MBU", f"{moved} of weights and cache ÷ {most} = {percent(report.mbu)}"
    if report.mfu_ceiling and report.ceiling_share:
        rate = f"{short(report.tokens_per_s_ceiling or 0)} tokens/s"
        reached = f"{report.ceiling_share:.0%} of it is reached"
        yield (
            "ceiling",
            f"{percent(report.mfu_ceiling)} MFU, or {rate}, by {report.bound}; {reached}",
        )


def roofline(found: Roofline) -> Iterator[Block]:
    rate = f"{short(found.tokens_per_s_ceiling)} tokens/s"
    most = "It does not fit; else at most" if found.fits is False else "At most"
    yield Words(f"{most} {percent(found.mfu_ceiling)} MFU, or {rate}: {found.bound}-bound", "bold")
    yield Facts([*_of_the_point(found), *_of_the_limits(found)])
    yield assumed(found.assumptions)
    contexts = list(dict.fromkeys(point.context for point in found.sweep))
    cells = {(point.batch, point.context): _cell(point) for point in found.sweep}
    rows = [
        [f"{batch:,}", *(cells[batch, context] for context in contexts)]
        for batch in dict.fromkeys(point.batch for point in found.sweep)
    ]
    yield Table(["batch", *(f"at {n:,}" if n else "ceiling" for n in contexts)], rows)
    yield Words("The MFU ceiling by batch and length. In brackets, it does not fit.", "dim")


def _cell(point: Point) -> str:
    return f"({percent(point.mfu_ceiling)})" if point.fits is False else percent(point.mfu_ceiling)


def _of_the_point(found: Roofline) -> Iterator[tuple[str, str]]:
    size = f"{short(found.params)} parameters" if found.params else None
    bits = f"weights in {found.weight_bits:.3g} bits, cache in {found.cache_bits:g}"
    yield "model", ", ".join(filter(None, (found.model, size))) + f"; {bits}"
    length = f" × {found.context:,} tokens" if found.context else ""
    shared = f", over {found.num_devices} devices" * (found.num_devices > 1)
    yield "workload", f"{found.phase}, batch {found.batch:,}{length}{shared}"
    rates = f"{speed(found.peak_flops_per_s)} in {found.dtype} ({found.peak_basis})"
    rates += f", {si(found.bandwidth_bytes_per_s, 'B/s')} ({found.bandwidth_basis})"
    yield "device", ": ".join(filter(None, (found.device_name, rates)))
    compute_s = found.flops / found.peak_flops_per_s
    yield "work", f"{si(found.flops, 'FLOP')} a pass by {found.convention}: {duration(compute_s)}"
    moved = f"{si(found.weight_bytes, 'B')} of weights + {si(found.cache_bytes, 'B')} of cache"
    yield "bytes", f"{moved}: {duration(found.bytes / found.bandwidth_bytes_per_s)}"
    ridge = figures(found.ridge_flops_per_byte)
    yield "intensity", f"{figures(found.intensity)} FLOPs a byte; the ridge is at {ridge}"


def _of_the_limits(found: Roofline) -> Iterator[tuple[str, str]]:
    turn = found.compute_bound_batch
    never = "no batch is compute-bound at this length"
    yield "bound", f"compute-bound from batch {turn:,}" if turn else never
    cache = found.memory_bytes - found.held_weight_bytes
    held = f"{si(found.held_weight_bytes, 'B')} of weights + {si(cache, 'B')} of cache"
    if found.capacity_bytes:
        held += f" {'fit' if found.fits else 'do not fit'} in {si(found.capacity_bytes, 'B')}"
    yield "memory", held + (f"; up to batch {found.max_batch:,}" if found.max_batch else "")
    if found.measured_mfu_ceiling and found.measured_tokens_per_s_ceiling:
        rate = f"{short(found.measured_tokens_per_s_ceiling)} tokens/s"
        yield (
            "measured",
            f"at the benchmark's rates, {percent(found.measured_mfu_ceiling)}, or {rate}",
        )


def headline(report: Report, serving: ServingFigures) -> str:
    if report.mfu is None:
        rates = (_amount(each.tokens_per_s or 0) for each in (serving.prefill, serving.decode))
        return "No MFU   prefill {} tokens/s   decode {} tokens/s".format(*rates)
    reached = f"   {report.ceiling_share:.0%} of the ceiling" if report.ceiling_share else ""
    return f"MFU {percent(report.mfu)} by {report.convention}   MBU {_share(report.mbu)}{reached}"


def served(report: Report, serving: ServingFigures) -> Iterator[Block]:
    yield Facts(list(_of_the_server(serving)))
    phases = {"prefill": serving.prefill, "decode": serving.decode}
    if serving.engine == "generate":
        header = ["", "tokens", "tokens/s", "MFU", "MBU", "ceiling", "reached", "bound"]
        yield Table(header, [[name, *_phase(each)] for name, each in phases.items()])
        return
    rows = {
        "under load": (*(each.tokens_per_s for each in phases.values()), report.mfu, report.mbu),
        "sustained": (
            serving.sustained_prefill_tokens_per_s,
            serving.sustained_decode_tokens_per_s,
            serving.sustained_mfu,
            serving.sustained_mbu,
        ),
        "peak": (
            serving.peak_prefill_tokens_per_s,
            serving.peak_decode_tokens_per_s,
            serving.peak_mfu,
            serving.peak_mbu,
        ),
    }
    yield Table(
        ["", "prefill tokens/s", "decode tokens/s", "MFU", "MBU"],
        [[name, *map(_amount, row[:2]), *map(_share, row[2:])] for name, row in rows.items()],
    )


def _phase(phase: PhaseFigures) -> list[str]:
    shares = map(_share, (phase.mfu, phase.mbu, phase.mfu_ceiling, phase.ceiling_share))
    return [_amount(phase.tokens), _amount(phase.tokens_per_s), *shares, phase.bound or "-"]


def _of_the_server(serving: ServingFigures) -> Iterator[tuple[str, str]]:
    engines = f", {serving.engines} engines" * (serving.engines > 1)
    where = f" at {serving.server}" if serving.server else ""
    yield "served by", f"{_ENGINES.get(serving.engine, serving.engine)}{where}{engines}"
    if serving.batch and serving.context:
        yield "decode", f"batch {serving.batch:.1f}, at {serving.context:,.0f} tokens of context"
    cached = f", and {short(serving.cached_tokens)} more from the cache" * bool(
        serving.cached_tokens
    )
    yield "computed", plural(round(serving.total_tokens), "token") + cached
    unseen = f"; {duration(serving.unseen_s)} more were not seen" * bool(serving.unseen_s)
    yield (
        "time",
        f"{duration(serving.wall_time_s)}, {duration(serving.steady_time_s)} steady{unseen}",
    )
    if serving.record:
        yield "record", serving.record


def live_lines(show: Callable[[str], None]) -> Callable[[ServingPoint | None], None]:
    lines = 0

    def poll(now: ServingPoint | None) -> None:
        nonlocal lines
        if lines % _HEADER_EVERY == 0:
            show("".join(name.rjust(10) for name in _COLUMNS)[2:])
        lines += 1
        if now is None:
            return show("  the server does not answer")
        amounts = now.prefill_tokens_per_s, now.decode_tokens_per_s, now.running, now.waiting
        cells = [f"{now.end_s:,.1f} s", *map(_amount, amounts)]
        cells += map(_share, (now.mfu, now.mbu, now.mfu_ceiling))
        return show("".join(cell.rjust(10) for cell in cells)[2:])

    return poll


def fp8(found: Fp8Report) -> Iterator[Block]:
    answers = {
        "Does the hardware execute FP8?": found.hardware,
        "Is there a software path?": found.software,
        "Does accuracy hold?": found.accuracy,
        "Does the memory save a device?": found.memory,
    }
    names = ("hardware", "software", "accuracy", "memory")
    said = ", ".join(
        f"{name} {each.answer}" for name, each in zip(names, answers.values(), strict=True)
    )
    yield Words(f"FP8: {said}", "bold")
    yield Facts([("model", found.model or "known by its size"), ("device", found.device_name)])
    for question, each in answers.items():
        yield Words(f"{question} {each.answer.capitalize()}.", "bold")
        yield Facts([("-", line) for line in each.evidence])
    yield Words(
        f"The trap: where FP8's peak is {found.peak_ratio:.3g} times that of 16 bits, a speed-up "
        "of "
        f"{found.speedup:g} times makes MFU against it {found.mfu_ratio:.2f} of what it was. Judge "
        "by tokens per second."
    )
