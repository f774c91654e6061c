"""Recognising files of counters, and summing them. Each file of a monitor is a machine's own."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from math import inf

import numpy as np

from flopsight.core.counters import Counters, GpuUsage, Points
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import plural
from flopsight.sources.counters import dumps, tables
from flopsight.sources.counters.dumps import CounterSample
from flopsight.sources.counters.job_samples import (
    GpuChoice,
    JobSamples,
    choose_uses,
    find_job_samples,
)
from flopsight.sources.counters.machines import MachineSigns, is_labelled, split_by_label
from flopsight.sources.counters.tally import CounterSeries, CounterTally
from flopsight.sources.table_chunks import TableLayout, find_layout
from flopsight.sources.text_blocks import TextInput

MOST_SAMPLES = 5_000_000
_MAX_PIPED_MIB = 128
_ROWS_TO_JUDGE = 2000
# Later times would overflow the keys of the tally.
_LATEST_MS = 2**44
_NUMBER_CELL = re.compile(r"[\d.]+")
# Cells that only nvidia-smi writes: a placeholder, a number with its unit, a timestamp, a UUID,
# a PCI address or a performance state.
_SMI_CELL = re.compile(
    r"\[(N/A|Not Supported|Unknown Error)\]|[\d.]+\s(%|W|MHz|MiB)"
    r"|\d{4}/\d\d/\d\d \d\d:\d\d:\d\d\.\d{3}|GPU-[-0-9a-f]{36}|[0-9A-F]{8}:[0-9A-F:]{5}\.\d|P\d"
)
_GPUS_UNNAMED = Code.GPUS_UNNAMED.warning(
    message="The counters do not say which GPU each reading is from. Their figures are averaged "
    "over all the machine's GPUs, any idle ones included.",
    action="Record them with the GPU's index: for nvidia-smi, add `index` to --query-gpu.",
)
_LABELS_AS_MACHINES = Code.GPUS_INFERRED.info(
    message="Each label at the start of the counters' lines is assumed to be a separate machine.",
    action="If several tasks listed the same GPUs, give --num-devices.",
)
_EXPORTERS = (dumps.EXPORTER, dumps.AMD_EXPORTER)

# The times and the values of each variant of each series.
_SeriesSamples = Mapping[tuple[CounterSeries, object], tuple["array[int]", "array[float]"]]


def detect_tool(text: TextInput) -> str | None:
    """The tool that wrote this text, if it holds counters."""
    block = text.first_block()
    if is_labelled(block):
        # The scheduler's own messages look like a machine that printed little, so they go last.
        machines = [own for (own,) in split_by_label([block]).values()]
        block = "".join(sorted(machines, key=len, reverse=True))
    lines = [line for line in block.split("\n", 2000)[:2000] if line.strip()]
    if tool := dumps.detect_dump(lines):
        return tool
    layout = _table_layout(block)
    if layout and layout.header:
        return tables.detect_table(layout.header.names)
    if lines and all(_is_smi_row(line[:2000].strip()) for line in lines[:5]):
        raise InputError(
            f"{text.name} looks like nvidia-smi's CSV with no header, so its columns are not "
            "known. Leave out `noheader`, or put the fields of --query-gpu above it as the first "
            "line."
        )
    return None


def _table_layout(block: str) -> TableLayout | None:
    layout = find_layout(block, tables.detect_table)
    return layout if layout and layout.header and layout.fills(block) else None


def _is_smi_row(line: str) -> bool:
    cells = line.split(", ")
    if len(cells) < 2:
        return False
    numbers = sum(bool(_NUMBER_CELL.fullmatch(cell)) for cell in cells)
    smi_cells = sum(bool(_SMI_CELL.fullmatch(c) or tables.GPU_NAME.match(c)) for c in cells)
    # A log's line may begin with the same timestamp.
    return numbers == len(cells) or (smi_cells > 0 and numbers + smi_cells > len(cells) / 2)


def read_counters(texts: Sequence[tuple[str, TextInput]], choice: GpuChoice) -> Counters:
    """The chosen job's counters. Each text comes with the tool that wrote it."""
    scrapes = dumps.ScrapeReader()
    samples: _SeriesSamples = defaultdict(lambda: (array("q"), array("d")))
    measured: dict[str, Points] = {}
    count_findings: list[Finding] = []
    sample_count = 0
    for tool, text in texts:
        if tool == tables.POWER_TABLE and (layout := _table_layout(text.first_block())):
            for device, points in tables.read_power_table(text.blocks(), layout, text.name).items():
                measured[device] = [*measured.get(device, ()), *points]
            continue
        host = text.name if len(texts) > 1 else ""
        _refuse_if_too_long(MOST_SAMPLES - sample_count, tool, text)
        own_samples = _read_samples(tool, text, host, scrapes, count_findings)
        for series, variant, time_ms, value in own_samples:
            times_ms, values = samples[series, variant]
            times_ms.append(min(time_ms, _LATEST_MS))
            values.append(value)
            sample_count += 1
            if sample_count > MOST_SAMPLES:
                raise _too_many_samples(text)

    tally, job = _tally_job(samples, choice)
    uses = tally.uses()
    if not (uses or any(measured.values())):
        tool, text = texts[0]
        raise InputError(
            f"{text.name} is from {tool}, and has no reading of utilisation, tensor "
            "activity, clock or power. Record it again while the job runs, with those fields."
        )
    if any(use.gpu.is_pooled for use in uses):
        count_findings.append(_GPUS_UNNAMED)
    # Of each code, one machine's finding stands for all.
    by_code = {finding.code: finding for finding in reversed(count_findings)}
    findings = [*job.findings, *(f for _, text in texts for f in text.findings), *by_code.values()]
    count_doubt = by_code.get(Code.GPUS_UNNAMED)
    if any(rival.gpus != job.rivals[0].gpus for rival in job.rivals):
        count_doubt = next(f for f in job.findings if f.code == Code.SEVERAL_JOBS)
    if tally.clipped:
        findings.append(
            Code.COUNTER_OVER_ONE.warning(
                message=f"Activity is over 100% in {plural(tally.clipped, 'reading')}, and is "
                "taken as 100%. DCGM has been seen to do that for MIG instances.",
                action="Treat the figures for MIG instances as approximate.",
            )
        )
    return Counters(
        sources=tuple(text.name for _, text in texts),
        tool=next((tool for tool, _ in texts if tool != tables.POWER_TABLE), tables.POWER_TABLE),
        uses=uses,
        watts=tally.watts,
        measured=measured,
        findings=tuple(findings),
        chosen=_leaves_one_job(choice, uses),
        has_unlabelled_jobs=bool(job.rivals),
        count_doubt=count_doubt,
    )


def _leaves_one_job(choice: GpuChoice, uses: Sequence[GpuUsage]) -> bool:
    """--gpus does not choose among the jobs that use the same GPU."""
    has_one_job_each = len(uses) == len({use.gpu for use in uses})
    return bool(choice.job_names or (choice.indices and has_one_job_each))


def _refuse_if_too_long(most_samples: int, tool: str, text: TextInput) -> None:
    """Judges by the first block, since parsing up to the limit takes most of a minute."""
    # A reading takes a digit and a separator at least.
    if not text.is_longer_than(2 * most_samples):
        return
    most_bytes = 1.01 * most_samples * _bytes_per_sample(tool, text)
    if text.is_pipe and most_bytes > _MAX_PIPED_MIB * 2**20:
        if text.is_longer_than(_MAX_PIPED_MIB * 2**20):
            raise InputError(
                f"{text.name} is over the limit of {_MAX_PIPED_MIB} MiB for counters on a pipe. "
                "Save them as a file, and give its path."
            )
    elif text.is_longer_than(most_bytes):
        raise _too_many_samples(text)


def _bytes_per_sample(tool: str, text: TextInput) -> float:
    # A monitor's rows are all alike. One scrape may be long, with many metrics that are not read.
    head = text.head() if tool in _EXPORTERS else text.head(_ROWS_TO_JUDGE)
    sample_count = sum(1 for _ in _read_samples(tool, head, "", dumps.ScrapeReader(), findings=[]))
    if not sample_count:
        return inf
    lines_per_sample = head.first_block().count("\n") / sample_count
    block = text.first_block()
    return lines_per_sample * len(block) / max(1, block.count("\n"))


def _too_many_samples(text: TextInput) -> InputError:
    return InputError(
        f"{text.name} takes the counters over the limit of {MOST_SAMPLES:,} readings. Give a "
        "shorter time range, or use `flopsight fleet`."
    )


def _read_samples(
    tool: str, text: TextInput, host: str, scrapes: dumps.ScrapeReader, findings: list[Finding]
) -> Iterator[CounterSample]:
    """A file's samples. What it leaves unsure about the number of GPUs is added to `findings`."""
    if not is_labelled(text.first_block()):
        yield from _read_machine(tool, text.blocks(), text.name, host, scrapes, findings)
        return
    for label, blocks in split_by_label(text.blocks()).items():
        source, machine = f"{text.name} ({label})", f"{host} {label}".strip()
        yield from _read_machine(tool, blocks, source, machine, scrapes, findings)
    if tool not in _EXPORTERS:
        findings.append(_LABELS_AS_MACHINES)


def _read_machine(
    tool: str,
    blocks: Iterable[str],
    source: str,
    host: str,
    scrapes: dumps.ScrapeReader,
    findings: list[Finding],
) -> Iterator[CounterSample]:
    blocks = iter(blocks)
    first_block = next(blocks, "")
    blocks = chain([first_block], blocks)
    lines = chain.from_iterable(block.split("\n") for block in blocks)
    if tool in _EXPORTERS:
        yield from scrapes.read(lines)
    elif tool in (dumps.DCGMI, dumps.SMI_DMON, dumps.AMD_SMI):
        signs = MachineSigns(source)
        yield from dumps.read_monitor(lines, tool, host, signs)
        findings += signs.findings()
    elif layout := _table_layout(first_block):
        yield from tables.read_query(blocks, layout, source, host, findings)


def _tally_job(samples: _SeriesSamples, choice: GpuChoice) -> tuple[CounterTally, JobSamples]:
    tally = CounterTally(timed=False)
    joined = None
    if samples:
        times_ms, values = zip(*samples.values(), strict=True)
        joined = tally.join(
            series=[series for series, _ in samples],
            sizes=np.array([len(times) for times in times_ms]),
            times_ms=np.concatenate(times_ms),
            values=np.concatenate(values),
        )
    uses = choose_uses(tally.by_use(joined) if joined else [], choice)
    sample_count = joined.size if joined else 0
    job = find_job_samples(uses, sample_count, are_gpus_chosen=bool(choice.indices))
    if joined:
        tally.add(joined.only(job.kept))
    return tally, job
