"""Tracing a model on an image, a video or a sound of a given size."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from flopsight.core.errors import InputError
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger, Rate, Term, apply_rates
from flopsight.core.measures import ELEMENTS, SEQUENCES
from flopsight.core.media import Media
from flopsight.core.workload import Workload
from flopsight.counting.media import is_diffusers, tower_gaps
from flopsight.counting.tracer import towers, trace
from flopsight.counting.tracer.inputs import ExampleCall
from flopsight.counting.tracer.media import audio, denoisers, tower_inputs, vision
from flopsight.counting.tracer.media.sample import PASS_AN_EXAMPLE, MediaSample, in_dtype_of
from flopsight.pytorch.wrappers import find_transformers_model, unwrap

_ONE_CALL = {SEQUENCES: 1, ELEMENTS: 1}


def count_media(
    given: nn.Module | Mapping[str, Any], name: str, workload: Workload, media: Media
) -> tuple[Ledger, MediaSample]:
    """The FLOPs of one sample, or of the tower's work for one sequence, as rates per sequence."""
    samples: list[MediaSample] = []
    is_dual_encoder = False

    def make_call(module: nn.Module) -> ExampleCall:
        nonlocal is_dual_encoder
        is_dual_encoder = towers.is_dual_encoder(module)
        samples.append(_sample_for(module, media, name))
        return in_dtype_of(module, samples[-1].call)

    with _model_factory(given, name) as make_model:
        ledger, _ = trace.ModelTracer(make_model, name, workload).trace(make_call)
    (sample,) = samples
    if isinstance(sample.call.entry, tower_inputs.TowerRun):
        sample = _with_tower_tokens(sample, sample.call.entry.tokens * sample.repeats, workload)
    terms = [_per_sequence(term, sample.repeats) for term in ledger.terms]
    if is_dual_encoder:
        terms = [_against_batch(term, sum(workload.spans.values()) or 1) for term in terms]
    # The trace was at the very size that is asked for.
    findings = [finding for finding in ledger.findings if finding.code != Code.COUNTED_AT_ONE_SIZE]
    return replace(ledger, terms=tuple(terms), findings=(*findings, sample.finding)), sample


def _model_factory(given: Any, name: str) -> AbstractContextManager[trace.ModelFactory]:
    if isinstance(given, nn.Module):
        return trace.clone_factory(given, name)
    if is_diffusers(given):
        construct = partial(denoisers.build_denoiser, given, name)
        return nullcontext(partial(trace.build_in_graph, construct))
    return trace.config_factory(given, name)


def _sample_for(module: nn.Module, media: Media, name: str) -> MediaSample:
    if denoisers.denoiser_class(unwrap(module)):
        return denoisers.denoiser_sample(unwrap(module), media, name)
    model: Any = find_transformers_model(module)
    if model is not None:
        if model.main_input_name in audio.AUDIO_INPUTS:
            return audio.audio_sample(model, media, name)
        if str(model.main_input_name).startswith("pixel_values") or towers.is_dual_encoder(model):
            return vision.vision_sample(model, media, name)
        if towers.text_model_paths(module):
            return tower_inputs.tower_sample(module, media, name)
        if _takes_only_text(model):
            media.allow_only(f"{name} takes only text")
    raise InputError(f"the inputs of {name} cannot be made from a size. {PASS_AN_EXAMPLE}")


def _takes_only_text(model: Any) -> bool:
    modalities = getattr(model, "input_modalities", "text")
    return modalities in ("text", ("text",)) and not tower_gaps(vars(model.config))


def _with_tower_tokens(sample: MediaSample, tokens: int, workload: Workload) -> MediaSample:
    """The sample with the number of tokens that its tower makes, which are in the sequence."""
    shortest = min(span.new for span in workload.spans)
    if tokens > shortest:
        raise InputError(
            f"the tower makes {tokens:,} tokens, which do not fit in a sequence of {shortest:,}. "
            "Give a --seq-len that includes them."
        )
    message = f"{sample.finding.message}, as {tokens:,} of its tokens."
    if workload.lora_rank or workload.frozen_layers:
        message += " The tower and its projector are frozen, and have no adapters."
    return replace(
        sample,
        media=replace(sample.media, tokens=tokens),
        finding=replace(sample.finding, message=message),
    )


def _per_sequence(term: Term, repeats: int) -> Term:
    def per_sequence(rate: Rate) -> Rate:
        return Rate(SEQUENCES, int(apply_rates([rate], _ONE_CALL) or 0) * repeats)

    unmasked = term.unmasked and per_sequence(term.unmasked)
    return replace(term, rate=per_sequence(term.rate), unmasked=unmasked)


def _against_batch(term: Term, batch: int) -> Term:
    """Scale a dual encoder's last matmul, which compares a text with every image of the batch."""
    if term.component not in ("mm", "bmm"):
        return term
    return replace(term, component="similarity", rate=Rate(SEQUENCES, term.rate.flops * batch))
