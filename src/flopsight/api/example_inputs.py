"""The example inputs of `flopsight.flops`, as a call to trace and a batch to count."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from flopsight.core.ledger import Ledger
from flopsight.core.measures import Counts
from flopsight.counting.source import CountableModel
from flopsight.meter import batch_inputs, batches
from flopsight.meter.tally import BatchTally, CountingRecipe

if TYPE_CHECKING:
    from flopsight.counting.tracer.inputs import ExampleCall


def traced_call(source: CountableModel, inputs: Any) -> "ExampleCall":
    """The call of the module with `inputs`: a tensor, a tuple, or a mapping of keywords."""
    from flopsight.counting.tracer.inputs import ExampleCall

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    if isinstance(inputs, Mapping):
        kwargs = dict(inputs)
    elif isinstance(inputs, tuple):
        args = inputs
    else:
        args = (inputs,)
    batch = _read_batch(source, args, kwargs)
    elements = batch.rows * math.prod(batch.shape)
    return ExampleCall(args, kwargs, batch.rows, batch.width, batch.target_width, elements)


def batch_counts(source: CountableModel, call: "ExampleCall", ledger: Ledger) -> Counts:
    """The measures of a call's own batch, with its padding and packing."""
    tally = BatchTally()
    tally.add(_read_batch(source, call.args, call.kwargs), None, None)
    tally.send()
    tally.arrived(wait=True)
    patch = source.model.patch if source.model else None
    return tally.counts(CountingRecipe(measures=frozenset(ledger.measures()), patch=patch))


def _read_batch(
    source: CountableModel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> batches.Batch:
    from flopsight.pytorch.wrappers import argument_names

    module: Any = source.module
    by_name = batch_inputs.arguments_by_name(argument_names(module), args, kwargs)
    return batches.read(by_name, source.has_decoder)
