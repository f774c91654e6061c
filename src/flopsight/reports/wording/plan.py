"""A plan's document: its best layouts, what would change a run, and what the plan rests on."""

from collections.abc import Iterator, Sequence

from flopsight.core.quantities import duration, gibibytes, percent, plural, short, si
from flopsight.reports.charts import Axis, ChartSeries, Colour, LineChart, percent_axis
from flopsight.reports.document import (
    Command,
    Document,
    Facts,
    FirstScreen,
    HtmlOnly,
    Paragraph,
    Placement,
    Priority,
    Row,
    Section,
    SectionBlock,
    Table,
)
from flopsight.reports.results.breakdown import Breakdown
from flopsight.reports.results.plan import Change, Plan, PlannedLayout, TriedLayout
from flopsight.reports.wording import terms, waterfall
from flopsight.reports.wording.findings import prioritised_findings_sections, top_findings

_FIT_LABELS = {"yes": "fits", "tight": "tight", "no": "does not fit"}
_DEGREES = {
    "dp": "data parallel",
    "tp": "tensor parallel",
    "pp": "pipeline stages",
    "vpp": "virtual stages on each",
    "cp": "context parallel",
    "ep": "expert parallel",
}
_CHART_COLOURS: dict[str, Colour] = {
    "fits": "good",
    "tight": "loss",
    "does not fit": "plain",
    "best": "good",
}
# The chart leaves out layouts that need over this many times a device's memory.
_MOST_CHARTED_CAPACITY = 3


def document(plan: Plan, verbose: bool) -> Document:
    best = plan.layouts[0]
    first_screen = FirstScreen(
        title=f"A plan for {plan.model or 'the model'} on {_devices(plan)}",
        figures=[
            (f"{terms.MFU} (MFU)", percent(best.mfu)),
            ("a step", duration(best.step_time_s)),
            ("on the fullest device", gibibytes(best.memory_bytes)),
        ],
        basis=f"Predicted ({terms.count_name(plan.convention)}). "
        "Eight runs in ten should lie in the range.",
        verdict=_verdict(plan),
        findings=top_findings(plan.findings),
        findings_title="Look at first",
    )
    step = Breakdown(waterfall=best.waterfall, window_s=best.step_time_s, window_name="a step")
    losses = waterfall.section(step, None, verbose=False)
    sections = [
        Section("The job", [Facts(list(_job_rows(plan)))], placement=Placement.BOTTOM),
        *_layouts_sections(plan),
        _changes_section(plan).at_priority(Priority.MAIN_EVIDENCE, "single changes"),
        _memory_section(plan).at_priority(Priority.BASIS, "memory"),
        losses._replace(placement=Placement.MIDDLE, priority=Priority.ARITHMETIC),
        *_scaling_sections(plan),
        *_flags_sections(plan),
        _limits_section(plan).at_priority(Priority.DOUBT, "assumptions"),
        *prioritised_findings_sections(plan.findings, first_screen),
    ]
    return Document(_headline(plan), first_screen, sections, is_brief=not verbose)


def _devices(plan: Plan) -> str:
    return f"{plan.num_devices:,} × {plan.device}"


def _mfu_range(layout: PlannedLayout) -> str:
    return " to ".join(map(percent, layout.mfu_range))


def _headline(plan: Plan) -> str:
    best = plan.layouts[0]
    headline = f"MFU {percent(best.mfu)} ({terms.MFU}, {terms.count_name(plan.convention)})"
    headline += (
        f" predicted, in a range of {_mfu_range(best)}, at {duration(best.step_time_s)} a step"
    )
    return headline if best.fits == "yes" else f"{headline}. Memory: {_FIT_LABELS[best.fits]}"


def _verdict(plan: Plan) -> str:
    best = plan.layouts[0]
    verdict = f"With {best.description}, the MFU should be {_mfu_range(best)}."
    if plan.current:
        verdict += f" That is {_speedup(best, plan.current)}."
    return verdict


def _speedup(layout: PlannedLayout, current: PlannedLayout) -> str:
    return f"{layout.tokens_per_s / current.tokens_per_s:.2f} times as fast as the run"


def _job_rows(plan: Plan) -> Iterator[Row]:
    size = f"{short(plan.params)} parameters" if plan.params else None
    yield "model", ", ".join(filter(None, (plan.model, size)))
    yield "batch", f"{plural(plan.global_batch, 'sequence')} of {plan.seq_len:,} tokens"
    nodes = ""
    if plan.num_devices > plan.devices_per_node:
        network = si(plan.network_bytes_per_s, "B/s")
        nodes = f", in nodes of {plan.devices_per_node} with a network rated {network} each"
    yield "devices", f"{_devices(plan)}{nodes}"
    yield "software", f"{plan.framework}, {plan.dtype}, attention by {plan.attention}"
    if plan.current and plan.slowdown:
        current = plan.current
        yield (
            "the run",
            f"{plan.calibrated_on}: {current.description}. Its {duration(current.step_time_s)} a "
            f"step (MFU {percent(current.mfu)}) is {plan.slowdown:.2f} times what was predicted, "
            "and the plan is calibrated to that.",
        )


def _layouts_sections(plan: Plan) -> Iterator[Section]:
    rows = [
        [
            layout.description,
            duration(layout.step_time_s),
            " to ".join(f"{seconds:.3g}" for seconds in layout.step_time_range_s),
            percent(layout.mfu),
            gibibytes(layout.memory_bytes),
            layout.fits,
        ]
        for layout in plan.layouts
    ]
    title = "best layouts" if len(rows) > 1 else "layout"
    table = Table([title, "step", "80% range, s", "MFU", "memory", "fits"], rows)
    blocks: list[SectionBlock] = [table]
    if legend := _legend(plan.layouts):
        blocks.append(HtmlOnly(Paragraph(legend, "dim")))
    if plan.current:
        blocks.append(Facts([("the best", f"{_speedup(plan.layouts[0], plan.current)}.")]))
    section = Section(title.capitalize(), blocks, placement=Placement.TOP)
    yield section
    for place, layout in enumerate(plan.rejected):
        facts = Facts([("does not fit", f"{layout.description} {layout.reason}")])
        priority = Priority.NOTE if place else Priority.BASIS
        yield section._replace(blocks=[facts]).at_priority(priority, "layouts that do not fit")


def _legend(layouts: Sequence[PlannedLayout]) -> str:
    """The abbreviations that these layouts use, spelled out."""
    meanings = [
        f"{degree.upper()}: {meaning}"
        for degree, meaning in _DEGREES.items()
        if any(getattr(layout, degree) > 1 for layout in layouts)
    ]
    return "; ".join(meanings)


def _changes_section(plan: Plan) -> Section:
    if plan.current is None:
        return Section()
    title = "One change to the run"
    if not plan.changes:
        return Section(title, [Paragraph("No single change should gain 1%.")])
    rows = [
        [
            change.description,
            _gain(change),
            duration(change.step_time_s),
            percent(change.mfu),
            gibibytes(change.memory_bytes),
            change.fits,
        ]
        for change in plan.changes
    ]
    table = Table([title.lower(), "speed", "step", "MFU", "memory", "fits"], rows)
    note = "Each change is made alone, at the same global batch. Each dtype has its own peak."
    if any(" to " in row[1] for row in rows):
        note += " A range depends on why the run is slow, which a profile would show."
    return Section(title, [table], note, placement=Placement.TOP)


def _gain(change: Change) -> str:
    least, most = change.speedup_range
    return f"{least:.2f} to {most:.2f}×" if most > 1.1 * least else f"{change.speedup:.2f}×"


def _memory_section(plan: Plan) -> Section:
    best = plan.layouts[0]
    memory = best.memory
    sizes = {
        "weights": memory.weights_bytes,
        "gradients": memory.gradients_bytes,
        "optimizer": memory.optimizer_bytes,
        "activations": memory.activations_bytes,
        "logits": memory.logits_bytes,
        "buffers": memory.buffers_bytes,
    }
    parts = " + ".join(f"{size / 2**30:,.1f} {name}" for name, size in sizes.items() if size)
    stage = f", on stage {memory.stage}" if best.pp > 1 else ""
    capacity = f" of {gibibytes(plan.capacity_bytes)}" if plan.capacity_bytes else ""
    rows = [
        ("allocated", f"{gibibytes(best.memory_bytes)} = {parts}{stage}"),
        ("reserved", f"{gibibytes(memory.reserved_bytes)}, with the allocator's cache"),
        ("nvidia-smi", f"{gibibytes(memory.used_bytes)}{capacity}"),
    ]
    note = f"The {plural(len(plan.tried), 'layout')} that the search tried, and the best's memory."
    chart = _memory_chart(plan) if len(plan.tried) > 1 else None
    return Section("Memory against speed", [Facts(rows)], note if chart else "", chart)


def _memory_chart(plan: Plan) -> LineChart:
    most_bytes = _MOST_CHARTED_CAPACITY * (plan.capacity_bytes or float("inf"))
    groups: dict[str, Sequence[TriedLayout]] = {
        label: [t for t in plan.tried if t.fits == fit and t.memory_bytes <= most_bytes]
        for fit, label in _FIT_LABELS.items()
    }
    groups["best"] = plan.layouts
    series = [
        ChartSeries(
            label,
            [layout.memory_bytes / 2**30 for layout in layouts],
            [layout.mfu for layout in layouts],
            "markers",
            [layout.description for layout in layouts],
            hollow=[label != "best"] * len(layouts),
            colour=_CHART_COLOURS[label],
        )
        for label, layouts in groups.items()
        if layouts
    ]
    x_axis = Axis("GiB allocated on the fullest device", from_zero=True)
    return LineChart("Memory against speed", series, x_axis, percent_axis("MFU"))


def _scaling_sections(plan: Plan) -> Iterator[Section]:
    if not plan.scaling:
        return
    rows = [
        [
            f"{point.num_devices:,}",
            duration(point.step_time_s),
            percent(point.mfu),
            "-" if point.speedup is None else f"{point.speedup:.2f}×",
        ]
        for point in plan.scaling
    ]
    if plan.most_useful_devices == plan.scaling[-1].num_devices:
        most = plural(plan.scaling[-1].num_devices, "device")
        advice = f"This global batch does not divide among twice as many as {most}."
    elif plan.most_useful_devices:
        advice = (
            f"At this global batch, more than {plural(plan.most_useful_devices, 'device')} gain "
            "little: twice as many are not 1.5 times as fast."
        )
    else:
        advice = (
            f"The job scales well to at least {plural(plan.scaling[-1].num_devices, 'device')}."
        )
    table = Table(["devices", "best step", "MFU", "speed-up from doubling"], rows)
    title = "More devices"
    if len(rows) > 1:
        yield Section(title, [table], priority=Priority.NOTE, if_left_out="scaling")
    yield Section(title, [Paragraph(advice)], priority=Priority.LATER_FIX, if_left_out="scaling")


def _flags_sections(plan: Plan) -> Iterator[Section]:
    """A brief text has room for one framework's settings: the first that can run the layout."""
    for place, (framework, text) in enumerate(plan.flags.items()):
        yield Section(
            "Setting the best layout",
            [Command(framework, text.splitlines())],
            priority=Priority.TABLE if place else Priority.MAIN_EVIDENCE,
            if_left_out=f"{framework}'s settings",
        )


def _limits_section(plan: Plan) -> Section:
    rows = []
    if plan.assumptions:
        rows.append(("assumed", "; ".join(plan.assumptions)))
    if plan.unchecked:
        rows.append(("unchecked", f"No measured run has tested {'; '.join(plan.unchecked)}."))
    return Section("What the plan rests on", [Facts(rows)], placement=Placement.BOTTOM)
