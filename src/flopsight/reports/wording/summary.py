"""What a result says, as labelled lines of plain words. Layout is the renderer's business."""

from collections.abc import Iterator, Mapping, Sequence

from flopsight.core.finding_codes import REASONS_FOR_NO_MFU
from flopsight.core.ledger import PASSES, RECOMPUTE, SHOWN
from flopsight.core.quantities import duration, figures, percent, plural, short, si, speed
from flopsight.hardware.device import Device, LocalDevice
from flopsight.reports.report import Peer, Report
from flopsight.reports.results.flop_count import Comparison, Count
from flopsight.reports.results.training import (
    ComponentShare,
    LoggedFigures,
    LostTime,
    RecordDetails,
    RunTotals,
)

Rows = Iterator[tuple[str, str]]

_ORIGINS = {
    "config": "read from its config",
    "shapes": "built from the shape options",
    "log": "read from the log",
    "traced": "counted operator by operator",
    "trace": "counted from the trace's shapes",
    "params": "known by its size alone",
}


def headline(report: Report) -> str:
    if report.mfu is None and report.mfu_range:
        return f"MFU {mfu_range(report.mfu_range)} by {report.convention}"
    if report.mfu is None:
        return "No MFU" if lack(report) else "No MFU: the findings say why"
    parts = [f"MFU {percent(report.mfu)}"]
    parts[0] += (
        " of the given FLOPs" if report.convention == "given" else f" by {report.convention}"
    )
    if report.mbu is not None and report.ceiling_share:
        reached = f"{report.ceiling_share:.0%} of the ceiling"
        return f"{parts[0]}   MBU {percent(report.mbu)}   {reached}"
    if report.hfu is not None:
        parts.append(f"HFU {percent(report.hfu)}")
    if report.totals and report.totals.sustained_mfu is not None:
        parts.append(f"sustained {percent(report.totals.sustained_mfu)}")
    if report.ofu is not None:
        parts.append(f"OFU {percent(report.ofu)}")
    parts.append(f"{speed(report.model_flops_per_s_per_device or 0)} per device")
    return "   ".join(parts)


def mfu_range(bounds: tuple[float, float | None]) -> str:
    low, high = bounds
    return f"at least {percent(low)}" if high is None else f"{percent(low)} to {percent(high)}"


def summary(report: Report) -> Rows:
    """What a reader wants next to the figure. The findings say more."""
    if report.verdict.status != "not-judged":
        yield (
            "verdict",
            ". ".join(report.verdict.message.split(". ")[:2]).partition(": ")[0].rstrip(".") + ".",
        )
    if report.mfu is None and not report.ofu and lack(report):
        yield "why", lack(report).partition(". ")[0].rstrip(".") + "."
    breakdown = report.breakdown
    if breakdown and breakdown.fixes and breakdown.window_s:
        first, *rest = ((fix.code, fix.seconds / breakdown.window_s) for fix in breakdown.fixes[:3])
        others = "".join(f", {code} ({share:.0%})" for code, share in rest)
        yield "fix first", f"{first[0]} ({first[1]:.0%} of the time){others}"


def lack(report: Report) -> str:
    """Why there is no MFU."""
    said = (f.message for f in report.findings if f.code in REASONS_FOR_NO_MFU)
    return next(said, "")


def _size(params: int | None, active: int | None, trainable: int | None) -> list[str]:
    if not params:
        return []
    notes = [f"{short(params)} parameters"]
    notes += [f"{short(active)} active"] if active and active != params else []
    return notes + ([f"{short(trainable)} trainable"] if trainable and trainable != params else [])


def arithmetic(report: Report) -> Rows:
    """Each step from the inputs to the figure, with units."""
    if report.params:
        size = _size(report.params, report.active_params, report.trainable_params)
        notes = [report.model, *size, _ORIGINS.get(report.origin)]
        yield "model", ", ".join(filter(None, notes)) + f"; {report.phase}"
    work = si(report.model_flops_per_token or 0, "FLOP/token")
    if report.model_flops_per_token:
        yield "work", f"{report.formula} = {work}" if report.formula else work

    devices = plural(report.num_devices, "device") if report.num_devices else "each device"
    pace = f"{short(report.tokens_per_s or 0)} tokens/s"
    achieved = speed(report.model_flops_per_s_per_device or 0)
    peak = speed(report.peak_flops_per_s or 0)
    if report.target_mfu is not None:
        yield "peak", _peak(report)
        yield "target", f"{percent(report.target_mfu)} × {peak} = {achieved} per device"
        yield "throughput", f"{achieved} × {devices} ÷ {work} = {pace}"
        if report.step_time_s and report.tokens_per_step:
            step = f"{short(report.tokens_per_step)} tokens ÷ {pace}"
            yield "step time", f"{step} = {duration(report.step_time_s)}"
    else:
        if report.tokens_per_step and report.step_time_s:
            step = f"{short(report.tokens_per_step)} tokens ÷ {duration(report.step_time_s)}"
            yield "throughput", f"{step} = {pace}"
        elif report.tokens_per_s:
            yield "throughput", pace
        elif report.tokens_per_s_per_device:
            yield "throughput", f"{short(report.tokens_per_s_per_device)} tokens/s on each device"
        elif report.step_time_s:
            yield "step time", duration(report.step_time_s)
        if report.model_flops_per_token and report.tokens_per_s:
            yield "achieved", f"{work} × {pace} ÷ {devices} = {achieved} per device"
        elif report.model_flops_per_s_per_device:
            yield (
                "achieved",
                f"{achieved} per device" + f", on {devices}" * bool(report.num_devices),
            )
        if report.peak_flops_per_s:
            yield "peak", _peak(report)
        if report.mfu is not None:
            yield "MFU", f"{achieved} ÷ {peak} = {percent(report.mfu)}"
    if report.token_budget and report.time_to_train_s:
        budget = f"{short(report.token_budget)} tokens ÷ {pace}"
        days = f"{figures(report.days_to_train or 0)} days"
        other = duration(report.time_to_train_s)
        yield "time to train", f"{budget} = {days}" + f" ({other})" * (other != days)


def _peak(report: Report) -> str:
    name = report.device_name
    if report.device and report.device != "cpu":
        name = f"{name} ({report.device})"
    basis = {
        "datasheet": f"dense {report.dtype}, from the datasheet",
        "blended": f"dense {report.dtype}, blended by each precision's share of the work",
        "measured": f"{report.dtype}, measured as the {report.peak_source}",
    }.get(report.peak_basis or "", f"{report.dtype}, given by the user")
    return f"{speed(report.peak_flops_per_s or 0)}: " + ", ".join(filter(None, (name, basis)))


def _listed(shares: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {percent(share)}" for name, share in shares.items())


def _reported(logged: LoggedFigures) -> Rows:
    rate, peak = logged.reported_flops_per_s_per_device, logged.reported_peak_flops_per_s
    said = [f"MFU {percent(logged.reported_mfu)}"] if logged.reported_mfu else []
    said += [f"{speed(rate)} per device"] if rate else []
    if said:
        rule = f"by {logged.reported_convention or 'no known rule'}"
        yield "the log says", f"{', '.join(said)}, {rule}" + (f", of {speed(peak)}" if peak else "")


def peers(report: Report) -> tuple[list[str], list[list[str]]]:
    """With the report's own run in its place among them."""
    runs: list[tuple[float, str, str, Peer | Report]] = [
        (peer.mfu, peer.model + " *" * bool(peer.unverified), peer.id, peer)
        for peer in report.peers
    ]
    runs.append((report.mfu or 0, "this run", "", report))
    rows = []
    for mfu, name, label, run in sorted(runs, key=lambda each: -each[0]):
        devices, length = f"{run.num_devices or '?'} × {run.device}", run.seq_len
        rows.append([name, label, devices, short(length) if length else "?", percent(mfu)])
    return ["published peers", "", "devices", "context", f"MFU by {report.convention}"], rows


def peer_sources(report: Report) -> Rows:
    sources: dict[str, list[str]] = {}
    for peer in report.peers:
        doubt = f" (* unverified: {peer.unverified})" if peer.unverified else ""
        sources.setdefault(peer.source + doubt, []).append(peer.id)
    return ((ids[0] + " …" * (len(ids) > 1), source) for source, ids in sources.items())


def context(report: Report) -> Rows:
    """What stands beside the figure."""
    shares = report.mfu_by_convention
    if report.logged:
        yield from _reported(report.logged)
    if len(shares) > 1:
        yield "by convention", _listed({k: v for k, v in shares.items() if k in SHOWN})
    if frameworks := {name: share for name, share in shares.items() if name not in SHOWN}:
        yield "by framework", _listed(frameworks)
    if report.hfu is not None and report.mfu is not None and report.hfu > report.mfu:
        extra = f"{report.recompute} recompute" if report.recompute != "none" else "repeated work"
        yield "HFU", f"{percent(report.hfu)}, with {extra}"
    if report.mfu_vs_sustained_peak is not None:
        held = speed(report.sustained_peak_flops_per_s or 0)
        share = percent(report.mfu_vs_sustained_peak)
        how = "as measured" if report.sustained_peak_basis == "measured" else "as published"
        yield "of matmul rate", f"{share} of the {held} that large matmuls sustain, {how}"
    if report.mfu_vs_16bit_peak is not None:
        yield "of 16-bit peak", percent(report.mfu_vs_16bit_peak)
    batch = []
    if report.global_batch:
        batch.append(f"global batch {short(report.global_batch)}")
    if report.micro_batch:
        batch.append(f"micro-batch {short(report.micro_batch)}")
    if report.seq_len:
        batch.append(f"sequences of {short(report.seq_len)} tokens")
    if report.padding_share:
        batch.append(f"{percent(report.padding_share)} padding")
    if batch:
        yield "batch", ", ".join(batch)


def totals(report: Report, run: RunTotals) -> Rows:
    """What the whole run did, and where its evidence is."""
    amounts = []
    if run.total_steps is not None:
        amounts.append(plural(run.total_steps, "step"))
    if run.total_tokens:
        amounts.append(plural(run.total_tokens, "token"))
    if run.total_model_flops:
        amounts.append(si(run.total_model_flops, "FLOP"))
    if amounts:
        wall = f" in {duration(run.wall_time_s)}" if run.wall_time_s is not None else ""
        starts = f", over {run.attempts} starts" if run.attempts > 1 else ""
        yield "run", ", ".join(amounts) + wall + starts
    if run.steady_steps is not None:
        steady = f" in {duration(run.steady_time_s)}" if run.steady_time_s is not None else ""
        yield "steady", plural(run.steady_steps, "step") + steady
    if report.logged and report.logged.log:
        yield "log", f"{report.logged.log} ({report.logged.framework})"
    if report.recorded:
        yield from _recorded(report, report.recorded)


def components(shares: Sequence[ComponentShare]) -> tuple[list[str], list[list[str]]]:
    all_flops = sum(each.model_flops for each in shares) or 1
    all_s = sum(each.seconds for each in shares) or 1
    rows = [
        [
            each.name,
            each.role,
            si(each.model_flops, "FLOP"),
            percent(each.model_flops / all_flops),
            duration(each.seconds),
            percent(each.seconds / all_s),
        ]
        for each in shares
    ]
    return ["component", "role", "work", "share", "time", "share"], rows


def _recorded(report: Report, recorded: RecordDetails) -> Rows:
    if check := recorded.count_check:
        said = f"{plural(check.steps, 'step')} observed"
        said += f", which the count missed by {percent(check.error)}" if check.error else ""
        if report.mfu is not None and report.mfu_range:
            said += f"; MFU is {mfu_range(report.mfu_range)}"
        yield "count check", said
    if report.world and report.world.world_size > 1:
        split = " × ".join(
            f"{name} {n}" for name, n in recorded.layout.items() if name != "ep" and n > 1
        )
        experts = f", experts over {recorded.layout['ep']}" * (recorded.layout["ep"] > 1)
        yield "ranks", f"{report.world.world_size:,}: {split}{experts}"
    if recorded.record:
        yield "record", recorded.record
    if recorded.profiles:
        more = f" and {len(recorded.profiles) - 1} more" * (len(recorded.profiles) > 1)
        yield "profile", recorded.profiles[0] + more


def lost(part: LostTime) -> tuple[str, ...]:
    points = "-" if part.mfu_cost is None else f"{part.mfu_cost * 100:.1f}"
    return part.name, duration(part.seconds), percent(part.share), points


def count_basis(count: Count) -> Rows:
    size = _size(count.params, count.active_params, count.trainable_params)
    exactly = f" ({count.params:,})" if count.params and count.params >= 1e6 else ""
    size[:1] = [first + exactly for first in size[:1]]
    yield "model", ", ".join([*size, _ORIGINS[count.origin]])
    batch = [plural(count.sequences, "sequence" if count.tokens else "sample")]
    batch += [plural(count.tokens, "token")] if count.tokens else []
    if count.padded_tokens > count.tokens:
        batch.append(f"padded to {short(count.padded_tokens)}")
    batch += [f"context {short(count.context)}"] if count.context else []
    yield "workload", f"{count.phase}: {', '.join(batch)}"
    yield "total", f"{si(count.model_flops, 'FLOP')} ({count.model_flops:,})"
    if count.recompute != "none" and count.hardware_flops_per_token:
        executed = si(count.hardware_flops_per_token, "FLOP/token")
        ratio = count.hardware_flops_per_token / (count.model_flops_per_token or 1)
        yield "recompute", f"{count.recompute}: {executed} executed, so HFU is {ratio:.3f} × MFU"
    for gap in count.gaps:
        yield "not counted", gap


def entries(count: Count, unit: str) -> tuple[list[str], list[list[str]]]:
    """A header, and a row for each component with a column for each pass."""
    passes = [name for name in PASSES if any(entry.pass_ == name for entry in count.entries)]
    cells: dict[str, dict[str, float]] = {"": {}}
    for entry in count.entries:
        label = entry.component + (f" [{entry.dtype}]" if entry.dtype else "")
        for row in (cells.setdefault(label, {}), cells[""]):
            row[entry.pass_] = row.get(entry.pass_, 0) + entry.flops
    cells["total"] = cells.pop("")
    each = count.tokens or count.sequences

    def needed(row: dict[str, float]) -> float:
        return sum(flops for name, flops in row.items() if name != RECOMPUTE)

    rows = [
        [
            label,
            *(si(row[name] / each, "").rstrip() if name in row else "-" for name in passes),
            percent(needed(row) / (needed(cells["total"]) or 1)),
        ]
        for label, row in cells.items()
    ]
    return [f"FLOPs per {unit}", *(name.replace("_", " ") for name in passes), "share"], rows


def difference(line: Comparison) -> str:
    gap = line.tracer - line.reader
    if not gap:
        return "none"
    return f"{gap:+,}" + (f" ({gap / line.reader:+.2%})" if line.reader else "")


def device_facts(device: Device) -> Rows:
    def rates(by_dtype: Mapping[str, float]) -> str:
        listed = (f"{dtype} {figures(rate / 1e12)}" for dtype, rate in by_dtype.items())
        return f"{', '.join(listed)} TFLOP/s" if by_dtype else ""

    def amount(value: float | None, unit: float, name: str) -> str:
        return f"{figures(value / unit)} {name}" if value else ""

    facts = {
        "measured peak" if device.basis == "measured" else "dense peak": rates(
            device.peak_flops_per_s
        ),
        "no published rate": ", ".join(device.unpublished),
        "matmul, burst": rates(device.burst_flops_per_s),
        "matmul, sustained": rates(device.sustained_flops_per_s),
        "memory": amount(device.memory_bytes, 1e9, "GB"),
        "bandwidth": amount(device.bandwidth_bytes_per_s, 1e9, "GB/s"),
        "link": amount(device.link_bytes_per_s, 1e9, "GB/s, both directions"),
        "SMs": amount(device.sm_count, 1, ""),
        "boost clock": amount(device.boost_clock_hz, 1e6, "MHz"),
        "peak is rated at": amount(device.rated_clock_hz, 1e6, "MHz"),
        "power": amount(device.power_w, 1, "W"),
        "also called": ", ".join(device.aliases),
        "driver names": ", ".join(device.driver_names),
        "note": device.note or "",
        "unverified": ", ".join(device.unverified),
        "source": device.source,
    }
    return ((label, value) for label, value in facts.items() if value)


def local_device(device: LocalDevice) -> str:
    if device.id == "cpu":
        return f"{device.name} (cpu): `flopsight devices cpu` measures its peak"
    where = device.id or "not in the catalogue: give --peak-tflops"
    return f"{device.name}, {device.sm_count} SMs ({where})"


def live(figures: Mapping[str, float]) -> str:
    said = [f"step {figures['total_steps']:,.0f}"]
    if "mfu" in figures:
        said.append(f"MFU {percent(figures['mfu'])}")
    elif rate := figures.get("model_flops_per_s_per_device"):
        said.append(speed(rate))
    if rate := figures.get("tokens_per_s"):
        said.append(f"{rate:,.0f} tokens/s")
    return f"flopsight: {', '.join(said)}, {duration(figures['step_time_s'])} a step"
