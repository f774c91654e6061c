"""The work of a given model in a traced window, from the size of its steps."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from flopsight.analysis.runs.profile import ModelWork
from flopsight.api.report_options import ReportOptions
from flopsight.api.workload_options import WorkloadOptions
from flopsight.core.errors import InputError
from flopsight.core.measures import CAUSAL, PADDED, SEQUENCES, TOKENS, Span
from flopsight.sources.profiler.profile import Profile
from flopsight.sources.profiler.served_requests import Requests

_TAKEN_FOR_TRAINING = (
    "The job is training, though the trace does not show it. If not, give --phase."
)
_LAST_LOGITS = (
    "The output head runs on each sequence's last token. If it runs on all, give --all-logits."
)


def model_work(profile: Profile, options: ReportOptions, num_devices: int) -> ModelWork:
    """The model's count, and the measures of all devices' work in the traced window."""
    tokens, sequences, lengths = options.tokens, options.global_batch, options.workload.lengths
    is_batch_given = bool(tokens or sequences or lengths)
    if is_batch_given and profile.steps is None and profile.cut:
        raise InputError(
            "the trace is cut off, and the steps that are left of it cannot be counted. Copy it "
            "again, or say how many are left with --steps."
        )
    if is_batch_given and profile.steps is None:
        raise InputError(
            "the trace marks no whole steps. Say how many it holds with --steps. If it begins with "
            "start-up, leave that out with --time-range."
        )
    steps = profile.steps or 1
    is_served = bool(profile.served) and None not in profile.served
    if is_served and not is_batch_given and options.workload.phase != "train":
        return _served_work(profile, options, num_devices)
    if not options.model.is_known:
        if sequences and not tokens:
            raise InputError("--global-batch counts the model's work, so it needs --model too.")
        return ModelWork(counts={TOKENS: tokens * steps} if tokens else {})

    workload_options = _with_traced_phase(options.workload, profile)
    traced_lengths = _traced_lengths(profile, workload_options)
    if traced_lengths and not (workload_options.seq_len or lengths):
        workload_options = workload_options._replace(seq_len=_mean_length(traced_lengths))
    workload = options.model.workload(workload_options)
    ledger = options.model.ledger(workload)
    sample = workload.counts(ledger.measures())
    if tokens:
        samples = steps * tokens / sample[TOKENS]
    elif sequences and SEQUENCES in sample:
        samples = steps * sequences / sample[SEQUENCES]
    elif lengths:
        samples = steps
    elif traced_lengths and not is_batch_given:
        model_copies = num_devices / (options.tp or profile.tp) / (profile.stages or 1)
        rank_tokens = sum(length * n for length, n in traced_lengths.items())
        samples = rank_tokens * model_copies / sample[TOKENS]
    else:
        raise InputError(
            "--model needs the size of a step, which the trace does not show. Give --tokens, or "
            "--global-batch, with --seq-len (for decode, --context)."
        )
    assumptions = []
    if profile.backward is None and not workload_options.phase:
        assumptions.append(_TAKEN_FOR_TRAINING)
    if workload.phase == "prefill" and options.model.has_layers and not workload.all_logits:
        assumptions.append(_LAST_LOGITS)
    return ModelWork(
        ledger=ledger,
        workload=workload,
        counts={name: n * samples for name, n in sample.items()},
        assumptions=tuple(assumptions),
    )


def _served_work(profile: Profile, options: ReportOptions, num_devices: int) -> ModelWork:
    """The work of the steps that a server marked, which every copy of the model is taken to do."""
    steps = {step: times for step, times in profile.served.items() if step}
    copies = num_devices / options.tp / (profile.stages or 1) if options.tp else 1
    if not options.model.is_known:
        return ModelWork(counts={TOKENS: copies * sum(s.tokens * n for s, n in steps.items())})

    context = options.workload.context
    spans: dict[Span, Any] = defaultdict(float)
    for step, times in steps.items():
        if step.prompts.tokens:
            span = _mean_prompt(step.prompts)
            spans[span] += copies * times * step.prompts.tokens / span.new
        if step.generated.tokens:
            spans[_mean_token(step.generated, context)] += copies * times * step.generated.tokens

    phase_options = options.workload._replace(
        phase="decode" if profile.marks_show_decode else "prefill"
    )
    workload = replace(options.model.workload(phase_options), spans=spans, rows={})
    ledger = options.model.ledger(workload)
    counts = dict(workload.counts(ledger.measures()))
    has_lengths = all(step.pairs is not None for step in steps)
    if has_lengths:
        # Mean lengths miss how much the requests differ, which the marks' own sums hold.
        pairs = copies * sum((step.pairs or 0) * times for step, times in steps.items())
        counts |= {name: pairs for name in (CAUSAL, PADDED + CAUSAL) if name in counts}
    assumptions = []
    if num_devices > 1 and not options.tp:
        assumptions.append(
            f"The {num_devices:,} devices share one copy of the model. If not, give --tp."
        )
    return ModelWork(
        ledger=ledger,
        workload=workload,
        counts=counts,
        lacks_lengths=not (has_lengths or context),
        assumptions=tuple(assumptions),
    )


def _mean_prompt(prompts: Requests) -> Span:
    cached = (prompts.keys or prompts.tokens) - prompts.tokens
    return Span(round(prompts.tokens / prompts.requests), round(cached / prompts.requests))


def _mean_token(generated: Requests, context: int | None) -> Span:
    keys = round(generated.pairs / generated.tokens) if generated.pairs else context or 1
    return Span(1, keys - 1)


def _with_traced_phase(options: WorkloadOptions, profile: Profile) -> WorkloadOptions:
    """A trace with no backward pass is of inference, unless the user says otherwise."""
    if options.phase or profile.backward is not False:
        return options
    if profile.marks_show_decode:
        return options._replace(phase="decode")
    if not profile.counted:
        raise InputError(
            "the trace shows no backward pass. Give --phase: train, prefill or decode."
        )
    return options._replace(phase="decode" if options.context else "prefill")


def _traced_lengths(profile: Profile, options: WorkloadOptions) -> Counter[int]:
    """How many sequences of each length one rank embedded, where that gives the batch."""
    # Unless the operators check it, a rank's batch says nothing of how the model is split.
    is_checked = profile.counted or profile.world_size == 1
    return profile.batches if is_checked and options.phase != "decode" else Counter()


def _mean_length(sequences: Counter[int]) -> int:
    """The length of the sequence that the mean token is in, which attention's work goes by."""
    tokens = sum(length * n for length, n in sequences.items())
    return round(sum(length**2 * n for length, n in sequences.items()) / tokens)
