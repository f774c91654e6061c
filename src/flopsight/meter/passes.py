"""The calls of a job's models since its last step, and which of them were training."""

import math
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import nn

from flopsight.meter import batches
from flopsight.meter.batches import Batch
from flopsight.meter.example import Arguments, argument_names, by_name
from flopsight.pytorch import events
from flopsight.pytorch.replay import Replay, kept
from flopsight.pytorch.wrappers import class_name, pretrained, unwrap


class Root:
    """A model that the job calls itself, or through a compiled function. It is not kept alive."""

    def __init__(self, module: nn.Module) -> None:
        self.module = ref(module)
        self.name = class_name(pretrained(module) or module)
        self.weights: list[tuple[ref[nn.Parameter], int]] | None = None
        self.names = argument_names(module)
        config = getattr(pretrained(module), "config", None)
        self.has_decoder = bool(getattr(config, "is_encoder_decoder", False))

    def trainable(self) -> int:
        """Asked at every call, so the modules are not walked again."""
        if self.weights is None:
            module = self.module()
            weights = () if module is None else module.parameters()
            self.weights = [(ref(weight), weight.numel()) for weight in weights]
        return sum([n for weight, n in self.weights if getattr(weight(), "requires_grad", True)])


class Roots:
    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Any, Root | None] = WeakKeyDictionary()

    def look_again(self) -> None:
        for root in filter(None, self._known.values()):
            root.weights = None

    def of(self, subject: Any, args: tuple[Any, ...]) -> Root | None:
        if not isinstance(subject, nn.Module):
            key = getattr(subject, "__func__", subject)
            root = self._known.get(key)
            if key not in self._known or (root and root.module() is None):
                module = events.model_of(subject, args)
                root = self._known[key] = None if module is None else self.of(module, ())
            return root
        if subject not in self._known:
            module = unwrap(subject)
            if module is not subject:
                self._known[subject] = self.of(module, ())
            else:
                has_weights = next(module.parameters(), None) is not None
                self._known[subject] = Root(module) if has_weights else None
        return self._known[subject]


@dataclass(slots=True, eq=False)
class Pass:
    """`reached` says that a backward pass came to its output. Several that had no graph are one.

    `call` is the module and its arguments, kept while the model is yet to be counted. `nodes` are
    the numbers of what it added to the autograd graph.
    """

    root: Root
    start: float
    direct: bool
    training: bool
    graph: bool
    end: float = 0.0
    reached: bool = False
    generates: bool = False
    width: int | None = None
    trainable: int = 0
    nodes: range = range(0)
    read: Batch | Exception | None = None
    call: tuple[nn.Module, tuple[Any, ...], dict[str, Any]] | None = None

    def reach(self, *_: object) -> None:
        self.reached = True

    def notice_generation(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """It passes a cache, or ids that are one longer each time."""
        ids = kwargs.get("input_ids", args[0] if args else None)
        width = (getattr(ids, "shape", None) or (0,))[-1]
        self.generates |= (
            kwargs.get("past_key_values", kwargs.get("cache")) is not None
            or width - 1 == self.width
        )
        self.width = width

    def take(self, subject: Any, args: tuple[Any, ...], kwargs: dict[str, Any], keep: bool) -> None:
        """Read the batch now, since the job may reuse its memory."""
        if not self.direct:
            args = tuple(part for part in args if _is_data(part))
            kwargs = {name: part for name, part in kwargs.items() if _is_data(part)}
        names = self.root.names if self.direct else []
        try:
            self.read = batches.read(by_name(names, args, kwargs), self.root.has_decoder)
        except Exception as error:
            self.read = error.with_traceback(None)
        if keep and (module := subject if self.direct else self.root.module()) is not None:
            self.call = module, tuple(map(kept, args)), kept(kwargs)


def _is_data(part: Any) -> bool:
    return hasattr(part, "shape") or isinstance(part, list | tuple) or hasattr(part, "keys")


def trained(passes: list[Pass], had_backward: bool) -> list[Pass]:
    """Where a backward pass ran unseen, as inside compiled code, every likely pass counts."""
    found = [each for each in passes if each.reached]
    if had_backward and not found:
        found = [each for each in passes if each.graph]
        found = found or [each for each in passes if each.training and each.read is not None]
    return [each for each in found if each.direct] or found


def anchor(passes: list[Pass]) -> Root:
    """The model whose batches are the step's: the first of those that are called least."""
    roots = [each.root for each in passes]
    return min(dict.fromkeys(roots), key=roots.count)


def example(passes: list[Pass], main: Root) -> tuple[nn.Module, Any]:
    """What to count for each batch of `main`: a module, and its arguments or a batch."""
    own = [each for each in passes if each.root is main]
    first, chosen = own[0], []
    for root in dict.fromkeys(each.root for each in passes):
        calls = [each for each in passes if each.root is root]
        chosen += calls[: math.ceil(len(calls) / len(own))]
    assert first.call is not None
    module, args, kwargs = first.call
    read = first.read if isinstance(first.read, Batch) else None
    if not first.direct:
        whole = (*args, *kwargs.values())
        return module, kwargs if not args else whole[0] if len(whole) == 1 else whole
    if len(chosen) == 1:
        return module, Arguments(args, kwargs, read)
    replayed = [each.call for each in chosen if each.call]
    return Replay(replayed), Arguments((), Replay.keywords(replayed), read)
