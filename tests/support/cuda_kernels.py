"""Stand-ins for kernel libraries that need CUDA, with the names and arguments of the real ones.

Like the real kernels they show torch no matmul. They compute nothing that is worth checking.
"""

import sys
from functools import cache
from types import ModuleType, SimpleNamespace

import torch
from torch import nn

_QKV = "Tensor q, Tensor k, Tensor v"
_OFFSETS = "Tensor cu_seqlens_q, Tensor cu_seqlens_k"
_OPTIONAL_OFFSETS = "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k"
_WINDOW = "int window_size_left, int window_size_right"
_GRADIENT = f"Tensor dout, {_QKV}, Tensor out"
_OPERATORS = {
    "flash_attn::_flash_attn_forward": f"{_QKV}, bool causal, {_WINDOW}",
    "flash_attn::_flash_attn_backward": f"{_GRADIENT}, bool causal, {_WINDOW}",
    "flash_attn::_flash_attn_varlen_forward": f"{_QKV}, {_OFFSETS}, bool causal, {_WINDOW}",
    "flash_attn::_flash_attn_varlen_backward": f"{_GRADIENT}, {_OFFSETS}, bool causal, {_WINDOW}",
    "flash_attn_3::_flash_attn_forward": (
        f"{_QKV}, Tensor? out, {_OPTIONAL_OFFSETS}, bool causal, {_WINDOW}"
    ),
    "flash_attn_3::_flash_attn_backward": (
        f"{_GRADIENT}, {_OPTIONAL_OFFSETS}, bool is_causal, {_WINDOW}"
    ),
}


def _mixed(query, key, value):
    """Of the shape of attention's result."""
    return (
        query.mean(-1, keepdim=True) * value.new_ones(value.shape[-1]) + key.mean() + value.mean()
    )


def _gradients(gradient, *inputs):
    return tuple(torch.zeros_like(each) + gradient.mean() for each in inputs)


@cache
def register_operators():
    """Those of flash-attn 2 and 3, and the two of torch's that its `varlen_attn` calls."""
    for name, arguments in _OPERATORS.items():
        if name.endswith("forward"):
            torch.library.define(name, f"({arguments}) -> Tensor")
            torch.library.impl(name, "cpu", lambda q, k, v, *_: _mixed(q, k, v))
        else:
            torch.library.define(name, f"({arguments}) -> (Tensor, Tensor, Tensor)")
            torch.library.impl(name, "cpu", lambda dout, q, k, v, *_: _gradients(dout, q, k, v))

    def forward(query, key, value, *_, **__):
        unused = [query.new_zeros(0) for _ in range(3)]
        return _mixed(query, key, value), torch.zeros(query.shape[1], len(query)), *unused

    def backward(gradient, query, key, value, *_, **__):
        return _gradients(gradient, query, key, value)

    aten = torch.library.Library("aten", "IMPL")
    aten.impl("_flash_attention_forward", forward, "CPU")
    aten.impl("_flash_attention_backward", backward, "CPU")
    return aten


class _Kernel(torch.autograd.Function):
    """`run(q, k, v)` is the forward kernel, and `run_backward(dout, q, k, v, out)` the other."""

    @staticmethod
    def forward(ctx, query, key, value, run, run_backward):
        out = run(query, key, value)
        ctx.save_for_backward(query, key, value, out)
        ctx.run_backward = run_backward
        return out

    @staticmethod
    def backward(ctx, gradient):
        return *ctx.run_backward(gradient, *ctx.saved_tensors), None, None


def _unseen_backward(gradient, query, key, value, out):
    return _gradients(gradient, query, key, value)


def flash_attention_2(query, key, value, offsets, causal, window):
    register_operators()
    ops = torch.ops.flash_attn
    forward, backward, rest = ops._flash_attn_forward, ops._flash_attn_backward, (causal, *window)
    if offsets is not None:
        forward, backward = ops._flash_attn_varlen_forward, ops._flash_attn_varlen_backward
        rest = (offsets, offsets, *rest)
    return _Kernel.apply(
        query, key, value, lambda *qkv: forward(*qkv, *rest), lambda *own: backward(*own, *rest)
    )


def flash_attention_3(query, key, value, offsets, causal, window):
    register_operators()
    ops, rest = torch.ops.flash_attn_3, (offsets, offsets, causal, *window)
    return _Kernel.apply(
        query,
        key,
        value,
        lambda *qkv: ops._flash_attn_forward(*qkv, None, *rest),
        lambda *own: ops._flash_attn_backward(*own, *rest),
    )


def flash_attention_4(query, key, value, offsets, causal, window, **options):
    """Its kernels are called from Python, with no operator."""
    left, right = (None if reach < 0 else reach for reach in window)

    def run(*qkv):
        return sys.modules["flash_attn.cute.interface"]._flash_attn_fwd(
            *qkv,
            cu_seqlens_q=offsets,
            cu_seqlens_k=offsets,
            causal=causal,
            window_size_left=left,
            window_size_right=right,
            **options,
        )[0]

    return _Kernel.apply(query, key, value, run, _unseen_backward)


def _flash_attn_fwd(
    q,
    k,
    v,
    qv=None,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    causal=False,
    window_size_left=None,
    window_size_right=None,
    mask_mod=None,
):
    return _mixed(q, k, v), None


def torch_varlen(query, key, value, offsets, causal, window):
    """torch's own function and operator, over the stand-ins for its kernels."""
    from torch.nn.attention.varlen import varlen_attn

    register_operators()
    window = (window[0], 0) if causal else window
    longest = len(query)
    return varlen_attn(
        query, key, value, offsets, offsets, longest, longest, window_size=window, enable_gqa=True
    )


def flex_kernel_backend(graph, example_inputs):
    """As Inductor on a GPU, where flex attention and its gradients are kernels that show nothing.

    Inductor's own kernel for a CPU has no backward pass.
    """

    def kernel(query, key, value, *_):
        unused = query.new_zeros(query.shape[:-1])
        return query + key.mean() + value.mean(), unused, unused

    for part in graph.modules():
        for node in part.graph.nodes:
            if node.target is torch.ops.higher_order.flex_attention:
                node.target = kernel
        part.recompile()
    return graph.forward


class DotProductAttention(nn.Module):
    """Transformer Engine's."""

    def __init__(self, qkv_format="sbhd", attn_mask_type="causal", window_size=None, cp_group=None):
        super().__init__()
        self.qkv_format, self.attn_mask_type = qkv_format, attn_mask_type
        self.window_size, self.cp_group = window_size, cp_group

    def forward(
        self,
        query_layer,
        key_layer,
        value_layer,
        attention_mask=None,
        qkv_format=None,
        cu_seqlens_q=None,
        cu_seqlens_kv=None,
        attn_mask_type=None,
        window_size=None,
        inference_params=None,
    ):
        if (qkv_format or self.qkv_format) == "thd":
            assert "padding" in (attn_mask_type or self.attn_mask_type)
            assert cu_seqlens_q.dtype == cu_seqlens_kv.dtype == torch.int32
        mixed = _Kernel.apply(query_layer, key_layer, value_layer, _mixed, _unseen_backward)
        return mixed.flatten(-2)


def transformer_engine_attention(query, key, value, offsets, causal, window):
    layer = DotProductAttention("bshd", "causal" if causal else "no_mask", window)
    if offsets is None:
        return layer(query, key, value)
    mask_type = "padding_causal" if causal else "padding"
    packing = {"cu_seqlens_q": offsets, "cu_seqlens_kv": offsets}
    return layer(query, key, value, qkv_format="thd", attn_mask_type=mask_type, **packing)


def _unseen_linear(signal, weight):
    return (signal[..., None, :] * weight).sum(-1)


class LayerNormMLP(nn.Module):
    """Transformer Engine's, on one of `tp_size` ranks. Gathering tokens is done by repeating."""

    def __init__(self, hidden, ffn, tp_size=1, sequence_parallel=False):
        super().__init__()
        self.tp_size, self.sequence_parallel = tp_size, sequence_parallel
        self.set_parallel_mode = tp_size > 1
        self.layer_norm_weight = nn.Parameter(torch.ones(hidden))
        self.fc1_weight = nn.Parameter(torch.randn(ffn // tp_size, hidden))
        self.fc2_weight = nn.Parameter(torch.randn(hidden, ffn // tp_size))

    def forward(self, inp):
        gathered = torch.cat([inp] * (self.tp_size if self.sequence_parallel else 1))
        inner = _unseen_linear(gathered * self.layer_norm_weight, self.fc1_weight).relu()
        return _unseen_linear(inner, self.fc2_weight)[: len(inp)]


def modules():
    """To put in `sys.modules`."""
    contents = {
        "flash_attn.cute.interface": SimpleNamespace(_flash_attn_fwd=_flash_attn_fwd),
        "transformer_engine.pytorch": SimpleNamespace(DotProductAttention=DotProductAttention),
    }
    found = {name: ModuleType(name) for name in contents}
    for name, module in found.items():
        vars(module).update(vars(contents[name]))
    return found
