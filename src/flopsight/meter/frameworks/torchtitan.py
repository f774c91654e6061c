"""torchtitan: the batches of its decoders, and the head that its chunked loss calls.

Its layout is read from its device meshes, as any job's is.
"""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

from flopsight.meter.frameworks.hidden_states import HiddenStates
from flopsight.meter.frameworks.versions import not_understood

# Made from the positions. Their sizes change with each batch, and `positions` has it all.
_DERIVED_ARGUMENTS = ("attention_masks", "attention_metadata")
_KNOWN_ARGUMENTS = {
    *_DERIVED_ARGUMENTS,
    *("self", "tokens", "positions", "padding_mask", "aux_loss_denominators"),
}


def is_decoder(module: object) -> bool:
    return _base_decoder(type(module)) is not None


def _base_decoder(kind: type) -> Any:
    for base in kind.__mro__:
        if base.__name__ == "Decoder" and base.__module__.startswith("torchtitan."):
            return base
    return None


@cache
def _unknown_arguments(kind: type) -> frozenset[str]:
    """The arguments of the installed `Decoder.forward` that flopsight does not know."""
    return frozenset(inspect.signature(_base_decoder(kind).forward).parameters) - _KNOWN_ARGUMENTS


def _refuse_unknown_masks(module: Any, batch: Mapping[str, Any], tokens: Any) -> None:
    """A new argument with a value for each token may say which of them are padding."""
    rows_and_length = tokens.shape[:-1] if tokens.is_floating_point() else tokens.shape
    for name in _unknown_arguments(type(module)):  # type: ignore[arg-type]
        if getattr(batch.get(name), "shape", None) == rows_and_length:
            raise not_understood("torchtitan", f"the decoder's argument `{name}`")


def is_chunked_head(decoder: Any, module: object) -> bool:
    """The chunked loss calls the decoder's head itself, on one part of the tokens at a time."""
    if not is_decoder(decoder):
        return False
    return bool(getattr(decoder, "_skip_lm_head", False)) and decoder.lm_head is module


def batch_arguments(module: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a decoder, under the names that others use.

    `tokens` is a row of ids, or on a later pipeline stage their hidden states. With sequence
    parallelism those are a part of the row, while `positions` are always all of it.
    """
    batch = {name: value for name, value in arguments.items() if name not in _DERIVED_ARGUMENTS}
    tokens = batch.pop("tokens" if "tokens" in batch else next(iter(batch)))
    if isinstance(tokens, tuple):
        # With multi-token prediction, shifted copies of the row follow it.
        tokens = tokens[0]
        batch.pop("mtp_input_valid_masks", None)
    _refuse_unknown_masks(module, batch, tokens)
    positions = batch.get("positions")
    if "padding_mask" in batch:
        batch["is_padding"] = batch.pop("padding_mask")
    if not tokens.is_floating_point():
        return {"input_ids": tokens, **batch}
    *rows, length, width = tokens.shape
    if positions is not None:
        length = positions.shape[-1]
    return {"inputs_embeds": HiddenStates((rows[0] if rows else 1, length, width)), **batch}
