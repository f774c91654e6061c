"""The document of `flops`: a model's FLOPs by component, by pass and by convention."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from flopsight.core.ledger import PASSES, RECOMPUTE
from flopsight.core.quantities import percent, plural, short, si
from flopsight.reports.document import Block, Document, Facts, Paragraph, Row, Table
from flopsight.reports.results.flop_count import FlopCount, VerificationLine
from flopsight.reports.wording.findings import plain_document
from flopsight.reports.wording.terms import count_name

# `traced` is the count of a module's operators, and `trace` that of a profile's.
ORIGINS = {
    "config": "read from its config",
    "shapes": "built from the shape options",
    "log": "read from the log",
    "traced": "counted operator by operator",
    "trace": "counted from the trace's shapes",
    "params": "counted from its size alone",
}


def document(count: FlopCount) -> Document:
    unit = "token" if count.tokens else "sample"
    unit_count = count.tokens or count.sequences
    flops_per_unit = f"{si(count.model_flops / unit_count, 'FLOP')}/{unit}"
    headline = f"{count.model or 'Model'}: {flops_per_unit} ({count_name(count.convention)})"
    blocks: list[Block] = [Facts(list(_facts(count)))]
    if count.entries:
        blocks.append(_component_table(count, unit, unit_count))
    if count.tokens:
        blocks.append(_convention_table(count))
    if count.verification is not None:
        blocks.append(_verification_table(count.verification))
        blocks.append(Paragraph(f"Reader and tracer {'agree' if count.verified else 'differ'}."))
    return plain_document(headline, blocks, count.findings)


def parameter_counts(total: int, active: int | None, trainable: int | None) -> list[str]:
    """A model's size, with the active and trainable parameters where those differ from it."""
    counts = [f"{short(total)} parameters"]
    if active and active != total:
        counts.append(f"{short(active)} active")
    if trainable and trainable != total:
        counts.append(f"{short(trainable)} trainable")
    return counts


def _facts(count: FlopCount) -> Iterator[Row]:
    sizes = []
    if count.params:
        sizes = parameter_counts(count.params, count.active_params, count.trainable_params)
        if count.params >= 1e6:
            sizes[0] += f" ({count.params:,})"
    yield "model", ", ".join([*sizes, ORIGINS[count.origin]])

    if count.tokens:
        batch = [plural(count.sequences, "sequence"), plural(count.tokens, "token")]
    else:
        batch = [plural(count.sequences, "sample")]
    if count.padded_tokens > count.tokens:
        batch.append(f"padded to {short(count.padded_tokens)}")
    if count.context:
        batch.append(f"context {short(count.context)}")
    yield "workload", f"{count.phase}: {', '.join(batch)}"

    yield "total", f"{si(count.model_flops, 'FLOP')} ({count.model_flops:,})"
    if count.recompute != "none" and count.hardware_flops_per_token:
        executed = si(count.hardware_flops_per_token, "FLOP/token")
        ratio = count.hardware_flops_per_token / (count.model_flops_per_token or 1)
        yield "recompute", f"{count.recompute}: {executed} executed, so HFU is {ratio:.3f} × MFU"
    for gap in count.gaps:
        yield "not counted", gap


def _component_table(count: FlopCount, unit: str, unit_count: int) -> Table:
    """A row for each component and a column for each pass, in FLOPs per token or sample."""
    components: dict[str, dict[str, int]] = {}
    total: dict[str, int] = defaultdict(int)
    for entry in count.entries:
        label = f"{entry.component} [{entry.dtype}]" if entry.dtype else entry.component
        components.setdefault(label, defaultdict(int))[entry.pass_] += entry.flops
        total[entry.pass_] += entry.flops

    passes = [name for name in PASSES if name in total]
    rows = []
    for label, by_pass in {**components, "total": total}.items():
        cells = [si(by_pass[n] / unit_count, "").rstrip() if n in by_pass else "-" for n in passes]
        share = _without_recompute(by_pass) / (_without_recompute(total) or 1)
        rows.append([label, *cells, percent(share)])
    return Table([f"FLOPs per {unit}", *(name.replace("_", " ") for name in passes), "share"], rows)


def _without_recompute(flops_by_pass: Mapping[str, int]) -> int:
    return sum(flops for name, flops in flops_by_pass.items() if name != RECOMPUTE)


def _convention_table(count: FlopCount) -> Table:
    rows = [
        [name, f"{flops:,.0f}", f"{flops / (count.model_flops_per_token or 1):.3f}"]
        for name, flops in count.flops_per_token_by_convention.items()
    ]
    return Table(["convention", "FLOPs per token", "ratio"], rows)


def _verification_table(lines: Sequence[VerificationLine]) -> Table:
    rows = []
    for line in lines:
        excess = line.tracer - line.reader
        difference = f"{excess:+,}" if excess else "none"
        if excess and line.reader:
            difference += f" ({excess / line.reader:+.2%})"
        rows.append([line.component, f"{line.reader:,}", f"{line.tracer:,}", difference])
    return Table(["verified", "reader", "tracer", "difference"], rows)
