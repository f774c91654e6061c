"""Finding the id that pads a batch, where the model makes its own mask, as by `ids == 0`.

Its arguments then show no padding, but the masks of its attention do. An id is the padding if
hiding it would leave exactly the pairs that they allow.
"""

from flopsight.core.measures import CAUSAL, FULL
from flopsight.meter.batches import between_padding
from flopsight.meter.live import masks
from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.padded_queries import leave_out_padded_queries, pairs_with_all_real_keys
from flopsight.meter.live.tokens import CallTokens, call_tokens
from flopsight.pytorch.patching import reads_unrecorded

# A model whose masks no id has explained so many times has masks of another sort.
_MOST_TRIES = 4


@reads_unrecorded
def find_padding_id(call: ModelCall) -> None:
    """From an observed call whose masks have reached the host.

    If it finds one, the model keeps it, and this call's batch gets its lengths.
    """
    model, batch, ids = call.kind.model, call.batch, call.data_sample
    if not (model and batch and call.observation) or batch.lengths is not None or ids is None:
        return
    if ids.shape != (batch.rows, batch.width) or model.tries_for_padding_id >= _MOST_TRIES:
        return
    allowed_pairs = _pairs_with_some_hidden(call, call_tokens(batch, None))
    if not allowed_pairs:
        return
    if model.padding_id is None:
        model.tries_for_padding_id += 1
    ids = ids.cpu()
    for padding_id in {*ids[:, -1].tolist(), *ids[:, 0].tolist()}:
        padded = batch._replace(lengths=between_padding(ids, padding_id).sum(1).tolist())
        tokens = call_tokens(padded, None)
        if not allowed_pairs.isdisjoint(_pairs_if_keys_are_hidden(tokens)):
            model.padding_id, call.batch = padding_id, padded
            leave_out_padded_queries(call.observation, tokens)
            return


def _pairs_with_some_hidden(call: ModelCall, full_rows: CallTokens) -> set[int]:
    """The pairs that each mask of self-attention allows, if a plain or a local one would not.

    Empty if some attention over as many positions has no mask: it may be another input's.
    """
    assert call.observation is not None
    pairs = set()
    for forward in call.observation.forward:
        allowed = forward.allowed
        if not forward.queries == forward.keys == full_rows.width:
            continue
        if allowed is None and not forward.matmul.is_causal:
            return set()
        is_by_row = allowed and allowed.matrices == full_rows.rows
        if allowed and is_by_row and not masks.measure_by_values(allowed, full_rows, None):
            pairs.add(allowed.values[0])
    return pairs


def _pairs_if_keys_are_hidden(tokens: CallTokens) -> set[float]:
    """Under a full or a causal mask, whether or not the padded queries are hidden too."""
    of_padded_queries = pairs_with_all_real_keys(tokens)
    real = {tokens.count(FULL), tokens.count(CAUSAL)}
    return real | {pairs + of_padded_queries for pairs in real}
