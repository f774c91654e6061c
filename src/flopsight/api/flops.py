"""The itemised count of a model."""

from dataclasses import replace
from typing import Annotated

from flopsight.analysis.flop_totals import (
    choose_convention,
    count_findings,
    flops_by_convention,
    per_token,
    shown_conventions,
)
from flopsight.api import example_inputs, verification
from flopsight.api.media import ImageSize, check_sample_options, read_media
from flopsight.api.options.declaration import Option, Section, with_options
from flopsight.api.options.shared import Convention, CountKeywords, ModelSource, Number, Unpack
from flopsight.api.subject import Subject
from flopsight.api.workload import WorkloadOptions
from flopsight.core import quantities
from flopsight.core.dtypes import dtype_name
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger, rate_of, total
from flopsight.core.measures import PADDED, SEQUENCES, TOKENS, Counts, Span
from flopsight.core.quantities import optional
from flopsight.core.workload import Workload
from flopsight.counting.framework_rules import convention_name
from flopsight.reports.results.flop_count import Count, Entry

_MEDIA = Section("images, video and sound")
_USUAL_SEQ_LEN = 4096


@with_options
def flops(
    model: ModelSource = None,
    *,
    inputs: object = None,
    batch: Annotated[
        Number, Option("N", "sequences to count (default: 1)", aliases=("--global-batch",))
    ] = None,
    dtype: Annotated[
        str | None, Option("DTYPE", "the dtype of the components that have no other")
    ] = None,
    convention: Convention = None,
    verify: Annotated[bool, Option(None, "check the config reader against a trace")] = False,
    image_size: Annotated[
        ImageSize | None,
        Option("N|HxW", "the size of an image or a frame, in pixels: 896, 480x832", _MEDIA),
    ] = None,
    images: Annotated[
        Number, Option("N", "images or tiles in each sequence (default: 1 with a size)", _MEDIA)
    ] = None,
    frames: Annotated[Number, Option("N", "frames in one video", _MEDIA)] = None,
    audio_seconds: Annotated[Number, Option("S", "the length of one clip of sound", _MEDIA)] = None,
    vae_factor: Annotated[
        Number, Option("N", "a diffusion model's pixels to a latent, on one side", _MEDIA)
    ] = None,
    **options: Unpack[CountKeywords],
) -> Count:
    """The itemised FLOP count of a model.

    `model` may also be a torch module or a config object. `inputs` are example arguments for a
    module: a tensor, a tuple, or a mapping of keywords. `image_size` may also be a pair.
    Bad input raises `InputError`.
    """
    asked = None if convention is None else convention_name(convention)
    size = optional(quantities.count, batch, "--batch") or 1
    workload_options = WorkloadOptions.among(options)
    media = read_media(
        workload_options,
        image_size=image_size,
        images=images,
        frames=frames,
        audio_seconds=audio_seconds,
        vae_factor=vae_factor,
    )
    if inputs is not None:
        media.allow_only("inputs= has its own sizes")
    if verify:
        media.allow_only("--verify checks the config reader at the config's own sizes")
    subject = Subject(model, options, media)
    source = subject.source
    workload = subject.workload(workload_options, size)
    findings, call, counts = [], None, None
    if inputs is not None:
        sized = workload_options.seq_len or workload_options.lengths or workload_options.context
        if source is None or source.module is None or sized or batch is not None:
            raise InputError("inputs= goes with a torch module, in place of seq_len= and batch=.")
        call = example_inputs.exact_call(source, inputs)
        if call.width:
            rows = {Span(call.width, 0, call.target_width): call.rows}
            workload = replace(workload, spans=rows, rows=rows)
    elif not workload.spans and (source or subject.model):
        seq_len = min((source and source.max_len) or _USUAL_SEQ_LEN, _USUAL_SEQ_LEN)
        workload = subject.workload(replace(workload_options, seq_len=seq_len), size)
        findings.append(_assumed_length(seq_len, workload))

    ledger = subject.ledger(workload, call)
    if workload_options.recompute and workload.recompute == "none":
        ledger = ledger.without_recompute()
    if source and call:
        counts = example_inputs.counts(source, call, ledger)
    elif source and source.sample:
        if source.counted_media:
            check_sample_options(source.name, workload_options)
        counts, findings = {name: n * size for name, n in source.sample.items()}, []
        workload = replace(workload, spans={}, rows={})
    counts = counts or workload.counts(ledger.measures())
    count = _count(ledger, counts, workload, asked, dtype and dtype_name(dtype))
    if source:
        count = replace(count, media=source.counted_media)
        resized_vit = source.model and source.model.patch and media.image_size
        if source.max_len and (workload.longest or 0) > source.max_len and not resized_vit:
            findings.append(_too_long(source.max_len))
    if verify:
        if source is None or source.model is None:
            raise InputError("--verify needs a model that a config reader covers. Leave it out.")
        lines, noted = verification.compare(source, workload)
        count = replace(count, verification=lines, verified=not noted)
        findings += noted
    return replace(count, findings=by_severity([*count.findings, *findings]))


def _too_long(max_len: int) -> Finding:
    return Code.PAST_MAX_LENGTH.info(
        message=f"The sequence is longer than the {max_len:,} positions that the config declares.",
        action="Check the length. The count holds for a model that was extended to it.",
    )


def _assumed_length(seq_len: int, workload: Workload) -> Finding:
    option = "--context" if workload.phase == "decode" else "--seq-len"
    return Code.SEQ_LEN_ASSUMED.info(
        message=f"No length was given, so attention is counted at {seq_len:,} tokens.",
        action=f"Give {option} for your own job's figure.",
    )


def _count(
    ledger: Ledger, counts: Counts, workload: Workload, asked: str | None, dtype: str | None
) -> Count:
    convention = choose_convention(ledger, counts, asked)
    assert convention is not None
    by_convention = flops_by_convention(ledger, counts)
    own, tokens = by_convention[convention], int(counts.get(TOKENS, 0))
    sequences = int(counts.get(SEQUENCES, 1))
    again = ledger.recompute_flops(convention, counts)
    each = tokens or sequences

    def entries() -> list[Entry]:
        costs = ((term, total([rate_of(term, convention)], counts) or 0) for term in ledger.terms)
        return [
            Entry(
                component=term.component,
                group=term.group,
                pass_=term.stage,
                dtype=term.dtype or dtype,
                flops=int(cost),
                flops_per_token=per_token(cost, each),
            )
            for term, cost in costs
            if cost
        ]

    cached = any(span.past for span in workload.spans)
    decoding = workload.phase == "decode"
    return Count(
        model=ledger.name,
        origin=ledger.origin,
        phase=ledger.phase,
        params=ledger.params,
        active_params=ledger.active_params,
        trainable_params=ledger.trainable_params,
        convention=convention,
        seq_len=max((span.new for span in workload.rows or workload.spans), default=None),
        context=(
            max(span.past + decoding for span in workload.spans)
            if cached or (decoding and workload.spans)
            else None
        ),
        sequences=sequences,
        tokens=tokens,
        padded_tokens=int(counts.get(PADDED + TOKENS, 0)),
        model_flops=int(own),
        model_flops_per_token=per_token(own, each),
        recompute=ledger.recompute,
        hardware_flops_per_token=None if again is None else per_token(own + again, each),
        flops_per_token_by_convention={
            name: per_token(by_convention[name], each)
            for name in shown_conventions(by_convention, convention)
        },
        entries=tuple(entries()),
        gaps=ledger.gaps,
        findings=tuple(count_findings(ledger, convention, asked)),
    )
