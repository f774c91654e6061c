"""Counting a model by running its forward pass once, on the meta device where it can.

The backward pass is not run. What it needs follows from which operands lead to the loss.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from flopsight.core.errors import InputError, describe_error
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger
from flopsight.core.measures import CAUSAL
from flopsight.core.workload import Workload
from flopsight.counting.tracer import build, fine_tuning, inputs, kernel_stubs, side_effects
from flopsight.counting.tracer.clone import ModuleCloner
from flopsight.counting.tracer.graph import META, PythonValueMode, TooLong, TraceGraph
from flopsight.counting.tracer.inputs import ExampleCall
from flopsight.counting.tracer.to_ledger import build_ledger
from flopsight.counting.tracer.values import Untraceable, map_tree, tensors_under
from flopsight.pytorch.wrappers import find_transformers_model, unwrap

# A window shows only in a sequence that is longer than it.
_PAST_WINDOW = 8
# A mask is read whole, so its square bounds the length of a trace.
_USUAL_LENGTH = 4096
_LONGEST_LENGTH = 16_384 + _PAST_WINDOW
_SHORT_LENGTH = 96

# Makes a new model for each attempt at a trace, which is free to change it.
ModelFactory = Callable[[TraceGraph], nn.Module]


def trace_config(
    data: Mapping[str, Any], name: str, workload: Workload, length: int, target: int
) -> tuple[Ledger, ExampleCall]:
    """Count a transformers config on `length` made-up tokens, and `target` for any decoder."""
    with config_factory(data, name) as make_model:
        return ModelTracer(make_model, name, workload).trace_tokens(length, target)


def trace_module(
    module: nn.Module,
    name: str,
    workload: Workload,
    call: ExampleCall | None,
    length: int,
    target: int,
) -> tuple[Ledger, ExampleCall]:
    """Count a copy of a live module on `call`, or else on made-up tokens as for a config."""
    has_real_weights = all(type(w) is nn.Parameter and not w.is_meta for w in module.parameters())
    with clone_factory(module, name) as make_model:
        tracer = ModelTracer(make_model, name, workload, has_real_weights)
        if call is None:
            return tracer.trace_tokens(length, target)
        example = inputs.without_padding(unwrap(module), call)
        if workload.phase == "train":
            example = inputs.with_targets(unwrap(module), example)
        return tracer.trace(lambda _: example)


@contextmanager
def config_factory(data: Mapping[str, Any], name: str) -> Iterator[ModelFactory]:
    """Builds the model of a transformers config, with the Hub switched off."""

    def make_model(graph: TraceGraph) -> nn.Module:
        model_class, config = build.resolve_class_and_config(data, name)
        is_untied = data.get("tie_word_embeddings") is False
        return build_in_graph(partial(build.build_on_meta, model_class, config, is_untied), graph)

    with build.quiet(), build.offline():
        yield make_model


@contextmanager
def clone_factory(module: nn.Module, name: str) -> Iterator[ModelFactory]:
    """Copies a live module, and afterwards undoes what the copies did outside themselves."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise InputError(f"{name} holds TorchScript, which cannot be traced. Give the eager model.")
    quiet = build.quiet() if find_transformers_model(module) else nullcontext()
    with side_effects.undo_afterwards(module), quiet:
        yield lambda graph: ModuleCloner(graph, module).clone(module)


def build_in_graph(construct: Callable[[], nn.Module], graph: TraceGraph) -> nn.Module:
    """Build a model under the graph, so that the values of its buffers can be replayed."""
    with graph, PythonValueMode(graph):
        module = construct()
    graph.nodes.clear()
    return module


@dataclass(frozen=True)
class ModelTracer:
    """Traces a model on the meta device, or failing that, on the device of its real weights."""

    make_model: ModelFactory
    name: str
    workload: Workload
    has_real_weights: bool = False

    def trace(self, make_call: Callable[[nn.Module], ExampleCall]) -> tuple[Ledger, ExampleCall]:
        """A failure of the model's own code is raised as the `__cause__` of an InputError."""
        for on_meta in (True, False):
            try:
                graph = TraceGraph(on_meta)
                with side_effects.isolate_from_job(), kernel_stubs.skip_triton_launches(graph):
                    return self._trace_in(graph, make_call)
            except InputError:
                raise
            except Exception as error:
                failure = error
            if isinstance(failure, TooLong) or not self.has_real_weights:
                break
        reason = str(failure) if isinstance(failure, Untraceable) else describe_error(failure)
        raise InputError(
            f"{self.name} cannot be traced: {reason}. Pass the built module and an example to "
            "flopsight.flops(module, inputs=...), or give --params or the shape."
        ) from failure

    def trace_tokens(self, length: int, target: int) -> tuple[Ledger, ExampleCall]:
        """Trace enough made-up tokens to show every attention window that `length` would.

        If that fails, as for a model that loops over its tokens, a short sequence is traced.
        """
        windows: list[int] = []
        may_hide_window = False

        def long_call(module: nn.Module) -> ExampleCall:
            nonlocal windows, may_hide_window
            windows = [size for size in inputs.declared_windows(module) if size < length]
            # Outside transformers, a window may be a number in the code.
            declares_windows = find_transformers_model(module) is not None
            widths = [_USUAL_LENGTH if declares_windows else _LONGEST_LENGTH]
            widths += [n + _PAST_WINDOW for n in windows if n + _PAST_WINDOW <= _LONGEST_LENGTH]
            width = min(length, max(widths))
            may_hide_window = width < length and not declares_windows
            return inputs.make_call_of_length(module, max(width, 2), max(min(target, width), 2))

        def short_call(module: nn.Module) -> ExampleCall:
            return inputs.make_call_of_length(module, _SHORT_LENGTH, _SHORT_LENGTH)

        try:
            ledger, call = self.trace(long_call)
        except InputError as error:
            if error.__cause__ is None or length <= _SHORT_LENGTH:
                raise
            try:
                ledger, call = self.trace(short_call)
            except InputError:
                raise error from error.__cause__
        gaps = _length_gaps(ledger, call.width, length, windows, may_hide_window)
        return replace(ledger, gaps=(*ledger.gaps, *gaps)), call

    def _trace_in(
        self, graph: TraceGraph, make_call: Callable[[nn.Module], ExampleCall]
    ) -> tuple[Ledger, ExampleCall]:
        is_training = self.workload.phase == "train"
        module = self.make_model(graph).train(is_training)
        fine_tuning.freeze_and_adapt(module, self.workload)
        call = make_call(module)
        if call.is_made_up and is_training:
            call = inputs.with_targets(module, call)
        graph.refuses_token_loops = call.is_made_up and (call.width or 0) > _SHORT_LENGTH
        output = _run_forward(graph, module, call)
        roots = [graph.ref(tensor) for tensor in _loss_roots(output, module)]
        return build_ledger(module, graph, roots, call, self.workload, self.name), call


def _length_gaps(
    ledger: Ledger, width: int | None, length: int, windows: list[int], may_hide_window: bool
) -> Iterator[str]:
    """What a trace of `width` tokens cannot tell of a sequence of `length`."""
    at_one_size = any(finding.code == Code.COUNTED_AT_ONE_SIZE for finding in ledger.findings)
    if at_one_size and width not in (None, length):
        yield (
            f"how matmuls between activations grow from {width:,} tokens, as traced, to {length:,}"
        )
    too_wide = [size for size in windows if width and size >= width]
    if too_wide and any(term.group == "attention_core" for term in ledger.terms):
        yield (
            f"the attention window of {min(too_wide):,} tokens, which a trace of {width:,} cannot "
            "see"
        )
    elif may_hide_window and any(term.rate.measure.endswith(CAUSAL) for term in ledger.terms):
        yield f"any attention window of over {width:,} tokens, which the trace cannot see"


def _run_forward(graph: TraceGraph, module: nn.Module, call: ExampleCall) -> Any:
    def enter_module(path: str, *_: Any) -> None:
        graph.module_stack.append(path)

    def leave_module(*_: Any) -> None:
        graph.module_stack.pop()

    for path, weight in module.named_parameters():
        graph.declare(weight, weights=frozenset([path]))
    for path, part in module.named_modules():
        part.register_forward_pre_hook(partial(enter_module, path), prepend=True)
        part.register_forward_hook(leave_module, always_call=True)

    device = next(module.parameters(), torch.empty(0)).device
    args = [_copy_input(graph, value, device, from_decoder=False) for value in call.args]
    kwargs = {
        key: _copy_input(graph, value, device, key.startswith("decoder_") or key == "labels")
        for key, value in call.kwargs.items()
    }
    with kernel_stubs.install_stubs(graph, module), graph, PythonValueMode(graph):
        return call.entry(module, *args, **kwargs) if call.entry else module(*args, **kwargs)


def _copy_input(graph: TraceGraph, value: Any, device: torch.device, from_decoder: bool) -> Any:
    """One argument of the call, with each tensor copied and declared to the graph as an input."""

    def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
        original = getattr(tensor, "_local_tensor", tensor).detach()
        if graph.on_meta:
            duplicate = torch.empty(original.shape, dtype=original.dtype, device=META)
        else:
            duplicate = original.to(device, copy=True, memory_format=torch.contiguous_format)
        graph.declare(
            duplicate,
            from_inputs=True,
            from_decoder=from_decoder,
            is_known=not original.is_meta,
            load=lambda: original.clone(memory_format=torch.contiguous_format),
        )
        return duplicate.requires_grad_() if tensor.requires_grad else duplicate

    if is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        vars(value).update(map_tree(vars(value), torch.Tensor, copy_tensor))
        return value
    return map_tree(dict(value) if isinstance(value, Mapping) else value, torch.Tensor, copy_tensor)


def _loss_roots(output: Any, module: nn.Module) -> list[torch.Tensor]:
    """What the loss is made from: the loss itself, else transformers' logits, else every output."""
    if is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in fields(output)}
    if isinstance(output, Mapping):
        if isinstance(output.get("loss"), torch.Tensor):
            return tensors_under([value for key, value in output.items() if "loss" in str(key)])
        if find_transformers_model(module) and isinstance(output.get("logits"), torch.Tensor):
            return [output["logits"]]
    return tensors_under(output)
