"""`flops`: the itemised FLOP count of a model."""

from dataclasses import replace
from typing import Annotated, NamedTuple

from flopsight.api import verification
from flopsight.api.given_model import GivenModel
from flopsight.api.media_options import ImageSize, check_sample_options, read_media
from flopsight.api.options.declaration import HelpSection, Option, with_options
from flopsight.api.options.shared import Convention, CountKeywords, ModelSource, Number, Unpack
from flopsight.api.options.unused import given_options, refuse_options
from flopsight.api.workload_options import WorkloadOptions
from flopsight.core import quantities
from flopsight.core.dtypes import dtype_name
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger, apply_rates, rate_of
from flopsight.core.measures import PADDED, SEQUENCES, TOKENS, Counts, Span
from flopsight.core.quantities import optional
from flopsight.core.workload import Workload
from flopsight.counting.flop_totals import (
    choose_convention,
    count_findings,
    flops_by_convention,
    per_token,
    shown_conventions,
)
from flopsight.counting.framework_rules import convention_name
from flopsight.counting.jaxpr.functions import is_jax_function
from flopsight.reports.results.flop_count import FlopCount, FlopEntry

_MEDIA = HelpSection("images, video and sound")
_DEFAULT_SEQ_LEN = 4096


@with_options
def flops(
    model: ModelSource = None,
    *,
    inputs: object = None,
    batch: Annotated[
        Number,
        Option("N", "the number of sequences to count (default: 1)", aliases=("--global-batch",)),
    ] = None,
    dtype: Annotated[
        str | None,
        Option("DTYPE", "the dtype of the matmuls, but for those that --component-dtype names"),
    ] = None,
    convention: Convention = None,
    verify: Annotated[
        bool,
        Option(None, "check the count from the config against the operators that the model runs"),
    ] = False,
    image_size: Annotated[
        ImageSize | None,
        Option(
            "N|HxW", "the size of an image or a frame in pixels, such as 896 or 480x832", _MEDIA
        ),
    ] = None,
    images: Annotated[
        Number,
        Option(
            "N",
            "the number of images or tiles in each sequence (default: 1 with --image-size)",
            _MEDIA,
        ),
    ] = None,
    frames: Annotated[Number, Option("N", "the number of frames in one video", _MEDIA)] = None,
    audio_seconds: Annotated[Number, Option("S", "the length of one audio clip", _MEDIA)] = None,
    vae_factor: Annotated[
        Number,
        Option(
            "N", "the factor by which a diffusion model's VAE shrinks each side of an image", _MEDIA
        ),
    ] = None,
    **options: Unpack[CountKeywords],
) -> FlopCount:
    """The itemised FLOP count of a model.

    `model` may also be a torch module, a JAX function or a config object. `inputs` are example
    arguments for the first two: an array, a tuple, or a mapping of keywords. `image_size` may also
    be a pair. Bad input raises `InputError`.
    """
    convention = None if convention is None else convention_name(convention)
    dtype = dtype_name(dtype) if dtype else None
    batch_size = optional(quantities.count, batch, "--batch")
    workload_options = WorkloadOptions.read(options)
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
    if is_jax_function(model):
        from flopsight.api.jax_flops import count_call

        given = given_options({"batch": batch, "verify": verify, **options})
        refuse_options(
            given, given, "a JAX function is counted as it is written. Leave out {option}."
        )
        return _itemise(_CountedBatch(*count_call(model, inputs)), convention, dtype)
    given_model = GivenModel(model, options, media)
    if inputs is None:
        counted = _count_by_lengths(given_model, workload_options, batch_size or 1)
    else:
        counted = _count_by_inputs(given_model, workload_options, batch_size, inputs)
    if not (given_model.has_layers or counted.workload.spans):
        message = "{option} needs the length of a sequence. Give --seq-len too."
        refuse_options(given_options({"batch": batch, **options}), ("batch", "context"), message)
    if workload_options.recompute == "none":
        counted = counted._replace(ledger=counted.ledger.without_recompute())

    count = _itemise(counted, convention, dtype)
    if dtype and not count.entries:
        raise InputError(
            "--dtype labels components, which a parameter count alone does not give. Give --model."
        )
    findings = [*count.findings, *counted.findings]
    source = given_model.source
    if source:
        count = replace(count, media=source.counted_media)
        is_resized_vit = source.model and source.model.patch and media.image_size
        longest = counted.workload.longest or 0
        if source.max_len and longest > source.max_len and not is_resized_vit:
            findings.append(_too_long(source.max_len))
    if verify:
        if source is None or source.model is None:
            raise InputError(
                "--verify needs a model whose architecture flopsight can count from its config. "
                "Leave out --verify."
            )
        comparisons, mismatches = verification.compare(source, counted.workload)
        count = replace(count, verification=comparisons, verified=not mismatches)
        findings += mismatches
    return replace(count, findings=by_severity(findings))


class _CountedBatch(NamedTuple):
    """A model's FLOP rates, and the measures of the one batch that they are applied to."""

    ledger: Ledger
    counts: Counts
    workload: Workload
    findings: tuple[Finding, ...] = ()


def _count_by_lengths(model: GivenModel, options: WorkloadOptions, batch: int) -> _CountedBatch:
    workload = model.workload(options, batch)
    findings: tuple[Finding, ...] = ()
    if model.has_layers and not workload.spans:
        seq_len = min(model.max_len or _DEFAULT_SEQ_LEN, _DEFAULT_SEQ_LEN)
        workload = model.workload(options._replace(seq_len=seq_len), batch)
        findings = (_assumed_length(seq_len, workload),)
    ledger = model.ledger(workload)
    if model.source and model.tokenless_sample:
        if model.source.counted_media:
            check_sample_options(model.source.name, options)
        counts = {name: n * batch for name, n in model.tokenless_sample.items()}
        return _CountedBatch(ledger, counts, replace(workload, spans={}, rows={}))
    return _CountedBatch(ledger, workload.counts(ledger.measures()), workload, findings)


def _count_by_inputs(
    model: GivenModel, options: WorkloadOptions, batch: int | None, inputs: object
) -> _CountedBatch:
    from flopsight.api import example_inputs

    workload = model.workload(options, batch or 1)
    source = model.source
    has_sizes = options.seq_len or options.lengths or options.context or batch
    if source is None or source.module is None or has_sizes:
        raise InputError("inputs= goes with a torch module, in place of seq_len= and batch=.")
    if options.target_len:
        raise InputError("inputs= has its own sizes. Leave out --target-len.")
    call = example_inputs.traced_call(source, inputs)
    if call.width:
        rows = {Span(call.width, 0, call.target_width): call.rows}
        workload = replace(workload, spans=rows, rows=rows)
    ledger = model.ledger(workload, call)
    counts = example_inputs.batch_counts(source, call, ledger)
    return _CountedBatch(ledger, counts or workload.counts(ledger.measures()), workload)


def _too_long(max_len: int) -> Finding:
    return Code.PAST_MAX_LENGTH.info(
        message=f"The sequence is longer than the {max_len:,} positions that the config declares.",
        action="Check the length. The count is right if the model was extended to that length.",
    )


def _assumed_length(seq_len: int, workload: Workload) -> Finding:
    option = "--context" if workload.phase == "decode" else "--seq-len"
    return Code.SEQ_LEN_ASSUMED.info(
        message=f"No sequence length was given, so attention is counted at {seq_len:,} tokens.",
        action=f"Give {option} for your own job's figure.",
    )


def _itemise(batch: _CountedBatch, asked_convention: str | None, dtype: str | None) -> FlopCount:
    """`dtype` labels the components that have none of their own."""
    ledger, counts, workload = batch.ledger, batch.counts, batch.workload
    convention = choose_convention(ledger, counts, asked_convention)
    assert convention is not None
    by_convention = flops_by_convention(ledger, counts)
    model_flops = by_convention[convention]
    tokens = int(counts.get(TOKENS, 0))
    sequences = int(counts.get(SEQUENCES, 1))
    # For a model without tokens, the figures "per token" are for one sample.
    units = tokens or sequences

    hardware_flops_per_token = None
    if (recomputed_flops := ledger.recompute_flops(convention, counts)) is not None:
        hardware_flops_per_token = per_token(model_flops + recomputed_flops, units)
    entries = [
        FlopEntry(
            component=term.component,
            group=term.group,
            pass_=term.stage,
            dtype=term.dtype or dtype,
            flops=int(term_flops),
            flops_per_token=per_token(term_flops, units),
        )
        for term in ledger.terms
        if (term_flops := apply_rates([rate_of(term, convention)], counts))
    ]
    return FlopCount(
        model=ledger.name,
        origin=ledger.origin,
        phase=ledger.phase,
        params=ledger.params,
        active_params=ledger.active_params,
        trainable_params=ledger.trainable_params,
        convention=convention,
        seq_len=max((span.new for span in workload.rows or workload.spans), default=None),
        context=_longest_context(workload),
        sequences=sequences,
        tokens=tokens,
        padded_tokens=int(counts.get(PADDED + TOKENS, 0)),
        model_flops=int(model_flops),
        model_flops_per_token=per_token(model_flops, units),
        recompute=ledger.recompute,
        hardware_flops_per_token=hardware_flops_per_token,
        flops_per_token_by_convention={
            name: per_token(by_convention[name], units)
            for name in shown_conventions(by_convention, convention)
        },
        entries=tuple(entries),
        gaps=ledger.gaps,
        findings=tuple(count_findings(ledger, convention, asked_convention)),
    )


def _longest_context(workload: Workload) -> int | None:
    """The cached tokens. In decode, the context counts the new token too."""
    cached = max((span.past for span in workload.spans), default=0)
    if workload.phase == "decode" and workload.spans:
        return cached + 1
    return cached or None
