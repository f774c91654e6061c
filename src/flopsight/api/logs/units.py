"""What turns a log's amounts into tokens, and its seconds into true ones."""

from dataclasses import replace

from flopsight.analysis.runs.log import LogUnits
from flopsight.api.report_options import ReportOptions
from flopsight.core.errors import InputError
from flopsight.sources.logs.log import DEVICE_TOKENS, PAIRED_OBJECTIVES, SEQUENCES, STEPS, TOKENS
from flopsight.sources.logs.runs import LoggedRun

# Two figures for the same thing agree if they differ by no more than this share.
TOLERANCE = 0.01
# A timer that sees less of a step gives way to the timestamps.
_LEAST_TIMER_SHARE = 0.9


def differ(value: float, reference: float, tolerance: float = TOLERANCE) -> bool:
    return abs(value / reference - 1) > tolerance


def sequence_length(logged: LoggedRun, options: ReportOptions) -> int | None:
    """The user's length, the log's, or else the mean of the tokens that the job counted."""
    settings = logged.settings
    seq_len = options.workload.seq_len or logged.median("seq_len") or settings.seq_len
    samples = options.global_batch or settings.sequences
    if not seq_len and settings.counted_tokens and samples:
        seq_len = settings.counted_tokens / samples / _sequences_in_a_sample(logged)
    return round(seq_len) if seq_len else None


def _sequences_in_a_sample(logged: LoggedRun) -> int:
    return 2 if logged.settings.objective in PAIRED_OBJECTIVES else 1


def lacks_step_time(logged: LoggedRun, options: ReportOptions) -> bool:
    """Whether neither the log's own times nor its rate and batch say how long a step takes."""
    devices = options.num_devices or logged.settings.devices
    seq_len = sequence_length(logged, options)
    units = log_units(logged, replace(options, step_s=None), devices, seq_len)
    return units.inferred or not units.scale


def log_units(
    logged: LoggedRun,
    options: ReportOptions,
    devices: int | None,
    seq_len: float | None,
    inferred_step_tokens: int | None = None,
) -> LogUnits:
    """A log counts its progress in one unit: tokens, one device's tokens, samples or steps."""
    log, settings, steady = logged.log, logged.settings, logged.steady
    sequences = options.global_batch or settings.sequences
    sequences = sequences or round((settings.device_sequences or 0) * (devices or 0))
    sample_tokens = seq_len and seq_len * _sequences_in_a_sample(logged)
    given_tokens = options.tokens or (options.global_batch or 0) * (sample_tokens or 0)
    # The first of these that is known counts. A count of tokens beats a batch times a length.
    step_sizes = (
        options.tokens,
        settings.counted_tokens,
        given_tokens,
        settings.tokens,
        sequences * (sample_tokens or 0),
        inferred_step_tokens,
    )
    step_tokens = next(filter(None, step_sizes), None)
    step_units = None
    if log.timed and log.per_step and log.unit != STEPS:
        step_units = steady.amount / steady.steps
    if log.unit == SEQUENCES and not sample_tokens and given_tokens and (step_units or sequences):
        sample_tokens = given_tokens / (step_units or sequences)
    tokens_in = {
        TOKENS: 1,
        DEVICE_TOKENS: devices or 1,
        SEQUENCES: sample_tokens,
        STEPS: step_tokens,
    }
    unit_tokens = tokens_in[log.unit]
    covers_all_devices = log.unit != DEVICE_TOKENS or devices

    if step_units and unit_tokens and covers_all_devices:
        logged_tokens = step_units * unit_tokens
        if given_tokens and differ(given_tokens, logged_tokens):
            option = "--tokens" if options.tokens else "--global-batch"
            raise InputError(
                f"{option} makes a step of {given_tokens:,.0f} tokens, but {log.source} shows "
                f"{logged_tokens:,.0f}. Leave it out, or correct --seq-len or --num-devices."
            )
        if not step_tokens or differ(step_tokens, logged_tokens):
            step_tokens = logged_tokens
    units = LogUnits(devices=devices, tokens=unit_tokens, step_tokens=step_tokens, scale=1)
    if log.timed:
        return units

    # A log of rates alone has the seconds of steps of one unit, so a step's units are their scale.
    if log.unit == SEQUENCES and sequences:
        return _with_wall_time(replace(units, scale=sequences), logged)
    if log.unit != STEPS and step_tokens and unit_tokens and covers_all_devices:
        return _with_wall_time(replace(units, scale=step_tokens / unit_tokens), logged)
    if options.step_s:
        return replace(units, scale=options.step_s * steady.steps / steady.seconds)
    if log.unit == STEPS:
        return replace(units, scale=None)
    return replace(units, scale=logged.median("wall"), inferred=bool(logged.median("wall")))


def _with_wall_time(units: LogUnits, logged: LoggedRun) -> LogUnits:
    """Goes by the timestamps, if the log's own timer leaves much of a step out."""
    wall_scale = logged.median("wall")
    if logged.log.has_partial_timer and wall_scale and units.scale:
        timer_share = units.scale / wall_scale
        if timer_share < _LEAST_TIMER_SHARE:
            return replace(units, scale=wall_scale, timer_share=timer_share)
    return units
