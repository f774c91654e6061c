"""An operator-level count that shares nothing with flopsight: torch's own counter, run forward
and backward over the real model, with its known faults corrected."""

import contextlib
import math
import sys
from unittest import mock

import torch
from torch.utils.flop_counter import FlopCounterMode

aten = torch.ops.aten

# Each scan's reference code, and which of its arguments has the shape of its result.
SCANS = {
    "mamba_selective_scan": 0,
    "mamba2_chunk_scan": 0,
    "torch_chunk_gated_delta_rule": 2,
    "chunk_kimi_delta_attention": 2,
}


def _convolution(x, w, out, transposed):
    positions = math.prod((x if transposed else out)[2:])
    if len(x) == 3:
        # The outputs that a causal convolution makes past the last token are thrown away.
        positions = min(positions, x[2])
    return 2 * x[0] * positions * math.prod(w)


def _forward(x, w, bias, stride, padding, dilation, transposed, *rest, out_shape):
    return _convolution(x, w, out_shape, transposed)


def _backward(grad, x, w, *rest, out_shape):
    transposed, wanted = rest[4], rest[7]
    return _convolution(x, w, grad, transposed) * (wanted[0] + wanted[1])


def _without_arithmetic(name):
    """A scan that multiplies no matrices, and still passes a gradient to every input."""

    def scan(*args, **kwargs):
        tensors = [a for a in (*args, *kwargs.values()) if torch.is_tensor(a)]
        like = args[SCANS[name]]
        out = like + sum(t.sum() for t in tensors if t.is_floating_point()).to(like.dtype)
        return (out, None) if SCANS[name] else out

    return scan


def operator_count(model, *args, backward=True, **kwargs):
    """FLOPs of one pass, less scans and the table of rotary angles."""
    counter = FlopCounterMode(
        display=False,
        custom_mapping={aten.convolution: _forward, aten.convolution_backward: _backward},
    )
    with contextlib.ExitStack() as stack:
        for file in {sys.modules[type(part).__module__] for part in model.modules()}:
            for name in SCANS.keys() & vars(file).keys():
                stack.enter_context(mock.patch.object(file, name, _without_arithmetic(name)))
        with counter:
            output = model(*args, **kwargs)
            if backward:
                result = getattr(output, "logits", None)
                result = result if result is not None else output
                (result if torch.is_tensor(result) else result[0]).sum().backward()
    counts = counter.get_flop_counts()
    rotary = [name for name in counts if name.rpartition(".")[2].startswith("rotary_emb")]
    return counter.get_total_flops() - sum(sum(counts[name].values()) for name in rotary)
