"""A log's own facts and the user's options as one job, and the options that are still missing."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from flopsight.analysis.runs.log import LogUnits
from flopsight.api.options.declaration import flag
from flopsight.api.request import Request
from flopsight.api.subject import Subject
from flopsight.api.traces import trace_peak
from flopsight.bench.peak import resolve_peak
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger
from flopsight.core.measures import PADDED, Counts
from flopsight.core.model import Model
from flopsight.core.peak import Peak
from flopsight.core.quantities import clipped, short
from flopsight.core.workload import Workload
from flopsight.counting.families import read
from flopsight.counting.load_config import built_in, plain_name
from flopsight.hardware.catalogue import catalogue, printed
from flopsight.sources.logs.log import DEVICE_TOKENS, SEQUENCES, STEPS, TOKENS, Facts
from flopsight.sources.logs.runs import LoggedRun
from flopsight.sources.profiler.profile import Profile

_AGREE = 0.01
_SAME_MODEL, _OTHER_MODEL = 0.002, 0.03
# A dense model's 6N is at most this much of what its framework charges. More tells of experts.
_DENSE = 1.5


class Job(NamedTuple):
    """`missing` has each option that an MFU still needs, with a hint."""

    size: LogUnits
    ledger: Ledger
    sample: Counts
    peak: Peak | None
    missing: dict[str, str]
    findings: list[Finding]


def resolve(run: LoggedRun, given: Request, profile: Profile | None) -> Job:
    """Traces of the same job may know its devices."""
    log, facts = run.log, run.facts
    own_len = run.median("seq_len") or facts.seq_len
    seq_len = int(given.seq_len or own_len or 0) or None
    devices = given.sizes.get("num_devices") or facts.devices
    if not devices and profile and profile.world_size > 1:
        devices = profile.world_size
    size = size_of(run, given, devices, seq_len)
    options = replace(
        given.workload,
        seq_len=seq_len,
        recompute=given.workload.recompute
        or {"unknown": None}.get(facts.recompute or "", facts.recompute),
    )
    subject = given.subject if given.subject.known else _subject(facts, run, size)
    ledger, sample = Ledger(origin="log"), Workload().counts(())
    if subject:
        workload = subject.workload(options)
        ledger = subject.ledger(workload)
        sample = workload.counts(ledger.measures())
        per_token = (ledger.flops("hf-trainer", sample) or 0) / sample[PADDED + "tokens"]
        if facts.step_flops and per_token and size.tokens is None:
            # The Trainer charges every position alike, so its total gives their number.
            size = size_of(run, given, devices, seq_len, round(facts.step_flops / per_token))
        if log.rule == "nanogpt" and "num_devices" not in given.sizes:
            size = _by_printed_mfu(run, size, ledger, sample)
    peak = _peak(facts, given)
    if peak is None and profile:
        peak = trace_peak(
            profile, *given.hardware._replace(dtype=given.hardware.dtype or facts.dtype)
        )[0]
    missing = dict(_missing(run, size, subject, peak, seq_len))
    findings = list(_overridden(facts, given, ledger, peak))
    return Job(size, ledger, sample, peak, missing, findings)


def size_of(
    run: LoggedRun,
    given: Request,
    devices: int | None,
    seq_len: float | None,
    inferred: int | None = None,
) -> LogUnits:
    log, facts, steady = run.log, run.facts, run.steady
    sequences = given.sizes.get("global_batch") or facts.sequences
    sequences = sequences or (facts.device_sequences or 0) * (devices or 0)
    typed = given.sizes.get("tokens") or given.sizes.get("global_batch", 0) * (seq_len or 0)
    step_tokens = typed or facts.tokens or (sequences or 0) * (seq_len or 0) or inferred
    own = steady.amount / steady.steps if log.timed and log.per_step and log.unit != STEPS else None
    if log.unit == SEQUENCES and not seq_len and typed and (own or sequences):
        seq_len = typed / (own or sequences or 1)
    tokens = {TOKENS: 1, DEVICE_TOKENS: devices or 1, SEQUENCES: seq_len, STEPS: step_tokens}[
        log.unit
    ]
    if given.step_s and log.timed:
        raise InputError(f"{log.source} has the time of its steps. Leave out --step-time.")
    whole = log.unit != DEVICE_TOKENS or devices
    if own and tokens and whole:
        if typed and abs(typed / (own * tokens) - 1) > _AGREE:
            option = "--tokens" if "tokens" in given.sizes else "--global-batch"
            raise InputError(
                f"{option} makes a step of {typed:,.0f} tokens, and the lines of {log.source} one "
                f"of {own * tokens:,.0f}. Leave it out, or correct --seq-len or --num-devices."
            )
        if not step_tokens or abs(step_tokens / (own * tokens) - 1) > _AGREE:
            step_tokens = own * tokens
    size = LogUnits(devices=devices, tokens=tokens, step_tokens=step_tokens, scale=1)
    if log.timed:
        return size
    # The log's seconds are those of steps of one unit, so a step's units are their scale.
    by_time = given.step_s and given.step_s * steady.steps / steady.seconds
    if log.unit == STEPS:
        return replace(size, scale=by_time)
    units = step_tokens / tokens if step_tokens and tokens and whole else None
    if scale := (log.unit == SEQUENCES and sequences) or units or by_time:
        return replace(size, scale=scale)
    return replace(size, scale=run.median("wall"), inferred=bool(run.median("wall")))


def _subject(facts: Facts, run: LoggedRun, size: LogUnits) -> Subject | None:
    """The shape that is printed, a built-in model of that name and size, or else the size alone."""

    def fits(model: Model | None, tolerance: float) -> bool:
        return bool(model and abs(model.params / (facts.params or model.params) - 1) < tolerance)

    if facts.model and fits(facts.model, _AGREE):
        return Subject.of(replace(facts.model, name=facts.name or facts.model.name), "log")
    name = re.sub(r"[^a-z0-9]", "", plain_name((facts.name or "").lower()))
    family = re.match("[a-z]*", name)
    for known, config in built_in().items() if name and family else ():
        own = re.sub(r"[^a-z0-9]", "", known)
        near = own == name or (facts.params and family and family[0] and own.startswith(family[0]))
        if near and fits(model := read(config, known), _SAME_MODEL) and model:
            return Subject.of(model, "config")
    said = size.printed(run)
    charged = said.flops or (said.flops_per_peak or 0) * (facts.peak or 0)
    if facts.params and (facts.active_params or 6 * facts.params < _DENSE * charged):
        return Subject(None, {"params": facts.params, "active_params": facts.active_params})
    return None


def _by_printed_mfu(run: LoggedRun, size: LogUnits, ledger: Ledger, sample: Counts) -> LogUnits:
    """nanoGPT prints no world size, but its MFU is that of one rank, by a known rule and peak."""
    flops, share = ledger.flops("nanogpt", sample), run.median("mfu_s")
    if flops and share and size.tokens and run.facts.peak and run.facts.tokens:
        ranks = flops / sample["tokens"] * size.tokens / share / run.facts.peak
        # A file may hold one machine's ranks alone.
        if round(ranks) and abs(ranks / round(ranks) - 1) < 0.003:
            return replace(size, devices=round(ranks))
    return size


def _peak(facts: Facts, given: Request) -> Peak | None:
    device, dtype, peak_tflops, devices_file = given.hardware
    own = printed(facts.device, catalogue(devices_file))
    device = device or (own.id if own else None)
    if device is None and peak_tflops is None:
        return None
    return resolve_peak(device, dtype or facts.dtype, peak_tflops, devices_file)


def _missing(
    run: LoggedRun, size: LogUnits, subject: Subject | None, peak: Peak | None, seq_len: int | None
) -> Iterator[tuple[str, str]]:
    log, facts = run.log, run.facts
    lacking = {}
    if subject is None:
        hint = ""
        if facts.unread:
            hint = f"the printed shape is not read, since {facts.unread}"
        elif facts.name:
            hint = f"the log names {clipped(facts.name, 80)}"
        elif facts.params:
            hint = f"the log has {short(facts.params)} parameters, and not how many are active"
        lacking["--model"] = hint
    if peak is None:
        lacking["--device"] = f"{facts.device} is not in the catalogue" if facts.device else ""
    if size.devices is None and log.unit != DEVICE_TOKENS:
        lacking["--num-devices"] = ""
    sized = size.tokens or facts.sequences or facts.device_sequences
    sized = sized or (facts.step_flops and subject is None)
    if log.unit == STEPS and not sized:
        lacking["--global-batch"] = "" if seq_len else "or the tokens of a step"
    if log.unit == STEPS and not size.scale:
        lacking["--step-time"] = "it holds no training time"
    # Without the length there is still a figure by 6nd, so it is asked for only among others.
    uses_length = subject is None or subject.model or subject.source
    if not seq_len and (size.tokens is None or (lacking and uses_length)):
        lacking["--seq-len"] = ""
    yield from lacking.items()


def ask(run: LoggedRun, missing: Mapping[str, str]) -> str:
    log = run.log
    *most, last = (f"{option} ({hint})" if hint else option for option, hint in missing.items())
    kind = "a table" if log.framework == "table" else f"a log of {log.framework}"
    names = ", ".join(repr(clipped(name, 40)) for name in log.unused[:8])
    return (
        f"{log.source} is {kind}, and does not say all that MFU needs. "
        f"Give {', '.join(most)}{' and ' * bool(most)}{last}."
        + f" Of its columns, {names} are not read; --columns can name them."
        * bool(names and log.unit == STEPS)
    )


def _overridden(
    facts: Facts, given: Request, ledger: Ledger, peak: Peak | None
) -> Iterator[Finding]:
    params = facts.model.params if facts.model else facts.params
    pairs = {
        "seq_len": (given.seq_len, facts.seq_len, 0),
        "num_devices": (given.sizes.get("num_devices"), facts.devices, 0),
        "global_batch": (given.sizes.get("global_batch"), facts.sequences, _AGREE),
        "tokens": (given.sizes.get("tokens"), facts.tokens, _AGREE),
        "model": (ledger.params if given.subject.known else None, params, _OTHER_MODEL),
    }
    differ = [
        f"{flag(name)} gives {short(float(ours))}{' parameters' * (name == 'model')}, and the log "
        f"{short(theirs)}"
        for name, (ours, theirs, tolerance) in pairs.items()
        if ours and theirs and abs(float(ours) / theirs - 1) > tolerance
    ]
    own = printed(facts.device, catalogue(given.hardware.devices_file))
    if own and peak and peak.device and own.id.partition("-")[0] != peak.device.partition("-")[0]:
        differ.append(f"--device is {peak.device}, and the log's {own.id}")
    if differ:
        yield Code.LOG_OVERRIDDEN.warning(
            message=f"The options are used, though the log says otherwise: {'; '.join(differ)}.",
            action="Leave out an option to use the log's own value.",
        )
    if facts.lora and not given.workload.lora_rank:
        yield Code.LOG_LORA.warning(
            message="The log speaks of LoRA, and the count is that of training every weight, "
            "which is about 1.5 times as much.",
            action="Give --lora-rank and --lora-targets.",
        )
