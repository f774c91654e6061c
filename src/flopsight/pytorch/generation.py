"""Hearing the calls of a transformers model's `generate`.

Each forward pass begins with `prepare_inputs_for_generation`, which is never compiled. And
`generate` waits for the device after every pass, so the host's clock is the device's.
"""

from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch

from flopsight.pytorch.patching import After, Patches


class Call(NamedTuple):
    """Each of `sequences` is prompt tokens, cached ones, decoded ones and an encoder's."""

    start: float
    prefilled: float
    end: float
    passes: int
    sequences: Counter[tuple[int, int, int, int]]


class Listener:
    def __init__(self, patches: Patches, model: Any, on_call: Callable[[Call], None]) -> None:
        self._model, self._on_call = model, on_call
        self._times: list[float] | None = None
        self._rows: list[tuple[int, int, int]] = []
        self._passes = self._width = 0
        for name, before in (
            ("generate", self._begin),
            ("prepare_inputs_for_generation", self._pass),
        ):
            # Not the model's own attribute, which a copy of the model would take along.
            patches.listen(next(k for k in type(model).__mro__ if name in vars(k)), name, before)

    def _begin(self, args: Any, kwargs: Any) -> After:
        if not args or args[0] is not self._model or self._times is not None:
            return None
        self._times, self._passes = [perf_counter()], 0
        return lambda result: self._end(result, kwargs)

    def _pass(self, args: Any, kwargs: Any) -> After:
        if self._times is None or args[0] is not self._model:
            return None
        self._passes += 1
        if self._passes == 2:
            self._times.append(perf_counter())
        return (lambda made: self._prompt(made, args, kwargs)) if self._passes == 1 else None

    def _prompt(self, made: Any, args: Any, kwargs: Any) -> None:
        if made is None:
            return
        names = ("decoder_input_ids", "input_ids", "inputs_embeds")
        rows, new = next(made[name] for name in names if made.get(name) is not None).shape[:2]
        self._width = (args[1] if len(args) > 1 else kwargs["input_ids"]).shape[1]
        mask = kwargs.get("attention_mask")
        mask = mask if isinstance(mask, torch.Tensor) and mask.ndim == 2 else None
        if self._model.config.is_encoder_decoder:
            width = kwargs["encoder_outputs"][0].shape[1]
            sources = [width] * rows if mask is None else mask.sum(1).tolist()
            self._rows = [(new, 0, int(source)) for source in sources]
        elif mask is None:
            self._rows = [(new, max(0, self._width - new), 0)] * rows
        else:
            real = torch.stack([mask[:, -new:].sum(1), mask[:, :-new].sum(1)], 1).tolist()
            self._rows = [(max(1, int(own)), int(past), 0) for own, past in real]

    def _end(self, result: Any, kwargs: Any) -> None:
        times, self._times, end = self._times, None, perf_counter()
        if result is None or not (times and self._passes):
            return
        made = self._decoded(getattr(result, "sequences", result), kwargs)
        rows = zip(self._rows, made, strict=True)
        sequences = Counter((new, past, n, source) for (new, past, source), n in rows)
        self._on_call(Call(times[0], [*times, end][1], end, self._passes, sequences))

    def _decoded(self, ids: Any, kwargs: Any) -> list[int]:
        """The first new token is prefill's, and what follows a row's end is padding."""
        configs = (kwargs.get("generation_config"), self._model.generation_config)

        def setting(name: str) -> Any:
            given = (kwargs.get(name), *(getattr(config, name, None) for config in configs))
            return next((each for each in given if each is not None), None)

        if (setting("num_beams") or 1) > 1 or len(ids) != len(self._rows):
            return [self._passes - 1] * len(self._rows)
        new, ends = ids[:, self._width :].cpu(), setting("eos_token_id")
        if ends is None:
            return [new.shape[1] - 1] * len(new)
        unfinished = torch.isin(new, torch.as_tensor(ends).cpu()).cumsum(1) == 0
        lengths: list[int] = unfinished.sum(1).clamp(max=new.shape[1] - 1).tolist()
        return lengths
