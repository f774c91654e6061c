"""Timing the calls of a transformers model's `generate`.

Each forward pass begins with `prepare_inputs_for_generation`, which is never compiled. And
`generate` waits for the device after every pass, so the host's clock is the device's.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from threading import get_ident
from time import perf_counter
from typing import Any, NamedTuple

import torch

from flopsight.core.errors import InputError
from flopsight.meter.frameworks import peft
from flopsight.meter.hooks.generate_options import call_gaps, rows_per_source, setting
from flopsight.pytorch.patching import AfterHook, Patches


class Call(NamedTuple):
    """Each of `sequences` is prompt tokens, cached ones, decoded ones and an encoder's."""

    start: float
    prefilled: float
    end: float
    passes: int
    prefill_passes: int
    sequences: Counter[tuple[int, int, int, int]]
    rows_per_source: int
    gaps: tuple[str, ...]


@dataclass(kw_only=True)
class _Open:
    """`width` is that of the ids before the first new one. `rows` are the prompts' sizes.

    In an `inner_call`, the model drafts tokens for itself with fewer layers.
    """

    given: Mapping[str, Any]
    cached: int
    learned_prompt: peft.LearnedPrompt | None
    gaps: tuple[str, ...]
    inner_calls: int = 0
    thread: int = field(default_factory=get_ident)
    start: float = field(default_factory=perf_counter)
    prefilled: float | None = None
    passes: int = 0
    prefill_passes: int = 0
    width: int = 0
    rows: list[tuple[int, int, int]] = field(default_factory=list)


def _mask(given: Mapping[str, Any]) -> torch.Tensor | None:
    mask = given.get("attention_mask")
    return mask if isinstance(mask, torch.Tensor) and mask.ndim == 2 else None


class Listener:
    def __init__(self, patches: Patches, model: Any, on_call: Callable[[Call], None]) -> None:
        self._model, self._on_call = model, on_call
        self._call: _Open | None = None
        for name, before in (
            ("generate", self._begin),
            ("prepare_inputs_for_generation", self._pass),
        ):
            # Not the model's own attribute, which a copy of the model would take along.
            patches.listen(next(k for k in type(model).__mro__ if name in vars(k)), name, before)
        peft.on_prompted_pass(patches, self._pass)

    def _begin(self, args: Any, kwargs: Any) -> AfterHook:
        if not args or args[0] is not self._model:
            return None
        if self._call:
            if self._call.thread != get_ident():
                raise InputError("it overlaps a call in another thread.")
            self._call.inner_calls += 1
            return self._inner_call_ends
        ids = next((each for each in (*args[1:2], kwargs.get("inputs")) if each is not None), None)
        cache = kwargs.get("past_key_values", kwargs.get("cache"))
        cached = int(cache.get_seq_length()) if hasattr(cache, "get_seq_length") else 0
        prompt = peft.learned_prompt(self._model)
        if prompt and prompt.is_prefix and self._model.config.is_encoder_decoder:
            raise InputError("prefix tuning of an encoder-decoder cannot be counted.")
        self._call = _Open(
            given={"input_ids": ids, **kwargs},
            cached=max(0, cached - prompt.tokens) if prompt else cached,
            learned_prompt=prompt,
            gaps=call_gaps(self._model, kwargs),
        )
        return self._end

    def _inner_call_ends(self, _: Any) -> None:
        if self._call:
            self._call.inner_calls -= 1

    def _pass(self, args: Any, kwargs: Any) -> None:
        """Prefill may take several passes, and an assisted one holds guesses after the prompt."""
        call = self._call
        if call is None or call.inner_calls or call.thread != get_ident():
            return
        if args[0] is not (call.learned_prompt.wrapper if call.learned_prompt else self._model):
            return
        ids = args[1] if len(args) > 1 else kwargs["input_ids"]
        call.passes += 1
        if call.passes == 1:
            self._prompt(call, ids, kwargs)
            self._add_learned_prompt(call)
        if call.prefilled is None and (call.passes == 1 or ids.shape[1] <= call.width):
            call.prefill_passes += 1
        elif call.prefilled is None:
            call.prefilled = perf_counter()

    def _prompt(self, call: _Open, ids: Any, passed: Mapping[str, Any]) -> None:
        given, rows = call.given, len(ids)
        if self._model.config.is_encoder_decoder:
            own, mask = given.get("decoder_input_ids"), _mask(passed)
            call.width = 1 if own is None else min(ids.shape[1], own.shape[1] + 1)
            width = passed["encoder_outputs"][0].shape[1]
            sources = [width] * rows if mask is None else mask.sum(1).tolist()
            call.rows = [(call.width, 0, int(source)) for source in sources]
            return
        own, vectors = given.get("input_ids"), given.get("inputs_embeds")
        call.width = ids.shape[1] if own is None else own.shape[1]
        length = call.width if vectors is None else vectors.shape[1]
        if (mask := _mask(given)) is None and (mask := _mask(passed)) is not None:
            # One that transformers has made from the ids of padding.
            mask = mask[:, :length] if mask.shape[1] >= length > call.cached else None
        if mask is None:
            call.rows = [(length - call.cached * (length > call.cached), call.cached, 0)] * rows
            return
        parts = torch.stack([mask[:, call.cached :].sum(1), mask[:, : call.cached].sum(1)], 1)
        real = parts.repeat_interleave(rows // len(mask), 0).tolist()
        call.rows = [(max(1, int(new)), int(past), 0) for new, past in real]

    def _add_learned_prompt(self, call: _Open) -> None:
        """An encoder's output has the virtual tokens already."""
        prompt = call.learned_prompt
        if prompt is None or self._model.config.is_encoder_decoder:
            return
        if prompt.is_prefix or call.cached:
            call.rows = [(new, past + prompt.tokens, 0) for new, past, _ in call.rows]
        else:
            call.rows = [(new + prompt.tokens, past, 0) for new, past, _ in call.rows]

    def _end(self, result: Any) -> None:
        call, self._call, end = self._call, None, perf_counter()
        if result is None or call is None:
            return
        if not call.passes:
            raise InputError(
                "its passes did not go through the prepare_inputs_for_generation of its class."
            )
        sequences = getattr(result, "sequences", result)
        decodes = call.passes - call.prefill_passes
        # Whisper returns the new ids without the prompt.
        new_ids = sequences[:, min(call.width, max(0, sequences.shape[1] - decodes - 1)) :]
        decoded = decoded_tokens(self._model, call.given, new_ids, len(call.rows), decodes)
        rows = zip(call.rows, decoded, strict=True)
        sizes = Counter((new, past, n, source) for (new, past, source), n in rows)
        passes = call.passes, call.prefill_passes
        copies = rows_per_source(self._model, call.given)
        self._on_call(
            Call(call.start, call.prefilled or end, end, *passes, sizes, copies, call.gaps)
        )


def decoded_tokens(
    model: Any, options: Mapping[str, Any], new_ids: Any, rows: int, decode_passes: int
) -> list[int]:
    """For each row of a `generate`, how many decode passes it needed.

    The first of its `new_ids` is prefill's, and what follows its end is padding.
    """
    option = partial(setting, model, options)
    if (option("num_beams") or 1) > 1 or len(new_ids) != rows:
        return [decode_passes] * rows
    new, ends, padding = new_ids.cpu(), option("eos_token_id"), option("pad_token_id")
    lengths = torch.full((len(new),), new.shape[1] - 1, device="cpu")
    if (option("stop_strings") or option("stopping_criteria")) and padding is not None:
        lengths -= (new == int(padding)).flip(1).cumprod(1).sum(1)
    if ends is not None:
        unfinished = torch.isin(new, torch.as_tensor(ends).cpu()).cumsum(1) == 0
        lengths = torch.minimum(lengths, unfinished.sum(1))
    found: list[int] = lengths.clamp(min=0).tolist()
    return found
