"""What Dynamo's graphs show of the work that Inductor may put into kernels of its own."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from flopsight.meter.kernels import triton
from flopsight.meter.live.calls import Observation
from flopsight.meter.live.models import matrix_shape
from flopsight.meter.live.observation.hidden_kernels import UNSEEN_ATTENTION, triton_gap


@dataclass(kw_only=True)
class CompiledCode:
    """What has been found in the graphs that were compiled for one model.

    `autotuned_weights` are the shapes of the linear layers that Inductor may have given a template.
    `triton_matmuls` name the job's own Triton kernels that multiply matrices.
    """

    has_checkpoints: bool = False
    has_flex_attention: bool = False
    triton_matmuls: set[str] = field(default_factory=set)
    autotuned_weights: set[tuple[int, int]] = field(default_factory=set)

    def read(self, graph_module: Any, backend: Any) -> None:
        autotunes = _autotunes(backend)
        for part in graph_module.modules():
            for node in getattr(getattr(part, "graph", None), "nodes", ()):
                name = getattr(node.target, "__name__", "")
                if name in ("tag_activation_checkpoint", "wrap_activation_checkpoint"):
                    self.has_checkpoints = True
                elif name == "flex_attention":
                    self.has_flex_attention = True
                elif name == "triton_kernel_wrapper_mutation":
                    if kernel := triton.matmul_kernel_in_graph(node):
                        self.triton_matmuls.add(kernel)
                elif name == "linear" and autotunes:
                    weight = node.args[1].meta.get("example_value")
                    if weight is not None and all(type(size) is int for size in weight.shape):
                        self.autotuned_weights.add(matrix_shape(weight))
        partitioner = sys.modules.get("torch._functorch.config")
        if getattr(partitioner, "activation_memory_budget", 1) < 1:
            self.has_checkpoints = True

    def gaps(self, observation: Observation, had_backward: bool) -> Iterator[str]:
        is_named = any("flex attention" in gap for gap in observation.gaps)
        is_priced = any(each.keys for each in observation.forward)
        if self.has_flex_attention and not (is_named or is_priced):
            yield f"{UNSEEN_ATTENTION} (compiled flex attention)"
        yield from (triton_gap(kernel, "") for kernel in sorted(self.triton_matmuls))
        forward = {each.matmul.weight_shape: each.matmul for each in observation.forward}
        backward = {each.signature for each in observation.backward + observation.custom_backward}
        for shape in self.autotuned_weights:
            if shape not in forward or (had_backward and forward[shape].signature not in backward):
                yield "matmuls that torch.compile's max-autotune has replaced by its own kernels"
                return


def _autotunes(backend: Any) -> bool:
    """`torch.compile(mode="max-autotune")` puts its settings on the backend, under wrappers."""
    while not hasattr(backend, "config") and hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    own = getattr(backend, "config", None)
    settings = sys.modules.get("torch._inductor.config")
    for name in ("max_autotune", "max_autotune_gemm"):
        if getattr(settings, name, False) or (isinstance(own, dict) and own.get(name)):
            return True
    return False
