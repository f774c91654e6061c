"""A training log, read and scored. The options of `report` fill in what it does not say."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from flopsight.analysis.attached_evidence import AttachedEvidence
from flopsight.analysis.run import Run
from flopsight.analysis.runs.log import LogUnits, run_from_log
from flopsight.api.counters import common_device
from flopsight.api.given_model import GivenModel
from flopsight.api.options.declaration import flag
from flopsight.api.report_options import ReportOptions
from flopsight.api.traces import trace_peak
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger
from flopsight.core.measures import PADDED, Counts
from flopsight.core.model import Model
from flopsight.core.peak import Peak
from flopsight.core.quantities import short, shorten_name
from flopsight.core.workload import Workload
from flopsight.counting.families import read_model
from flopsight.counting.load_config import built_in_configs, plain_name
from flopsight.hardware.catalogue import catalogue, find_printed_name
from flopsight.sources.logs import runs
from flopsight.sources.logs.log import DEVICE_TOKENS, SEQUENCES, STEPS, TOKENS, LoggedSettings
from flopsight.sources.logs.runs import LoggedRun
from flopsight.sources.text_blocks import TextInput

# Two figures for the same thing agree if they differ by no more than this share.
_TOLERANCE = 0.01
# A built-in model is taken for the log's if their sizes are this close.
_SAME_MODEL_TOLERANCE = 0.002
# The user's model is said to be another than the log's if their sizes are this far apart.
_OTHER_MODEL_TOLERANCE = 0.03
_WHOLE_RANKS_TOLERANCE = 0.003
# A dense model's 6N is at most this much of what its framework charges. More tells of experts.
_MOST_DENSE_RATIO = 1.5


def read_run(
    texts: Sequence[TextInput], options: ReportOptions, is_compared: bool
) -> tuple[LoggedRun, list[Finding]]:
    """The run that --run picks from a log, or else its latest."""
    from flopsight.sources.logs import column_names
    from flopsight.sources.logs.read import read_log

    columns = column_names.parse(options.columns)
    log = read_log(texts, columns, options.run_number, optional_columns=is_compared)
    return runs.choose_run(log, None if log.chosen else options.run_number)


def lacks_step_time(logged: LoggedRun, options: ReportOptions) -> bool:
    """Whether neither the log's own times nor its rate and batch say how long a step takes."""
    devices = options.num_devices or logged.facts.devices
    units = log_units(logged, replace(options, step_s=None), devices, _seq_len(logged, options))
    return units.inferred or not units.scale


def _seq_len(logged: LoggedRun, options: ReportOptions) -> int | None:
    seq_len = options.workload.seq_len or logged.median("seq_len") or logged.facts.seq_len
    return int(seq_len) if seq_len else None


def score_log(
    logged: LoggedRun,
    evidence: AttachedEvidence,
    options: ReportOptions,
    findings: list[Finding],
    is_compared: bool,
) -> Run:
    """The log's run. If it lacks what an MFU needs, it is refused, or compared by its speed."""
    facts = logged.facts
    seq_len = _seq_len(logged, options)
    devices = options.num_devices or facts.devices
    if not devices and evidence.profile and evidence.profile.world_size > 1:
        devices = evidence.profile.world_size
    units = log_units(logged, options, devices, seq_len)

    model = options.model if options.model.is_known else _logged_model(logged, units)
    ledger = Ledger(origin="log")
    sample = Workload().counts(())
    if model:
        workload = _workload(model, options, facts, seq_len)
        ledger = model.ledger(workload)
        sample = workload.counts(ledger.measures())
        position_flops = (ledger.flops("hf-trainer", sample) or 0) / sample[PADDED + "tokens"]
        if facts.step_flops and position_flops and units.tokens is None:
            # The Trainer charges every position alike, so its total gives their number.
            step_tokens = round(facts.step_flops / position_flops)
            units = log_units(logged, options, devices, seq_len, step_tokens)
        if logged.log.rule == "nanogpt" and options.num_devices is None:
            ranks = _nanogpt_ranks(logged, units, ledger, sample)
            units = replace(units, devices=ranks or units.devices)
    peak = _peak(facts, options, evidence)

    if missing := _missing_options(logged, units, model, peak, seq_len):
        message = _ask_for_options(logged, missing)
        if not is_compared:
            raise InputError(message)
        action = "Give those options to compare MFU too."
        findings = [*findings, Code.LOG_INCOMPLETE.info(message=message, action=action)]
    return run_from_log(
        logged,
        units,
        ledger=ledger,
        sample=sample,
        peak=peak,
        convention=options.convention,
        findings=[*findings, *_disagreements(facts, options, ledger, peak)],
        evidence=evidence,
    )


def log_units(
    logged: LoggedRun,
    options: ReportOptions,
    devices: int | None,
    seq_len: float | None,
    inferred_step_tokens: int | None = None,
) -> LogUnits:
    """What turns the log's amounts into tokens, and its seconds into true ones.

    A log counts its progress in one unit: tokens, one device's tokens, sequences or steps.
    """
    log, facts, steady = logged.log, logged.facts, logged.steady
    sequences = options.global_batch or facts.sequences
    sequences = sequences or (facts.device_sequences or 0) * (devices or 0)
    given_tokens = options.tokens or (options.global_batch or 0) * (seq_len or 0)
    step_tokens = given_tokens or facts.tokens or sequences * (seq_len or 0) or inferred_step_tokens
    step_units = None
    if log.timed and log.per_step and log.unit != STEPS:
        step_units = steady.amount / steady.steps
    if log.unit == SEQUENCES and not seq_len and given_tokens and (step_units or sequences):
        seq_len = given_tokens / (step_units or sequences)
    tokens_in = {TOKENS: 1, DEVICE_TOKENS: devices or 1, SEQUENCES: seq_len, STEPS: step_tokens}
    unit_tokens = tokens_in[log.unit]
    covers_all_devices = log.unit != DEVICE_TOKENS or devices

    if step_units and unit_tokens and covers_all_devices:
        logged_tokens = step_units * unit_tokens
        if given_tokens and _differ(given_tokens, logged_tokens):
            option = "--tokens" if options.tokens else "--global-batch"
            raise InputError(
                f"{option} makes a step of {given_tokens:,.0f} tokens, and the lines of "
                f"{log.source} one of {logged_tokens:,.0f}. Leave it out, or correct --seq-len or "
                "--num-devices."
            )
        if not step_tokens or _differ(step_tokens, logged_tokens):
            step_tokens = logged_tokens
    units = LogUnits(devices=devices, tokens=unit_tokens, step_tokens=step_tokens, scale=1)
    if log.timed:
        return units

    # A log of rates alone has the seconds of steps of one unit, so a step's units are their scale.
    if log.unit == SEQUENCES and sequences:
        return replace(units, scale=sequences)
    if log.unit != STEPS and step_tokens and unit_tokens and covers_all_devices:
        return replace(units, scale=step_tokens / unit_tokens)
    if options.step_s:
        return replace(units, scale=options.step_s * steady.steps / steady.seconds)
    if log.unit == STEPS:
        return replace(units, scale=None)
    return replace(units, scale=logged.median("wall"), inferred=bool(logged.median("wall")))


def _differ(value: float, reference: float, tolerance: float = _TOLERANCE) -> bool:
    return abs(value / reference - 1) > tolerance


def _workload(
    model: GivenModel, options: ReportOptions, facts: LoggedSettings, seq_len: int | None
) -> Workload:
    recompute = options.workload.recompute
    if recompute is None and facts.recompute != "unknown":
        recompute = facts.recompute
    return model.workload(options.workload._replace(seq_len=seq_len, recompute=recompute))


def _logged_model(logged: LoggedRun, units: LogUnits) -> GivenModel | None:
    """The shape that is printed, a built-in model of that name and size, or else the size alone."""
    facts = logged.facts
    if facts.model and _has_logged_size(facts.model, facts, _TOLERANCE):
        named = replace(facts.model, name=facts.name or facts.model.name)
        return GivenModel.from_architecture(named, "log")
    if architecture := _built_in_model(facts):
        return GivenModel.from_architecture(architecture, "config")
    figures = units.printed(logged)
    charged_flops = figures.flops or (figures.flops_per_peak or 0) * (facts.peak or 0)
    is_dense = 6 * (facts.params or 0) < _MOST_DENSE_RATIO * charged_flops
    if facts.params and (facts.active_params or is_dense):
        return GivenModel(None, {"params": facts.params, "active_params": facts.active_params})
    return None


def _built_in_model(facts: LoggedSettings) -> Model | None:
    """The built-in model with the log's name, or one of the same family that has its size."""
    name = _letters_and_digits(plain_name((facts.name or "").lower()))
    if not name:
        return None
    family = re.split("[0-9]", name)[0]
    for built_in_name, config in built_in_configs().items():
        candidate = _letters_and_digits(built_in_name)
        if candidate == name or (facts.params and family and candidate.startswith(family)):
            model = read_model(config, built_in_name)
            if model and _has_logged_size(model, facts, _SAME_MODEL_TOLERANCE):
                return model
    return None


def _letters_and_digits(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name)


def _has_logged_size(model: Model, facts: LoggedSettings, tolerance: float) -> bool:
    return not (facts.params and _differ(model.params, facts.params, tolerance))


def _nanogpt_ranks(
    logged: LoggedRun, units: LogUnits, ledger: Ledger, sample: Counts
) -> int | None:
    """nanoGPT prints no world size, but its MFU is that of one rank, by a known rule and peak."""
    facts = logged.facts
    flops = ledger.flops("nanogpt", sample)
    seconds_at_peak = logged.median("mfu_s")
    if not (flops and seconds_at_peak and units.tokens and facts.peak and facts.tokens):
        return None
    ranks = flops / sample["tokens"] * units.tokens / seconds_at_peak / facts.peak
    # A file may hold one machine's ranks alone.
    if round(ranks) and not _differ(ranks, round(ranks), _WHOLE_RANKS_TOLERANCE):
        return round(ranks)
    return None


def _peak(facts: LoggedSettings, options: ReportOptions, evidence: AttachedEvidence) -> Peak | None:
    """The device is the user's, the log's, the counters', a benchmark's, or else the traces'."""
    hardware = options.hardware._replace(dtype=options.hardware.dtype or facts.dtype)
    device = hardware.device
    if not device and facts.device:
        entry = find_printed_name(facts.device, catalogue(hardware.devices_file))
        device = entry.id if entry else None
    elif not device:
        device = common_device(evidence.counters, options) if evidence.counters else None
        if device is None and options.benchmarks:
            device = options.benchmarks[-1].device
    hardware = hardware._replace(device=device)
    if hardware.names_device:
        return hardware.peak()
    if evidence.profile:
        peak, _ = trace_peak(evidence.profile, hardware)
        return peak
    return None


def _missing_options(
    logged: LoggedRun,
    units: LogUnits,
    model: GivenModel | None,
    peak: Peak | None,
    seq_len: int | None,
) -> dict[str, str]:
    """Each option that an MFU still needs, with a hint, which may be empty."""
    log, facts = logged.log, logged.facts
    missing = {}
    if model is None:
        missing["--model"] = _model_hint(facts)
    if peak is None:
        missing["--device"] = f"{facts.device} is not in the catalogue" if facts.device else ""
    if units.devices is None and log.unit != DEVICE_TOKENS:
        missing["--num-devices"] = ""
    has_batch = units.tokens or facts.sequences or facts.device_sequences
    model_would_give_batch = model is None and facts.step_flops
    if log.unit == STEPS and not (has_batch or model_would_give_batch):
        missing["--global-batch"] = "" if seq_len else "or the tokens of a step"
    if log.unit == STEPS and not units.scale:
        missing["--step-time"] = "it holds no training time"
    # Without the length there is still a figure by 6nd, so it is asked for only among others.
    uses_length = model is None or model.has_layers
    if not seq_len and (units.tokens is None or (missing and uses_length)):
        missing["--seq-len"] = ""
    return missing


def _model_hint(facts: LoggedSettings) -> str:
    if facts.unread:
        return f"the printed shape is not read, since {facts.unread}"
    if facts.name:
        return f"the log names {shorten_name(facts.name, 80)}"
    if facts.params:
        return f"the log has {short(facts.params)} parameters, and not how many are active"
    return ""


def _ask_for_options(logged: LoggedRun, missing: Mapping[str, str]) -> str:
    log = logged.log
    *others, last = (f"{option} ({hint})" if hint else option for option, hint in missing.items())
    listed = f"{', '.join(others)} and {last}" if others else last
    kind = "a table" if log.framework == "table" else f"a log of {log.framework}"
    message = f"{log.source} is {kind}, and does not say all that MFU needs. Give {listed}."
    if log.unused and log.unit == STEPS:
        names = ", ".join(repr(shorten_name(name, 40)) for name in log.unused[:8])
        message += f" Of its columns, {names} are not read; --columns can name them."
    return message


def _disagreements(
    facts: LoggedSettings, options: ReportOptions, ledger: Ledger, peak: Peak | None
) -> Iterator[Finding]:
    """Warnings for options that contradict the log, and for LoRA that the count leaves out."""
    differences = []

    def check(keyword: str, given: int | None, logged: float | None, tolerance: float) -> None:
        if given and logged and _differ(given, logged, tolerance):
            noun = " parameters" if keyword == "model" else ""
            differences.append(
                f"{flag(keyword)} gives {short(given)}{noun}, and the log {short(logged)}"
            )

    check("seq_len", options.workload.seq_len, facts.seq_len, 0)
    check("num_devices", options.num_devices, facts.devices, 0)
    check("global_batch", options.global_batch, facts.sequences, _TOLERANCE)
    check("tokens", options.tokens, facts.tokens, _TOLERANCE)
    if options.model.is_known:
        logged_params = facts.model.params if facts.model else facts.params
        check("model", ledger.params, logged_params, _OTHER_MODEL_TOLERANCE)
    entry = find_printed_name(facts.device, catalogue(options.hardware.devices_file))
    if entry and peak and peak.device and entry.id.split("-")[0] != peak.device.split("-")[0]:
        differences.append(f"--device is {peak.device}, and the log's {entry.id}")
    if differences:
        listed = "; ".join(differences)
        yield Code.LOG_OVERRIDDEN.warning(
            message=f"The options are used, though the log says otherwise: {listed}.",
            action="Leave out an option to use the log's own value.",
        )
    if facts.lora and not options.workload.lora_rank:
        yield Code.LOG_LORA.warning(
            message="The log speaks of LoRA, and the count is that of training every weight, "
            "which is about 1.5 times as much.",
            action="Give --lora-rank and --lora-targets.",
        )
