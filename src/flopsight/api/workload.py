"""From the workload options, as typed, to a Workload."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flopsight.api.options.shared import WorkloadKeywords
from flopsight.core import quantities
from flopsight.core.dtypes import dtype_name
from flopsight.core.errors import InputError, choice
from flopsight.core.measures import Span
from flopsight.core.model import GROUPS
from flopsight.core.quantities import Quantity
from flopsight.core.workload import ALL_LINEAR, PHASES, RECOMPUTE, Workload

_MAX_PACKED = 1_000_000


@dataclass(frozen=True, kw_only=True)
class WorkloadOptions:
    phase: str | None = None
    seq_len: Quantity | None = None
    context: Quantity | None = None
    target_len: Quantity | None = None
    lengths: Sequence[Quantity] | None = None
    packed: bool = False
    recompute: str | None = None
    lora_rank: Quantity | None = None
    lora_targets: str | Sequence[str] | None = None
    frozen_layers: Quantity | None = None
    mtp: bool = False
    all_logits: bool = False
    component_dtype: Mapping[str, str] | Sequence[str] | None = None

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> "WorkloadOptions":
        """Those of a command's `options` that describe the workload."""
        return cls(
            **{name: options[name] for name in WorkloadKeywords.__annotations__ if name in options}
        )

    def unsized(self) -> Workload:
        """Everything but the sequences."""
        phase = choice(self.phase or "train", PHASES, "--phase")
        recompute = choice(self.recompute or "none", RECOMPUTE, "--recompute")
        if phase != "train" and (recompute != "none" or self.frozen_layers or self.lora_rank):
            raise InputError(
                f"{phase} has no backward pass. Leave out --recompute, --lora-rank and "
                "--frozen-layers, or use --phase train."
            )
        if self.lora_targets and self.lora_rank is None:
            raise InputError("--lora-targets needs --lora-rank. Give the adapters' rank.")
        rank = 0 if self.lora_rank is None else quantities.count(self.lora_rank, "--lora-rank")
        return Workload(
            phase=phase,
            recompute=recompute,
            lora_rank=rank,
            lora_targets=tuple(_words(self.lora_targets or ALL_LINEAR)),
            frozen_layers=quantities.count(self.frozen_layers or 0, "--frozen-layers", zero=True),
            mtp=self.mtp,
            all_logits=self.all_logits,
            dtypes=_dtypes(self.component_dtype or {}),
        )

    def workload(self, has_decoder: bool, usual_len: int | None = None, batch: int = 1) -> Workload:
        """`batch` repeats the sequences. There are none if nothing gives a length."""
        workload = self.unsized()
        seq_len = _length(self.seq_len, "--seq-len")
        target = _length(self.target_len, "--target-len")
        context = _length(self.context, "--context", zero=workload.phase != "decode")
        if target and not has_decoder:
            raise InputError("the model is no encoder-decoder. Leave out --target-len.")
        if context and workload.phase == "train":
            raise InputError(
                "--context is a cache, which training has none of. Use --seq-len, or --phase "
                "prefill or decode."
            )
        if self.packed and not self.lengths:
            raise InputError("--packed needs --lengths, the sequences in the packs.")

        lengths = _lengths(self.lengths or ())
        if workload.phase == "decode":
            spans = self._decode(lengths, seq_len, context, has_decoder, batch)
            return replace(workload, spans=spans)
        seq_len = seq_len or (None if lengths else usual_len)
        if not (lengths or seq_len):
            return workload
        if seq_len and lengths and max(n for n, _ in lengths) > seq_len:
            raise InputError(f"--lengths has a sequence longer than --seq-len {seq_len}.")

        def repeated(sizes: list[tuple[int, int]]) -> Counter[Span]:
            spans: Counter[Span] = Counter()
            for new, n in sizes:
                spans[Span(new, context or 0, target or new * has_decoder)] += n * batch
            return spans

        lengths = lengths or [(seq_len or 0, 1)]
        if self.packed:
            rows = _packs(lengths, seq_len)
        else:
            rows = [(seq_len or max(n for n, _ in lengths), sum(times for _, times in lengths))]
        return replace(workload, spans=repeated(lengths), rows=repeated(rows))

    def _decode(
        self,
        lengths: list[tuple[int, int]],
        seq_len: int | None,
        context: int | None,
        has_decoder: bool,
        batch: int,
    ) -> Counter[Span]:
        """One new token for each sequence. A context counts that token too."""
        if self.packed or self.target_len or (lengths and context):
            raise InputError(
                "decode takes --context, or --lengths for unlike contexts, and neither --packed "
                "nor --target-len."
            )
        if has_decoder and not (seq_len and (context or lengths)):
            raise InputError(
                "an encoder-decoder's decode needs --seq-len, the source's length, and --context, "
                "the target's so far."
            )
        if not has_decoder and seq_len and (lengths or (context or seq_len) != seq_len):
            raise InputError("decode makes one token a sequence. Give --context without --seq-len.")
        keys = context or seq_len
        spans: Counter[Span] = Counter()
        for length, n in lengths or ([(keys, 1)] if keys else []):
            spans[Span(1, length - 1, (seq_len or 0) * has_decoder)] += n * batch
        return spans


def _length(value: Quantity | None, what: str, *, zero: bool = False) -> int | None:
    return None if value is None else quantities.length(value, what, zero=zero)


def _words(given: str | Sequence[str]) -> list[str]:
    return re.findall(r"[^\s,;]+", given if isinstance(given, str) else " ".join(given))


def _lengths(given: Sequence[Quantity]) -> list[tuple[int, int]]:
    """Each length with its repeats: `700` or `4x1024`. A comma and a space is a separator."""
    items = [given] if isinstance(given, str) else given
    lengths = []
    for item in (word for each in items for word in str(each).split()):
        times, _, length = item.rstrip(",").lower().replace("×", "x").rpartition("x")
        if "," in length:
            raise InputError(
                f"--lengths: {item!r} could be one length or several. Separate lengths by spaces, "
                "and write each without a comma."
            )
        lengths.append(
            (quantities.length(length, "--lengths"), quantities.count(times or 1, "--lengths"))
        )
    return lengths


def _packs(lengths: list[tuple[int, int]], width: int | None) -> list[tuple[int, int]]:
    """The rows that hold the sequences in their order; one row if no width is given."""
    if width is None:
        return [(sum(length * n for length, n in lengths), 1)]
    if sum(n for _, n in lengths) > _MAX_PACKED:
        raise InputError(f"--packed takes up to {_MAX_PACKED:,} sequences. Give one batch.")
    rows = room = 0
    for length in (length for length, n in lengths for _ in range(n)):
        if length > room:
            rows, room = rows + 1, width
        room -= length
    return [(width, rows)]


def _dtypes(given: Mapping[str, str] | Sequence[str]) -> dict[str, str]:
    if not isinstance(given, Mapping):
        pairs = [word.partition("=") for word in _words(given)]
        if not all(sign for _, sign, _ in pairs):
            raise InputError("write --component-dtype like experts=fp8 attention_core=bf16.")
        given = {group: dtype for group, _, dtype in pairs}
    return {
        choice(group, GROUPS, "--component-dtype"): dtype_name(dtype)
        for group, dtype in given.items()
    }
