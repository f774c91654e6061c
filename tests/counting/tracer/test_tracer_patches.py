"""Models that other libraries have hooked or patched, and kernels that must not run."""

import sys
from types import MethodType, ModuleType

import pytest
import torch
from support import tiny
from support.modules import Function
from support.operator_count import operator_count
from torch import nn

import flopsight
from flopsight.counting.tracer.masks import window_mask


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def tiny_model(**changes):
    return tiny.model(attn_implementation="eager", **changes)


def test_the_routers_loss_is_traced_after_the_model_has_run():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = tiny_model(model_type="qwen3_moe", output_router_logits=True, **experts)
    model.set_experts_implementation("eager")
    model, batch = with_lora(model).train(), tiny.batch(12, 12)
    expected = operator_count(model, **batch)
    count = flopsight.flops(model, inputs=batch, convention="unmasked")
    assert (count.model_flops, count.gaps) == (expected, ())


def close_over_forward(model):
    original = model.forward

    def forward(self, *args, **kwargs):
        return original(*args, **kwargs)

    model.forward = MethodType(forward, model)


def keep_forward_as_a_default(model):
    model.forward = lambda input_ids, original=model.forward, **rest: original(input_ids, **rest)


def add_fused_lm_head(model):
    pytest.importorskip("trl.trainer.utils").add_fused_lm_head(model)


@pytest.mark.parametrize(
    "patch", [close_over_forward, keep_forward_as_a_default, add_fused_lm_head]
)
def test_a_patched_forward_runs_the_copy_and_not_the_users_model(patch):
    model, batch = with_lora(tiny_model()), tiny.batch(12, 12)
    expected = operator_count(model, **batch)
    patch(model.get_base_model())
    calls = []
    model.get_base_model().lm_head.register_forward_hook(lambda *_: calls.append(1))
    count = flopsight.flops(model, inputs=batch, convention="unmasked")
    assert (count.model_flops, count.gaps, calls) == (expected, (), [])


def test_a_failed_trace_is_told_and_never_counts_frozen_weights_as_trained():
    def broken(*args, **kwargs):
        raise RuntimeError("no such kernel")

    model = tiny_model()
    model.model.forward = broken
    (gap,) = flopsight.flops(model, seq_len=8).gaps
    assert "RuntimeError: no such kernel" in gap
    with pytest.raises(flopsight.InputError, match="no such kernel"):
        flopsight.flops(with_lora(model), seq_len=8)


def test_assertions_are_no_gap():
    def checked(self, x):
        torch._check_tensor_all(x > 0)
        torch._assert_async((x > 0)._is_any_true())
        assert torch.allclose(x, x)
        return self.linear(x)

    count = flopsight.flops(Function(checked, linear=nn.Linear(4, 3)), inputs=torch.ones(2, 4))
    assert (count.model_flops, count.gaps) == (2 * 2 * 2 * 4 * 3, ())


@pytest.fixture
def triton(monkeypatch):
    """The part of Triton by which `kernel[grid](...)` reaches a launch."""

    class KernelInterface:
        def __init__(self, fn):
            self.fn = fn

        def __getitem__(self, grid):
            return lambda *args: self.run(*args, grid=grid)

    class JITFunction(KernelInterface):
        def run(self, *args, grid):
            jit.addresses += [tensor.data_ptr() for tensor in args]

    class Autotuner(KernelInterface):
        def run(self, *args, grid):
            jit.addresses += [tensor.data_ptr() for tensor in args]

    # torch looks for Triton when it first loads its compiler, which a trace does.
    flopsight.flops(nn.Linear(2, 2), inputs=torch.ones(1, 2))
    jit = ModuleType("triton.runtime.jit")
    vars(jit).update(
        KernelInterface=KernelInterface, JITFunction=JITFunction, Autotuner=Autotuner, addresses=[]
    )
    monkeypatch.setitem(sys.modules, jit.__name__, jit)
    return jit


@pytest.mark.parametrize("tuned", [False, True])
def test_no_triton_kernel_is_launched_on_meta_tensors(triton, tuned):
    def scale_in_place(x): ...

    kernel = triton.JITFunction(scale_in_place)
    kernel = triton.Autotuner(kernel) if tuned else kernel

    def forward(self, x):
        x = self.first(x)
        kernel[(1,)](x)
        return self.second(x)

    model = Function(forward, first=nn.Linear(4, 3), second=nn.Linear(3, 5))
    count = flopsight.flops(model, inputs=torch.ones(2, 4))
    assert (count.model_flops, triton.addresses) == (2 * (4 * 4 * 3 + 6 * 3 * 5), [])
    assert count.gaps == ("any matmul inside the Triton kernels scale_in_place",)
    model(torch.ones(2, 4))
    assert len(triton.addresses) == 1


@pytest.mark.parametrize(("queries", "keys"), [(6, 6), (3, 7), (7, 3), (1, 5)])
def test_flash_attentions_mask_equals_its_matrix(queries, keys):
    for left in range(-1, 8):
        for right in range(-1, 8):
            pairs = 0
            for query in range(keys - queries, keys):
                for key in range(keys):
                    pairs += (left < 0 or key >= query - left) and (
                        right < 0 or key <= query + right
                    )
            mask = window_mask(queries, keys, left, right)
            assert mask.allowed * queries * keys == pairs * mask.total


def flash_attn_func(q, k, v, **options):
    raise AssertionError("the kernel itself must not run")


def test_flash_attention_over_a_million_tokens():
    """Its mask as a matrix would take a terabyte."""

    def forward(self, ids):
        x = self.table(ids)[:, :, None]
        return flash_attn_func(x, x, x, causal=True, window_size=(127, 0))

    length = 2**20
    model = Function(forward, table=nn.Embedding(9, 8))
    count = flopsight.flops(model, inputs=torch.ones(1, length, dtype=torch.long), phase="prefill")
    assert count.model_flops == 4 * 8 * (128 * length - 127 * 128 // 2)
