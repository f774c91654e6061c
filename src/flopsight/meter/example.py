"""From a batch, or example inputs, to the call that a trace makes."""

import math
from collections.abc import Mapping
from inspect import signature
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from flopsight.core.ledger import Ledger
from flopsight.core.measures import Counts, Span
from flopsight.core.workload import Workload
from flopsight.meter import batches, parts
from flopsight.meter.tally import Recipe, Tally
from flopsight.pytorch.source import Source

if TYPE_CHECKING:
    from flopsight.pytorch.tracer.inputs import Call

# Without a bound on what later batches hold, this is how far a window is looked for.
_LONGEST_EXPECTED = 8192 + 8


class Arguments(NamedTuple):
    """Exactly what a model was called with, as against a batch that a loop makes them from.

    `size` is given where the arguments alone would not tell it.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    size: batches.Batch | None = None

    def by_name(self, module: Any) -> dict[str, Any]:
        return by_name(argument_names(module), self.args, self.kwargs)


def argument_names(module: Any) -> list[str]:
    from flopsight.pytorch.wrappers import pretrained, unwrap

    try:
        found = signature(type(pretrained(module) or unwrap(module)).forward).parameters.values()
    except AttributeError:
        return []  # TorchScript has its own kind of `forward`.
    return [each.name for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]


def by_name(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if not args and "input_ids" in kwargs:
        return kwargs
    numbered = (f"{parts.POSITIONAL}{index}" for index in range(len(names), len(args)))
    given = dict(zip(chain(names, numbered), args, strict=False)) | kwargs
    whole = next(iter(given.values()), None)
    # A model may take the whole batch as one argument.
    return given if parts.shape_of(whole) or whole is None else {**parts.named(whole), **given}


def _call(arguments: Arguments, batch: batches.Batch) -> "Call":
    from flopsight.pytorch.tracer.inputs import Call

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
    tally = Tally()
    tally.add(batches.read(named, source.has_decoder), None, None)
    tally.send()
    tally.arrived(wait=True)
    patch = source.model.patch if source.model else None
    return tally.counts(Recipe(measures=frozenset(ledger.measures()), patch=patch))


def training_ledger(
    source: Source,
    batch: Any,
    seq_len: int | None,
    recompute: str,
    size: batches.Batch | None = None,
) -> Ledger:
    """A ledger for a whole run, of which `batch`, if there is one, is the first. `size` overrides
    how that is read."""
    if source.module is None and source.model is not None:
        return source.ledger(Workload(recompute=recompute))
    named: parts.Parts = {}
    read = None
    if batch is not None:
        exact = isinstance(batch, Arguments)
        named = batch.by_name(source.module) if exact and source.module is not None else {}
        named = named if exact else parts.passes(batch)[0]
        read = size or (exact and batch.size) or batches.read(named, source.has_decoder)
    length = max(seq_len or 0, (read.width or 0) if read else 0)
    call = None
    if source.module is not None:
        from flopsight.pytorch.tracer import inputs
        from flopsight.pytorch.wrappers import pretrained, unwrap

        # Ids can be made up for a text model of transformers, at a length that shows its windows.
        text = pretrained(source.module) and not any("pixel" in key for key in named)
        if read and (source.is_stage or not (text and read.width) or _changes_the_work(batch)):
            if not isinstance(batch, Arguments):
                batch = Arguments(*inputs.from_batch(unwrap(source.module), batch))
            call = _call(batch, read)
        longest = min(source.max_len or _LONGEST_EXPECTED, _LONGEST_EXPECTED)
        if call and call.width and not pretrained(source.module):
            length = max(length, longest)
        length = max([length, *(n + 8 for n in inputs.windows(source.module) if n + 8 <= longest)])
    elif not seq_len:
        length = max(length, min(source.max_len or _LONGEST_EXPECTED, _LONGEST_EXPECTED))
    spans = {Span(length): 1} if length else {}
    return source.ledger(Workload(recompute=recompute, spans=spans), call)


def _changes_the_work(batch: Any) -> bool:
    keep = batch.kwargs.get("logits_to_keep") if isinstance(batch, Arguments) else None
    return isinstance(keep, int) and keep > 0
