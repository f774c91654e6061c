"""The calls inside one `generate`: a prefill, and then one decode pass for each new token."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from flopsight.core.measures import Span
from flopsight.meter.live import inputs
from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.tokens import CallTokens
from flopsight.pytorch.generation import decoded_tokens


@dataclass(kw_only=True)
class Generation:
    """A running `generate` of a transformers model. `options` are its keywords."""

    model: Any
    options: Mapping[str, Any]
    started: float
    in_training_step: bool | None
    calls: list[ModelCall] = field(default_factory=list)
    prompt_mask: Any = None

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
        is_plain_decode = (
            batch is not None
            and batch.width
            and not self.model.config.is_encoder_decoder
            and all(call.kind.decodes and call.kind.model is prefill.kind.model for call in decodes)
            and sequences.shape[1] > len(decodes)
        )
        if batch is None or not batch.width or not is_plain_decode:
            return
        prompts = [batch.width] * batch.rows
        if inputs.is_plain(self.prompt_mask) and self.prompt_mask.ndim == 2:
            prompts = (self.prompt_mask != 0).sum(1).tolist()
        new_ids = sequences[:, -len(decodes) - 1 :]
        decoded = decoded_tokens(self.model, self.options, new_ids, len(prompts), len(decodes))
        rows = Counter(zip(prompts, decoded, strict=True))
        for index, call in enumerate(decodes):
            spans: Counter[Span] = Counter()
            for (prompt, passes), count in rows.items():
                if index < passes:
                    spans[Span(1, prompt + index)] += count
            call.tokens = CallTokens(
                rows=len(prompts), width=1, cached=batch.width + index, spans=spans
            )
