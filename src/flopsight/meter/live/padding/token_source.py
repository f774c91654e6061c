"""Finding the lengths of a batch's own tokens, where no argument is named as their mask."""

from flopsight.meter.batch_inputs import MASKS
from flopsight.meter.batches import Batch
from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.padding.length_rules import find_rule, marks_a_context
from flopsight.meter.live.padding.masked_keys import masked_attention
from flopsight.meter.live.padding.sources import RowLengths


def find_token_source(call: ModelCall) -> bool:
    """From an observed call whose masks have reached the host.

    If it finds one, the model keeps it, and this call's batch gets its lengths. Returns whether
    it is the model's first.
    """
    batch, observation, model = call.batch, call.observation, call.kind.model
    if not (model and observation and batch and batch.width) or batch.target_width:
        return False
    if observation.argument_copies is None:
        return False
    names = call.kind.argument_names
    has_own_mask = batch.lengths is not None and not set(MASKS).isdisjoint(names)
    if has_own_mask or batch.positions is not None or set(batch.lengths or ()) - {batch.width}:
        return False
    memory = model.padding[names]
    for keys in masked_attention(observation):
        if not keys.has_padding:
            if keys.is_full and {keys.rows, keys.width} == {batch.rows, batch.width}:
                break  # The tokens have no padding. Any that a later mask shows is another text's.
            continue
        if memory.key_origins.get(keys.site, "batch") != "batch":
            continue
        possible = observation.possible_lengths.items()
        along_tokens = {source: rows for source, rows in possible if _is_along(rows, batch)}
        rule = find_rule(keys.lengths, keys.width, along_tokens, keys.leeway)
        if rule and not (rule.is_scaled or marks_a_context(rule, observation.possible_lengths)):
            source = rule.sources[0]
            is_first = memory.token_source is None
            memory.set_token_source(source)
            call.source_lengths = {**call.source_lengths, source: along_tokens[source]}
            call.batch = memory.with_token_lengths(batch, call.source_lengths)
            return is_first
    return False


def _is_along(rows: RowLengths, batch: Batch) -> bool:
    """Whether they could be the lengths of the batch's ids, which may have their length first."""
    shapes = (batch.rows, batch.width or 0), (batch.width, batch.rows)
    return any(
        len(rows.lengths) == count and rows.width in (0, width) and min(rows.lengths) <= width
        for count, width in shapes
    )
