"""The calls inside one `generate`: a prefill, and then one pass for each new token."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from flopsight.core.measures import Span
from flopsight.meter.hooks.generate import decoded_tokens
from flopsight.meter.live import inputs
from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.tokens import CallTokens
from flopsight.pytorch.patching import AfterHook, reads_unrecorded


@dataclass(kw_only=True)
class Generation:
    """A running `generate` of a transformers model. `options` are its keywords.

    `prefill` has the first call of the model and of its encoder, if these are to be observed.
    """

    model: Any
    options: Mapping[str, Any]
    started: float
    in_training_step: bool | None
    calls: list[ModelCall] = field(default_factory=list)
    prompt_mask: Any = None
    prefill: list[ModelCall] | None = None
    inner_calls: int = 0

    def add(self, call: ModelCall, arguments: Mapping[str, Any]) -> None:
        call.generates, call.in_training_step = True, self.in_training_step
        if not self.calls:
            self.prompt_mask = arguments.get("attention_mask")
        self.calls.append(call)

    def inner_call_begins(self) -> AfterHook:
        """An assistant guesses in a `generate` of its own. It may be this model, cut short."""
        self.inner_calls += 1
        return self._inner_call_ends

    def _inner_call_ends(self, _: Any) -> None:
        self.inner_calls -= 1

    def takes_as_prefill(self, call: ModelCall) -> bool:
        """The prefill ends with the first call of the whole model."""
        model = call.kind.model
        if self.prefill is None or model is None or model.owner.module() is not self.model:
            return False
        if self.inner_calls or any(each.kind.model is model.owner for each in self.prefill):
            return False
        if model is not model.owner and not model.owner.has_decoder:
            return False  # A tower's work is a gap.
        self.prefill.append(call)
        return True

    @reads_unrecorded
    def finish(self, result: Any, ended: float) -> None:
        for call in self.calls:
            call.started, call.ended = self.started, ended
        sequences = getattr(result, "sequences", result)
        if len(self.calls) > 1 and inputs.is_plain(sequences) and sequences.ndim == 2:
            self.calls[-1].data_sample = inputs.data_sample({"input_ids": sequences})
            self._set_decode_tokens(sequences)

    def _set_decode_tokens(self, sequences: torch.Tensor) -> None:
        """Padding before a prompt is no work, and nor is a row that has already ended."""
        prefill, *decodes = self.calls
        batch = prefill.batch
        if batch is None or not batch.width or self.model.config.is_encoder_decoder:
            return
        if sequences.shape[1] <= len(decodes):
            return
        if any(call.kind.model is not prefill.kind.model for call in decodes):
            return
        has_cache = all(call.kind.decodes for call in decodes)
        widths = [call.batch.width if call.batch else None for call in self.calls]
        if not has_cache and widths != list(range(batch.width, batch.width + len(widths))):
            return

        prompts = [batch.width] * batch.rows
        if inputs.is_plain(self.prompt_mask) and self.prompt_mask.ndim == 2:
            prompts = (self.prompt_mask != 0).sum(1).tolist()
        new_ids = sequences[:, -len(decodes) - 1 :]
        decoded = decoded_tokens(self.model, self.options, new_ids, len(prompts), len(decodes))
        rows = Counter(zip(prompts, decoded, strict=True))
        for index, call in enumerate(decodes):
            if has_cache:
                tokens = CallTokens(rows=len(prompts), width=1, cached=batch.width + index)
            else:
                tokens = CallTokens(rows=len(prompts), width=batch.width + index + 1)
            for (prompt, passes), count in rows.items():
                span = Span(1, prompt + index) if has_cache else Span(prompt + index + 1)
                if index < passes:
                    tokens.spans[span] += count
                else:
                    tokens.ended_spans[span] += count
            call.tokens = tokens
