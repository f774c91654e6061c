"""The options that say what is done with a model, and the `Workload` that they describe."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from flopsight.api.options.declaration import parse_option
from flopsight.core import quantities
from flopsight.core.dtypes import dtype_name
from flopsight.core.errors import InputError, parse_choice
from flopsight.core.layout import RECOMPUTE_POLICIES
from flopsight.core.literals import Phase, Recompute
from flopsight.core.measures import Span
from flopsight.core.model import GROUPS
from flopsight.core.quantities import Quantity
from flopsight.core.workload import ALL_LINEAR, PHASES, RECOMPUTE_MODES, Workload

# Each length of a batch's sequences, with how many sequences in a row have it.
Lengths = list[tuple[int, int]]

_MAX_PACKED = 1_000_000


class WorkloadOptions(NamedTuple):
    """The `WorkloadKeywords`, parsed. Whether they fit together is checked by `workload`."""

    phase: Phase | None
    seq_len: int | None
    context: int | None
    target_len: int | None
    lengths: Lengths
    packed: bool
    recompute: Recompute | None
    lora_rank: int | None
    lora_targets: tuple[str, ...]
    frozen_layers: int | None
    mtp: bool
    all_logits: bool
    component_dtype: dict[str, str]

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> "WorkloadOptions":
        """Pick them out of a command's keywords."""
        phase, recompute = options.get("phase"), options.get("recompute")
        return cls(
            phase=parse_choice(phase, PHASES, "--phase") if phase else None,
            seq_len=parse_option(options, "seq_len", quantities.length),
            context=parse_option(options, "context", partial(quantities.length, zero=True)),
            target_len=parse_option(options, "target_len", quantities.length),
            lengths=_parse_lengths(options.get("lengths") or ()),
            packed=bool(options.get("packed")),
            recompute=_counted_recompute(recompute) if recompute else None,
            lora_rank=parse_option(options, "lora_rank", quantities.count),
            lora_targets=_split_words(options.get("lora_targets") or ()),
            frozen_layers=parse_option(
                options, "frozen_layers", partial(quantities.count, zero=True)
            ),
            mtp=bool(options.get("mtp")),
            all_logits=bool(options.get("all_logits")),
            component_dtype=_parse_component_dtypes(options.get("component_dtype") or {}),
        )

    def workload(self, is_encoder_decoder: bool, default_len: int | None, batch: int) -> Workload:
        """`batch` repeats the sequences. There are none if nothing gives a length."""
        workload = self._without_sequences()
        if self.target_len and not is_encoder_decoder:
            raise InputError("the model is not an encoder-decoder. Leave out --target-len.")
        if self.context and workload.phase == "train":
            raise InputError(
                "--context is the length of a KV cache, which training does not have. Use "
                "--seq-len, or --phase prefill or decode."
            )
        if self.packed and not self.lengths:
            raise InputError("--packed needs --lengths, the lengths of the packed sequences.")
        if workload.phase == "decode":
            return replace(workload, spans=self._decode_spans(is_encoder_decoder, batch))

        if self.lengths:
            sequences, rows = self.lengths, self._rows()
        elif seq_len := self.seq_len or default_len:
            sequences = rows = [(seq_len, 1)]
        else:
            return workload
        return replace(
            workload,
            spans=self._spans(sequences, is_encoder_decoder, batch),
            rows=self._spans(rows, is_encoder_decoder, batch),
        )

    def _without_sequences(self) -> Workload:
        phase = self.phase or "train"
        recompute = self.recompute or "none"
        if phase != "train" and (recompute != "none" or self.frozen_layers or self.lora_rank):
            raise InputError(
                f"{phase} has no backward pass. Leave out --recompute, --lora-rank and "
                "--frozen-layers, or use --phase train."
            )
        if self.lora_targets and self.lora_rank is None:
            raise InputError("--lora-targets needs --lora-rank. Give the adapters' rank.")
        return Workload(
            phase=phase,
            recompute=recompute,
            lora_rank=self.lora_rank or 0,
            lora_targets=self.lora_targets or (ALL_LINEAR,),
            frozen_layers=self.frozen_layers or 0,
            mtp=self.mtp,
            all_logits=self.all_logits,
            dtypes=self.component_dtype,
        )

    def _rows(self) -> Lengths:
        """The padded or packed rows that hold the sequences of --lengths."""
        longest = max(length for length, _ in self.lengths)
        if self.seq_len and longest > self.seq_len:
            raise InputError(f"--lengths has a sequence longer than --seq-len {self.seq_len}.")
        if self.packed:
            return _packed_rows(self.lengths, self.seq_len)
        return [(self.seq_len or longest, sum(repeats for _, repeats in self.lengths))]

    def _spans(self, lengths: Lengths, is_encoder_decoder: bool, batch: int) -> Counter[Span]:
        spans: Counter[Span] = Counter()
        for length, repeats in lengths:
            target_len = (self.target_len or length) if is_encoder_decoder else 0
            spans[Span(length, self.context or 0, target_len)] += repeats * batch
        return spans

    def _decode_spans(self, is_encoder_decoder: bool, batch: int) -> Counter[Span]:
        """One new token for each sequence. A context counts that token too."""
        seq_len, context, lengths = self.seq_len, self.context, self.lengths
        if context == 0:
            raise InputError("--context must be greater than zero, not 0.")
        if self.packed or self.target_len or (lengths and context):
            raise InputError(
                "decode takes --context, or --lengths for contexts of different lengths. It does "
                "not take --packed or --target-len."
            )
        source_len = 0
        if is_encoder_decoder:
            if not (seq_len and (context or lengths)):
                raise InputError(
                    "an encoder-decoder's decode needs --seq-len, the source's length, and "
                    "--context, the target's length so far."
                )
            source_len = seq_len
        elif seq_len and (lengths or context not in (None, seq_len)):
            raise InputError(
                "decode generates one token per sequence. Give --context without --seq-len."
            )
        if not lengths and (keys := context or seq_len):
            lengths = [(keys, 1)]
        spans: Counter[Span] = Counter()
        for length, repeats in lengths:
            spans[Span(1, length - 1, source_len)] += repeats * batch
        return spans


def _counted_recompute(given: str) -> Recompute:
    """How many FLOPs the other policies repeat depends on the job's own choice of modules."""
    policy = parse_choice(given, RECOMPUTE_POLICIES, "--recompute")
    return next((mode for mode in RECOMPUTE_MODES if mode == policy), "unknown")


def _packed_rows(lengths: Lengths, width: int | None) -> Lengths:
    """The rows that hold the sequences in their order; one row if no width is given."""
    if width is None:
        return [(sum(length * repeats for length, repeats in lengths), 1)]
    if sum(repeats for _, repeats in lengths) > _MAX_PACKED:
        raise InputError(f"--packed takes up to {_MAX_PACKED:,} sequences. Give one batch.")
    rows = room = 0
    for length, repeats in lengths:
        for _ in range(repeats):
            if length > room:
                rows += 1
                room = width
            room -= length
    return [(width, rows)]


def _split_words(given: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\s,;]+", given if isinstance(given, str) else " ".join(given)))


def _parse_lengths(given: Sequence[Quantity]) -> Lengths:
    """Each is like `700` or `4x1024`. A comma and a space is a separator."""
    text = given if isinstance(given, str) else " ".join(map(str, given))
    lengths = []
    for word in text.split():
        repeats, _, length = word.rstrip(",").lower().replace("×", "x").rpartition("x")
        if "," in length:
            raise InputError(
                f"--lengths: {word!r} could be one length or several. Separate lengths by spaces, "
                "and write each without a comma."
            )
        lengths.append(
            (quantities.length(length, "--lengths"), quantities.count(repeats or 1, "--lengths"))
        )
    return lengths


def _parse_component_dtypes(given: Mapping[str, str] | Sequence[str]) -> dict[str, str]:
    if not isinstance(given, Mapping):
        pairs = [word.partition("=") for word in _split_words(given)]
        if not all(sign for _, sign, _ in pairs):
            raise InputError("write --component-dtype like experts=fp8 attention_core=bf16.")
        given = {group: dtype for group, _, dtype in pairs}
    return {
        parse_choice(group, GROUPS, "--component-dtype"): dtype_name(dtype)
        for group, dtype in given.items()
    }
