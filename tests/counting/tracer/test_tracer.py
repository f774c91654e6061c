"""The tracer on modules that no reader covers. Expected values are counted by hand, or by torch."""

import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import tiny
from support.modules import Function, attention_model, eager, needs_values
from support.operator_count import operator_count
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import flopsight


def forward_flops(module, *inputs, **options):
    count = flopsight.flops(module, inputs=inputs, phase="prefill", **options)
    assert count.gaps == ()
    return count.model_flops


def test_a_resnet_equals_an_operator_count():
    config = transformers.ResNetConfig(depths=[1, 2], hidden_sizes=[16, 32], embedding_size=8)
    model, images = transformers.ResNetForImageClassification(config), torch.ones(2, 3, 33, 33)
    count = flopsight.flops(model, inputs=images)
    assert (count.origin, count.gaps, count.tokens, count.sequences) == ("traced", (), 0, 2)
    assert count.model_flops == operator_count(model, images)


def test_resnet_50_has_its_published_size_and_cost():
    count = flopsight.flops({"model_type": "resnet", "num_labels": 1000}, phase="prefill")
    assert count.params == 25_557_032
    assert round(count.model_flops / 2e9, 2) == 4.09
    assert "GFLOP/sample" in str(count)


def test_a_diffusion_transformer():
    def denoise(self, latents, time):
        x = self.patch(latents).flatten(2).transpose(1, 2)
        shift, scale = self.modulate(self.time(time[:, None]))[:, None].chunk(2, -1)
        return self.out(self.block(x * scale + shift))

    model = Function(
        denoise,
        patch=nn.Conv2d(4, 16, 2, 2),
        time=nn.Linear(1, 16),
        modulate=nn.Linear(16, 32),
        block=nn.TransformerEncoderLayer(16, 2, 24, batch_first=True),
        out=nn.Linear(16, 16),
    )
    tokens = 3 * 16
    first = tokens * 16 * 16 + 3 * 16  # their inputs need no gradient
    rest = 3 * 16 * 32 + tokens * (4 * 16 * 16 + 2 * 16 * 24 + 16 * 16) + tokens * 16 * 2 * 16
    count = flopsight.flops(model, inputs=(torch.ones(3, 4, 8, 8), torch.ones(3)))
    assert (count.model_flops, count.gaps) == (4 * first + 6 * rest, ())


@pytest.mark.parametrize(
    ("layer", "multiply_adds"),
    [
        (nn.Conv2d(8, 8, 3, padding=1, groups=8), 2 * 8 * 25 * 9),
        (nn.Conv2d(8, 6, 3, groups=2), 2 * 6 * 9 * 4 * 9),
        (nn.ConvTranspose2d(8, 6, 2, stride=2, groups=2), 2 * 8 * 25 * 3 * 4),
    ],
)
def test_grouped_convolutions_train_at_three_times_forward(layer, multiply_adds):
    x = torch.ones(2, 8, 5, 5, requires_grad=True)
    assert flopsight.flops(layer, inputs=x).model_flops == 6 * multiply_adds


def fp8(x):
    return x.to(torch.float8_e4m3fn)


ONE = torch.ones(())
OFFSETS = torch.tensor([10, 32], dtype=torch.int32)


@pytest.mark.parametrize(
    ("product", "weight", "multiply_adds"),
    [
        (lambda w, x: x @ w, (16,), 32 * 16),
        (lambda w, x: x[0] @ w, (16,), 16),
        (lambda w, x: torch.addmv(x[:, 0], x, w), (16,), 32 * 16),
        (lambda w, x: x.clone().addmm_(x, w), (16, 16), 32 * 16 * 16),
        (lambda w, x: torch.addbmm(x[:16], x.view(2, 16, 16), w), (2, 16, 16), 32 * 16 * 16),
        (lambda w, x: torch.einsum("ti,eio->teo", x, w), (3, 16, 5), 32 * 16 * 15),
        (lambda w, x: (x[:, None] * w).sum(-1), (5, 16), 32 * 16 * 5),
        (lambda w, x: torch._int_mm(x.to(torch.int8), w.to(torch.int8)), (16, 8), 32 * 16 * 8),
        (lambda w, x: torch._scaled_mm(fp8(x), fp8(w).t(), ONE, ONE), (48, 16), 32 * 16 * 48),
        (lambda w, x: torch._grouped_mm(x, w, OFFSETS), (2, 16, 8), 32 * 16 * 8),
        (
            lambda w, x: torch._scaled_grouped_mm(fp8(x), fp8(w), ONE, ONE, OFFSETS),
            (2, 16, 16),
            32 * 16 * 16,
        ),
    ],
)
def test_products_that_other_counters_miss(product, weight, multiply_adds):
    model = Function(lambda self, x: product(self.w, x), w=torch.ones(weight))
    assert forward_flops(model, torch.ones(32, 16)) == 2 * multiply_adds


@pytest.mark.parametrize("wrap", [lambda f: f, needs_values], ids=["meta", "cpu"])
class TestOnEitherDevice:
    def test_fused_attention(self, wrap):
        attend = wrap(lambda self, q: F.scaled_dot_product_attention(q, q, q))
        model = Function(attend, guard=torch.ones(()))
        assert forward_flops(model, torch.ones(1, 12, 64, 64)) == 12_582_912

    def test_grouped_query_causal_attention_trains_without_its_recompute(self, wrap):
        def attend(self, q, kv):
            return F.scaled_dot_product_attention(q, kv, kv, is_causal=True, enable_gqa=True)

        inputs = torch.ones(1, 4, 10, 8, requires_grad=True), torch.ones(1, 2, 10, 8) * 2
        inputs[1].requires_grad_()
        count = flopsight.flops(Function(wrap(attend), guard=torch.ones(())), inputs=inputs)
        assert count.model_flops == 6 * 4 * 16 * 55

    def test_an_lstm(self, wrap):
        model = Function(
            wrap(lambda self, x: self.rnn(x)[0]), rnn=nn.LSTM(5, 7, 2), guard=torch.ones(())
        )
        assert forward_flops(model, torch.ones(6, 3, 5)) == 2 * 18 * 4 * 7 * (5 + 7 + 7 + 7)

    def test_experts_that_all_run_count_as_top_k(self, wrap):
        def mixture(self, x):
            gates, chosen = self.router(x).softmax(-1).topk(2)
            every = torch.stack([expert(x) for expert in self.experts], 1)
            return (every.gather(1, chosen[..., None].expand(-1, -1, 8)) * gates[..., None]).sum(1)

        experts = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(5))
        model = Function(
            wrap(mixture), router=nn.Linear(8, 5, bias=False), experts=experts, guard=torch.ones(())
        )
        count = flopsight.flops(model, inputs=torch.randn(7, 8), phase="prefill")
        assert count.model_flops == 2 * 7 * (40 + 2 * 64)
        assert (count.params, count.active_params) == (1 + 40 + 5 * 64, 1 + 40 + 2 * 64)

    def test_experts_in_a_loop(self, wrap):
        def mixture(self, x):
            chosen, out = self.router(x).topk(2).indices, torch.zeros_like(x)
            for number, expert in enumerate(self.experts):
                rows = (chosen == number).any(-1)
                if rows.any():
                    out[rows] += expert(x[rows])
            return out

        experts = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(9))
        model = Function(
            wrap(mixture), router=nn.Linear(8, 9), experts=experts, guard=torch.ones(())
        )
        assert forward_flops(model, torch.randn(3, 8)) == 2 * 3 * (72 + 2 * 64)

    def test_it_leaves_everything_as_it_was(self, wrap):
        def noisy(self, x):
            self.calls += 1 + random.random() + np.random.rand()
            return F.dropout(self.norm(self.linear(x))) * torch.rand(4)

        model = Function(
            wrap(noisy), linear=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), guard=torch.ones(())
        )
        model.calls, hooked, x = 0, [], torch.randn(3, 4)
        model.linear.weight.grad = torch.ones(4, 4)
        model.linear.register_forward_hook(lambda *_: hooked.append(1))
        model.eval()

        def snapshot():
            tensors = [
                *model.state_dict().values(),
                torch.get_rng_state(),
                model.linear.weight.grad,
            ]
            return [t.tolist() for t in tensors], random.getstate(), np.random.get_state()[1:3][1]

        before = snapshot()
        assert flopsight.flops(model, inputs=x).model_flops == 4 * 3 * 16
        assert snapshot() == before
        assert (model.calls, hooked, model.training, model.linear.bias.grad) == (0, [], False, None)


RULES = {
    "causal": lambda q, k: k <= q,
    "window": lambda q, k: (k <= q) & (q - k < 5),
    "chunk": lambda q, k: (k <= q) & (q // 4 == k // 4),
    "band": lambda q, k: (q - k).abs() <= 3,
}


@pytest.mark.parametrize("rule", RULES)
def test_a_mask_is_recognised_and_holds_at_any_length(rule):
    model = attention_model(eager(RULES[rule]))
    for length in (11, 5000):
        at = torch.arange(length)
        pairs = int(RULES[rule](at[:, None], at).sum())
        assert flopsight.flops(model, seq_len=length).model_flops == 6 * 2 * 8 * pairs


def test_any_other_mask_is_counted_at_the_traced_size():
    model = attention_model(eager(lambda q, k: q % 3 == k % 3))
    count = flopsight.flops(model, seq_len=9)
    assert count.model_flops == 6 * 2 * 8 * 27
    assert (tiny.codes(count), count.gaps) == (["counted-at-one-size"], ())
    assert "to 20,000" in flopsight.flops(model, seq_len=20_000).gaps[0]


def test_sparse_attention_costs_the_keys_that_it_picks():
    def attend(q, at):
        causal = at[:, None] >= at
        index = (q[:, :1] @ q[:, :1].mT).detach().masked_fill(~causal, float("-inf"))
        picked = torch.zeros_like(index, dtype=torch.bool).scatter(-1, index.topk(4).indices, True)
        return (q @ q.mT).masked_fill(~(picked & causal), float("-inf")).softmax(-1) @ q

    count = flopsight.flops(attention_model(attend), seq_len=8)
    assert (count.model_flops, count.gaps) == (2 * 4 * 36 + 6 * 2 * 8 * 26, ())


def test_a_mask_that_depends_on_the_weights_is_a_gap():
    def attend(q, at):
        scores = q @ q.mT
        return scores.masked_fill(scores < 0, -1e9).softmax(-1) @ q

    count = flopsight.flops(attention_model(attend), seq_len=9)
    assert count.model_flops == 6 * 2 * 8 * 81
    assert "a mask that depends on the data" in count.gaps[0]


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    raise RuntimeError("this kernel needs a GPU")


def test_attention_kernels_that_bypass_the_dispatcher():
    def flash(q, at):
        q = q.transpose(1, 2)
        return flash_attn_func(q, q, q, causal=True, window_size=(3, 0))

    blocks = create_block_mask(lambda b, h, q, k: (k <= q) & (q - k < 4), None, None, 8, 8, "cpu")
    for attend in (flash, lambda q, at: flex_attention(q, q, q, block_mask=blocks)):
        assert flopsight.flops(attention_model(attend), seq_len=8).model_flops == 6 * 2 * 8 * 26


@torch.library.custom_op("example::opaque", mutates_args=())
def opaque(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w


def test_an_unknown_operator_and_an_unseen_weight_are_named_gaps():
    model = Function(
        lambda self, x: opaque(torch.fft.fft(x).real, self.w),
        w=torch.ones(4, 4),
        spare=nn.Linear(4, 4),
    )
    assert flopsight.flops(model, inputs=torch.ones(2, 4)).gaps == (
        "the operator aten::_fft_r2c, which has no formula",
        "the operator example::opaque, which has no formula",
        "weights that no visible operator used: spare",
    )


def test_only_the_gradients_that_are_needed_count():
    def forward(self, x):
        with torch.no_grad():
            teacher = self.teacher(x)
        hidden = self.second(self.first(x))
        return {"loss": (hidden - teacher).sum(), "probe": self.probe(hidden)}

    parts = {name: nn.Linear(4, 4) for name in ("teacher", "first", "second", "probe")}
    parts["second"].requires_grad_(False)
    count = flopsight.flops(Function(forward, **parts), inputs=torch.ones(3, 4))
    assert [(entry.component, entry.pass_) for entry in count.entries] == [
        ("teacher", "forward"),
        ("first", "forward"),
        ("first", "weight_grad"),
        ("second", "forward"),
        ("second", "input_grad"),
        ("probe", "forward"),
    ]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_recompute_and_not_model_work(reentrant):
    def forward(self, x):
        return checkpoint(self.inner, self.outer(x), use_reentrant=reentrant)

    inner = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4))
    count = flopsight.flops(
        Function(forward, outer=nn.Linear(4, 4), inner=inner), inputs=torch.ones(1, 4)
    )
    assert count.model_flops == 4 * 16 + 6 * 48
    assert count.hardware_flops_per_token == count.model_flops + 2 * 48


def test_compiled_code_stays_compiled_and_is_not_compiled_again():
    graphs, runs = [], []

    def backend(graph, example):
        graphs.append(graph)
        return lambda *args: runs.append(1) or graph(*args)

    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.ones(2, 4)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    compiled(x)
    assert flopsight.flops(compiled, inputs=x).model_flops == 4 * 2 * 16
    compiled(x)
    assert (len(graphs), len(runs)) == (1, 2)


def test_a_live_module_outranks_its_config():
    model = tiny.model()
    assert flopsight.flops(model, seq_len=9).origin == "config"
    del model.model.layers[1]
    count = flopsight.flops(model, seq_len=9)
    assert (count.origin, count.model_flops) == ("traced", 9 * 6 * (7680 + 3200) + 45 * 384)


def test_example_inputs_bring_their_padding():
    count = flopsight.flops(tiny.model(model_type="granite"), inputs=tiny.batch(3, 7))
    assert (count.origin, count.model_flops) == ("traced", tiny.exact(3, 7))


def test_a_config_with_no_reader_is_traced(cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**tiny.CONFIG, "model_type": "granite"}))
    count = cli("flops", tmp_path, "--seq-len 100k")
    assert (count["origin"], count["gaps"]) == ("traced", [])
    assert count["model_flops"] == tiny.exact(102_400)


@pytest.mark.parametrize("model_type", ["granite", "not_in_transformers"])
def test_no_config_runs_remote_code(tmp_path, model_type):
    witness = tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(witness)!r}, 'w')")
    config = {
        **tiny.CONFIG,
        "model_type": model_type,
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        "architectures": ["pipeline"],
        "trust_remote_code": True,
        "attn_implementation": "example/kernel",
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    if model_type == "granite":
        assert flopsight.flops(tmp_path, seq_len=5).model_flops == tiny.exact(5)
    else:
        with pytest.raises(flopsight.InputError, match="never run"):
            flopsight.flops(tmp_path)
    assert not witness.exists()


def test_a_module_that_cannot_run_is_refused_with_its_error():
    with pytest.raises(flopsight.InputError, match="cannot be traced: RuntimeError"):
        flopsight.flops(nn.Linear(4, 4), inputs=torch.ones(2, 5))
    with pytest.raises(flopsight.InputError, match="inputs="):
        flopsight.flops(nn.Linear(4, 4))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_cuda_attention_kernels(kernel):
    attend = needs_values(lambda self, q: F.scaled_dot_product_attention(q, q, q, is_causal=True))
    model = Function(attend, guard=torch.ones(())).cuda()
    with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, kernel)):
        q = torch.ones(1, 2, 128, 64, device="cuda", dtype=torch.float16)
        assert forward_flops(model, q) == 2 * 2 * 128 * (128 * 129 // 2)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_cuda_attention_operators_by_their_meta_kernels(kernel):
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")
    extra = () if kernel == "flash" else (None, False)
    model = Function(lambda self, q: operator(q, q, q, *extra, is_causal=True)[0])
    q = torch.ones(1, 2, 128, 64, dtype=torch.float16)
    assert forward_flops(model, q) == 2 * 2 * 128 * (128 * 129 // 2)
