"""Counting a model by running its forward pass once, on the meta device where it can.

The backward pass is not run. What it needs follows from which operands lead to the loss.
"""

import copy
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from flopsight.core.errors import InputError, brief
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger
from flopsight.core.measures import CAUSAL
from flopsight.core.workload import Workload
from flopsight.counting.tracer import build, inputs, side_effects, triton_kernels, tuning
from flopsight.counting.tracer.clone import Cloner
from flopsight.counting.tracer.graph import META, Graph, TooLong
from flopsight.counting.tracer.inputs import Call
from flopsight.counting.tracer.kernel_stubs import standing_in
from flopsight.counting.tracer.to_ledger import account
from flopsight.counting.tracer.values import Untraceable, mapped, tensors_under
from flopsight.pytorch.patching import aside
from flopsight.pytorch.wrappers import pretrained, unwrap

# A mask is read whole, so its square bounds the length of a trace.
USUAL_LENGTH = 4096
LONGEST = 16_384 + 8
_SHORT_LENGTH = 96


def trace_config(
    data: Mapping[str, Any], name: str, workload: Workload, length: int, target: int
) -> tuple[Ledger, Call]:
    with build.quiet(), build.offline():
        return _at_some_length(_from_config(data, name), name, workload, length, target, [True])


def trace_config_call(
    data: Mapping[str, Any], name: str, workload: Workload, call_for: Callable[[nn.Module], Call]
) -> Ledger:
    """The model of a transformers config, on the call that `call_for` makes for it."""
    with build.quiet(), build.offline():
        return _first_that_works(_from_config(data, name), call_for, name, workload, [True])[0]


def trace_built(
    construct: Callable[[], nn.Module],
    name: str,
    workload: Workload,
    call_for: Callable[[nn.Module], Call],
) -> Ledger:
    """The model that `construct` builds, on the call that `call_for` makes for it."""
    return _first_that_works(partial(_built, construct), call_for, name, workload, [True])[0]


def trace_module_call(
    module: nn.Module, name: str, workload: Workload, call_for: Callable[[nn.Module], Call]
) -> Ledger:
    """A copy of a live module, on the call that `call_for` makes for it."""
    with _copies_of(module, name) as make:
        return _first_that_works(make, call_for, name, workload, [True])[0]


def _built(construct: Callable[[], nn.Module], graph: Graph) -> nn.Module:
    """Building runs under the graph, so that the values of buffers can be replayed."""
    with graph, _Values(graph):
        module = construct()
    graph.nodes.clear()
    return module


def _from_config(data: Mapping[str, Any], name: str) -> Callable[[Graph], nn.Module]:
    def make(graph: Graph) -> nn.Module:
        kind, config = build.resolve(data, name)
        untied = data.get("tie_word_embeddings") is False
        return _built(partial(build.build, kind, config, untied), graph)

    return make


@contextmanager
def _copies_of(module: nn.Module, name: str) -> Iterator[Callable[[Graph], nn.Module]]:
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise InputError(f"{name} holds TorchScript, which cannot be traced. Give the eager model.")
    with ExitStack() as stack:
        stack.enter_context(side_effects.taken_back(module))
        if pretrained(module):
            stack.enter_context(build.quiet())
        yield lambda graph: Cloner(graph)(module)


def trace_module(
    module: nn.Module, name: str, workload: Workload, call: Call | None, length: int, target: int
) -> tuple[Ledger, Call]:
    """Without a `call`, token ids of `length` are made up. A shorter call is stretched to it."""
    real = all(type(w) is nn.Parameter and not w.is_meta for w in module.parameters())
    with _copies_of(module, name) as make:
        if call is None:
            return _at_some_length(make, name, workload, length, target, [True, False][: 1 + real])
        given = inputs.unpadded(unwrap(module), call)
        if workload.phase == "train":
            given = inputs.with_targets(unwrap(module), given)
        if given.width and given.width < min(length, LONGEST):
            with suppress(InputError):
                longer = inputs.stretched(given, min(length, LONGEST))
                ledger, longer = _first_that_works(make, lambda _: longer, name, workload, [True])
                if not ledger.gaps and all(
                    f.code != Code.COUNTED_AT_ONE_SIZE for f in ledger.findings
                ):
                    return ledger, longer
        return _first_that_works(make, lambda _: given, name, workload, [True, False][: 1 + real])


def _at_some_length(
    make: Callable[[Graph], nn.Module],
    name: str,
    workload: Workload,
    length: int,
    target: int,
    devices: list[bool],
) -> tuple[Ledger, Call]:
    """Long enough to show every window; else short, as for a model that loops over its tokens."""
    windows: list[int] = []
    undeclared: list[int] = []

    def full(module: nn.Module) -> Call:
        windows[:] = [size for size in inputs.windows(module) if size < length]
        # Outside transformers, a window may be a number in the code.
        usual = USUAL_LENGTH if pretrained(module) else LONGEST
        width = min(length, max([usual, *(n + 8 for n in windows if n + 8 <= LONGEST)]))
        undeclared[:] = [] if pretrained(module) or width == length else [width]
        return inputs.made_up(module, max(width, 2), max(min(target, width), 2))

    try:
        ledger, call = _first_that_works(make, full, name, workload, devices)
    except InputError as error:
        if error.__cause__ is None or length <= _SHORT_LENGTH:
            raise
        try:
            short = partial(inputs.made_up, width=_SHORT_LENGTH, target_width=_SHORT_LENGTH)
            ledger, call = _first_that_works(make, short, name, workload, devices)
        except InputError:
            raise error from error.__cause__
    if call.width not in (None, length) and any(
        f.code == Code.COUNTED_AT_ONE_SIZE for f in ledger.findings
    ):
        gap = (
            f"how products of activations grow from {call.width:,} tokens, as traced, to {length:,}"
        )
        ledger = replace(ledger, gaps=(*ledger.gaps, gap))
    hidden = [size for size in windows if call.width and size >= call.width]
    if hidden and any(term.group == "attention_core" for term in ledger.terms):
        gap = f"the window of {min(hidden):,} tokens, which a trace of {call.width:,} cannot see"
        ledger = replace(ledger, gaps=(*ledger.gaps, gap))
    elif undeclared and any(term.rate.measure.endswith(CAUSAL) for term in ledger.terms):
        gap = f"any window of over {call.width:,} tokens, which the trace cannot see"
        ledger = replace(ledger, gaps=(*ledger.gaps, gap))
    return ledger, call


def _first_that_works(
    make: Callable[[Graph], nn.Module],
    call_for: Callable[[nn.Module], Call],
    name: str,
    workload: Workload,
    devices: list[bool],
) -> tuple[Ledger, Call]:
    failures: list[Exception] = []
    for meta in devices:
        try:
            graph = Graph(meta)
            with _leaving_no_trace(), triton_kernels.launches_skipped(graph):
                return _trace(graph, make, call_for, name, workload)
        except InputError:
            raise
        except Exception as error:
            failures.append(error)
            if isinstance(error, TooLong):
                break
    cause = failures[-1]
    reason = str(cause) if isinstance(cause, Untraceable) else brief(cause)
    raise InputError(
        f"{name} cannot be traced: {reason}. Pass the built module and an example to "
        "flopsight.flops(module, inputs=...), or give --params or the shape."
    ) from cause


def _trace(
    graph: Graph,
    make: Callable[[Graph], nn.Module],
    call_for: Callable[[nn.Module], Call],
    name: str,
    workload: Workload,
) -> tuple[Ledger, Call]:
    module = make(graph).train(workload.phase == "train")
    tuning.apply(module, workload)
    call = call_for(module)
    if call.made_up and workload.phase == "train":
        call = inputs.with_targets(module, call)
    graph.loops_are_too_long = call.made_up and (call.width or 0) > _SHORT_LENGTH
    for path, weight in module.named_parameters():
        graph.declare(weight, weights=frozenset([path]))
    for path, part in module.named_modules():
        part.register_forward_pre_hook(_entering(graph, path), prepend=True)
        part.register_forward_hook(_leaving(graph), always_call=True)

    device = next(module.parameters(), torch.empty(0)).device
    args = [_input(graph, part, device, False) for part in call.args]
    kwargs = {
        key: _input(graph, part, device, key.startswith("decoder_") or key == "labels")
        for key, part in call.kwargs.items()
    }
    with standing_in(graph, module), graph, _Values(graph):
        output = call.entry(module, *args, **kwargs) if call.entry else module(*args, **kwargs)
    roots = [graph.ref(tensor) for tensor in _roots(output, bool(pretrained(module)))]
    return account(module, graph, roots, call, workload, name), call


def _entering(graph: Graph, path: str) -> Callable[..., None]:
    return lambda *_: graph.paths.append(path)


def _leaving(graph: Graph) -> Callable[..., None]:
    return lambda *_: graph.paths.__delitem__(-1)


def _input(graph: Graph, part: Any, device: torch.device, target: bool) -> Any:
    def own(tensor: torch.Tensor) -> torch.Tensor:
        real = getattr(tensor, "_local_tensor", tensor).detach()
        if graph.meta:
            made = torch.empty(real.shape, dtype=real.dtype, device=META)
        else:
            made = real.to(device, copy=True, memory_format=torch.contiguous_format)
        graph.declare(
            made,
            data=True,
            target=target,
            known=not real.is_meta,
            source=lambda: real.clone(memory_format=torch.contiguous_format),
        )
        return made.requires_grad_() if tensor.requires_grad else made

    if is_dataclass(part) and not isinstance(part, type):
        part = copy.copy(part)
        vars(part).update(mapped(vars(part), torch.Tensor, own))
        return part
    return mapped(dict(part) if isinstance(part, Mapping) else part, torch.Tensor, own)


def _roots(output: Any, of_transformers: bool) -> list[torch.Tensor]:
    """What the loss is made from: the loss itself, else the logits, else all that came out."""
    if is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in fields(output)}
    if isinstance(output, Mapping):
        if isinstance(output.get("loss"), torch.Tensor):
            return tensors_under([part for key, part in output.items() if "loss" in str(key)])
        if of_transformers and isinstance(output.get("logits"), torch.Tensor):
            return [output["logits"]]
    return tensors_under(output)


class _Values(TorchFunctionMode):
    """Keeps values that would pass between Python and a meta tensor outside the dispatcher."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, graph = kwargs or {}, self._graph
        if graph.meta and func in (torch.Tensor.tolist, torch.Tensor.numpy):
            return graph.read(args[0], func)
        if graph.meta and func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = args[1]
            index = tuple(map(_as_index, index)) if type(index) is tuple else _as_index(index)
            args = args[0], index, *args[2:]
        if graph.meta and func is torch.Tensor.new_tensor:
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, **kwargs}
        if graph.meta and func in (torch.tensor, torch.as_tensor) and args:
            if isinstance(args[0], torch.Tensor):
                return args[0].to(dtype=kwargs.get("dtype"))
            data = mapped(args[0], torch.Tensor, lambda t: graph.read(t, torch.Tensor.tolist))
            return func(data, *args[1:], **{**kwargs, "device": "cpu"})
        return func(*args, **kwargs)


def _as_index(index: Any) -> Any:
    listed = type(index) is list and index and all(isinstance(item, int) for item in index)
    return torch.tensor(index, device="cpu") if listed else index


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Random states are put back, and compiled functions run eagerly without being recompiled."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # Checking a distribution's arguments would read values.
        stack.enter_context(patch.object(torch.distributions.Distribution, "_validate_args", False))
        stack.enter_context(aside())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
