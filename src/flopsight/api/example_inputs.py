"""From the example inputs that `flopsight.flops` is given to the call that a trace makes."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from flopsight.core.ledger import Ledger
from flopsight.core.measures import Counts
from flopsight.counting.source import Source
from flopsight.meter import batch_inputs, batches
from flopsight.meter.tally import BatchTally, CountingRecipe

if TYPE_CHECKING:
    from flopsight.counting.tracer.inputs import Call


class Arguments(NamedTuple):
    """What a model is called with."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def by_name(self, module: Any) -> batch_inputs.BatchParts:
        from flopsight.pytorch.wrappers import argument_names

        return batch_inputs.arguments_by_name(argument_names(module), self.args, self.kwargs)


def _call(arguments: Arguments, batch: batches.Batch) -> "Call":
    from flopsight.counting.tracer.inputs import Call

    elements = batch.rows * math.prod(batch.shape)
    return Call(
        arguments.args, arguments.kwargs, batch.rows, batch.width, batch.target_width, elements
    )


def exact_call(source: Source, inputs: Any) -> "Call":
    if isinstance(inputs, Mapping):
        arguments = Arguments((), dict(inputs))
    else:
        arguments = Arguments(inputs if isinstance(inputs, tuple) else (inputs,), {})
    return _call(arguments, batches.read(arguments.by_name(source.module), source.has_decoder))


def counts(source: Source, call: "Call", ledger: Ledger) -> Counts:
    """The measures of a call's own batch, with its padding and packing."""
    named = Arguments(call.args, call.kwargs).by_name(source.module)
    tally = BatchTally()
    tally.add(batches.read(named, source.has_decoder), None, None)
    tally.send()
    tally.arrived(wait=True)
    patch = source.model.patch if source.model else None
    return tally.counts(CountingRecipe(measures=frozenset(ledger.measures()), patch=patch))
