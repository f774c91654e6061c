"""Ways of writing a model that make a trace wrong without a sign. Each is right, or a gap."""

from collections import OrderedDict, namedtuple
from functools import lru_cache
from types import SimpleNamespace

import pytest
import torch
import torch.nn.attention.flex_attention as flex
import torch.nn.functional as F
import transformers
from support import tiny
from support.modules import Function, attention_model, eager, needs_values
from torch import nn

import flopsight

compiled_flex = torch.compile(flex.flex_attention)
TABLES, LOSSES = {}, []


@lru_cache
def ramp(length):
    return torch.arange(length).float()


class Rope:
    length, table = 0, None

    def __call__(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.ones(len(x), 1, device=x.device)
        return x * self.table


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.rope = nn.Linear(4, 4), Rope()

    def forward(self, x):
        table = TABLES.setdefault(4, torch.ones(4))
        out = self.rope(self.linear(x)) * ramp(4) * table
        LOSSES.append(out.sum())
        return out


def test_a_trace_leaves_no_tensor_in_caches_globals_or_helpers():
    model = Caching()
    assert flopsight.flops(model, inputs=torch.ones(3, 4)).model_flops == 4 * 3 * 16
    assert (TABLES, LOSSES, model.rope.length) == ({}, [], 0)
    assert model(torch.ones(3, 4))[:, 0].tolist() == [0, 0, 0]


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return torch.empty_like(x)


def test_a_kernel_outside_the_dispatcher_is_a_gap_and_passes_the_gradient_on():
    model = Function(
        lambda self, x: self.b(Kernel.apply(self.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 2)
    )
    count = flopsight.flops(model, inputs=torch.ones(3, 4))
    assert count.model_flops == 3 * (4 * 16 + 6 * 8)
    assert count.gaps == ("a kernel that bypasses PyTorch's dispatcher, in the model",)


@pytest.mark.parametrize(
    "use",
    [
        lambda hidden: hidden.relu() + torch.arange(4.0, out=torch.empty(4)),
        lambda hidden: torch.add(hidden.detach(), torch.ones(4), out=torch.empty(3, 4)),
    ],
)
def test_an_output_argument_hides_no_kernel_outside_the_dispatcher(use):
    def flops(kernel):
        model = Function(lambda self, x: use(kernel(self.a(x))), a=nn.Linear(4, 4))
        return flopsight.flops(model, inputs=torch.ones(3, 4), phase="prefill")

    assert flops(Kernel.apply).gaps == (
        "a kernel that bypasses PyTorch's dispatcher, in the model",
    )
    assert flops(torch.relu).gaps == ()


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        logits = x @ weight.T
        error = logits.softmax(-1)
        context.save_for_backward(error @ weight, error.T @ x)
        return logits.logsumexp(-1).sum()


def test_gradients_that_a_fused_loss_makes_early_count_once():
    model = Function(
        lambda self, x: FusedLoss.apply(self.a(x), self.w), a=nn.Linear(4, 4), w=torch.ones(9, 4)
    )
    assert flopsight.flops(model, inputs=torch.ones(3, 4)).model_flops == 3 * (4 * 16 + 6 * 36)


def window_pairs(length, width):
    return sum(min(row + 1, width) for row in range(length))


def test_a_wide_window_that_is_only_a_number_in_the_code():
    model = attention_model(eager(lambda q, k: (k <= q) & (q - k < 4100)))
    assert flopsight.flops(model, seq_len=5000).model_flops == 96 * window_pairs(5000, 4100)


def test_a_meter_sees_a_window_that_is_wider_than_its_first_batch():
    model = attention_model(eager(lambda q, k: (k <= q) & (q - k < 20)))
    with flopsight.Meter(model, peak_tflops=1) as meter:
        for length in (8, 50):
            ids = torch.ones(1, length, dtype=torch.long)
            model(ids).sum().backward()
            meter.step(ids)
    assert meter.report().total_model_flops == 96 * (36 + window_pairs(50, 20))


def test_a_meter_follows_sizes_that_change_under_attention_without_tokens():
    model = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
    with flopsight.Meter(model, peak_tflops=1) as meter:
        for length in (2, 3):
            batch = torch.ones(5, length, 8, requires_grad=True)
            model(batch).sum().backward()
            meter.step(batch)
    # Six 8 × 8 matrices for each position, and two products of width 8 for each pair.
    assert meter.report().total_model_flops == 6 * 5 * (6 * 64 * (2 + 3) + 16 * (4 + 9))


def test_made_up_ids_are_not_padding():
    def forward(self, ids):
        q = self.embed(ids)
        return (q @ q.mT).masked_fill((ids == 0)[:, None], -1e9).softmax(-1) @ q

    model = Function(forward, embed=nn.Embedding(10, 8))
    assert flopsight.flops(model, seq_len=9).model_flops == 96 * 81


def test_a_model_that_takes_the_length_first_is_not_counted_at_one_key_in_silence():
    model = nn.Sequential(nn.Embedding(10, 8), nn.TransformerEncoderLayer(8, 2, 8))
    assert "(length, batch)" in flopsight.flops(model, seq_len=9).gaps[0]


class Nano(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lm_head = nn.Embedding(10, 4), nn.Linear(4, 10)

    def forward(self, idx, targets=None):
        x = self.embed(idx)
        if targets is None:
            return self.lm_head(x[:, [-1]]), None
        logits = self.lm_head(x)
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@pytest.mark.parametrize("size", [{"seq_len": 6}, {"inputs": torch.ones(1, 6).long()}])
def test_a_head_that_needs_targets_gets_them_in_training_alone(size):
    assert flopsight.flops(Nano(), **size).model_flops == 6 * 6 * 40
    assert flopsight.flops(Nano(), phase="prefill", **size).model_flops == 2 * 40


@pytest.mark.parametrize(
    "hide",
    [
        lambda scores, allowed: scores.masked_fill(~allowed, -1e3),
        lambda scores, allowed: scores + (~allowed) * -500.0,
        lambda scores, allowed: torch.minimum(scores, torch.where(allowed, torch.inf, -torch.inf)),
    ],
)
def test_other_spellings_of_a_mask(hide):
    model = attention_model(lambda q, at: hide(q @ q.mT, at[:, None] >= at).softmax(-1) @ q)
    count = flopsight.flops(model, seq_len=9)
    assert (count.model_flops, count.gaps) == (96 * 45, ())


def test_scores_with_no_softmax_that_can_be_followed_are_a_gap():
    def attend(q, at):
        weights = (q @ q.mT).exp() * (at[:, None] >= at)
        return weights / weights.sum(-1, keepdim=True) @ q

    assert "any mask on the scores" in flopsight.flops(attention_model(attend), seq_len=9).gaps[0]


@pytest.mark.parametrize("alias", [False, True])
def test_flex_attention_by_any_name_with_a_mask_made_on_the_spot(alias):
    class Attention(nn.Module):
        def forward(self, q):
            blocks = flex.create_block_mask(lambda b, h, q, k: k <= q, None, None, 8, 8, q.device)
            return (compiled_flex if alias else flex.flex_attention)(q, q, q, block_mask=blocks)

    count = flopsight.flops(Attention(), inputs=torch.ones(1, 2, 8, 4), phase="prefill")
    assert (count.model_flops, count.gaps) == (2 * 2 * 8 * 36, ())


def mixture(run, choose=lambda scores: scores.topk(2), **experts):
    def forward(self, x):
        return choose(self.router(x))[0].sum() * run(self, x)

    return Function(forward, router=nn.Linear(8, 5, bias=False), **experts)


@pytest.mark.parametrize(
    "model",
    [
        mixture(
            lambda self, x: sum(x @ w for w in self.bank),
            bank=nn.ParameterList(torch.ones(8, 8) for _ in range(5)),
        ),
        mixture(lambda self, x: x[:6].expand(5, 6, 8) @ self.bank, bank=torch.ones(5, 8, 8)),
    ],
    ids=["a list of parameters", "buffers with spare capacity"],
)
def test_experts_are_charged_for_the_tokens_that_chose_them(model):
    count = flopsight.flops(model, inputs=torch.ones(10, 8), phase="prefill")
    assert (count.model_flops, count.gaps) == (2 * 10 * (40 + 2 * 64), ())


@pytest.mark.parametrize(
    ("choose", "bank"), [(lambda s: s.topk(2), (8, 40)), (lambda s: s.sort(), (5, 8, 8))]
)
def test_a_choice_that_cannot_be_matched_with_its_experts_is_a_gap(choose, bank):
    model = mixture(lambda self, x: x @ self.bank, choose, bank=torch.ones(bank))
    assert "which weights the routing" in flopsight.flops(model, inputs=torch.ones(10, 8)).gaps[0]


@pytest.mark.parametrize(
    "pack",
    [
        lambda a, b: SimpleNamespace(a=a, b=b),
        lambda a, b: [OrderedDict(a=a, b=b)],
        lambda a, b: (torch.distributions.Normal(a, 1), b),
        lambda a, b: {"logits": a, "aux_logits": b},
        lambda a, b: {"loss": a.sum(), "aux_loss": b.sum()},
    ],
)
def test_outputs_in_any_container_have_a_backward_pass(pack):
    model = Function(
        lambda self, x: pack(self.a(x), self.b(x)), a=nn.Linear(4, 4), b=nn.Linear(4, 2)
    )
    count = flopsight.flops(model, inputs=torch.ones(3, 4))
    assert (count.model_flops, count.gaps) == (4 * 3 * 24, ())


def test_a_result_that_is_kept_and_not_returned_is_a_gap():
    def forward(self, x):
        self.kept = self.b(x)
        return self.a(x)

    model = Function(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 2))
    assert "the backward pass of b" in flopsight.flops(model, inputs=torch.ones(3, 4)).gaps[0]


@pytest.mark.parametrize("wrap", [lambda f: f, needs_values], ids=["meta", "cpu"])
def test_a_named_tuple_as_an_argument(wrap):
    forward = wrap(lambda self, x, pair: self.a(pair.x))
    model = Function(forward, a=nn.Linear(4, 4), guard=torch.ones(()))
    inputs = torch.ones(3, 4), namedtuple("Pair", "x y")(torch.ones(3, 4), None)
    assert flopsight.flops(model, inputs=inputs).model_flops == 4 * 3 * 16


def test_a_transformers_model_whose_forward_is_the_users():
    class Twice(transformers.LlamaForCausalLM):
        def forward(self, input_ids):
            return super().forward(input_ids).logits + super().forward(input_ids).logits

    assert flopsight.flops(Twice(tiny.model().config), seq_len=9).model_flops == 2 * tiny.exact(9)


def test_a_call_that_changes_the_mask_or_the_head():
    ids = torch.ones(1, 9).long()
    whole = {"input_ids": ids, "attention_mask": torch.ones(1, 1, 9, 9, dtype=torch.bool)}
    last = {"input_ids": ids, "logits_to_keep": 1}
    model = tiny.model()
    assert flopsight.flops(model, inputs=whole).model_flops == tiny.exact(9) + 36 * tiny.PER_PAIR
    assert flopsight.flops(model, inputs=last).model_flops == tiny.exact(9) - 8 * 6 * 3200


def test_a_decoder_made_bidirectional():
    count = flopsight.flops({**tiny.CONFIG, "is_causal": False}, seq_len=9)
    assert count.model_flops == 9 * tiny.PER_TOKEN + 81 * tiny.PER_PAIR


def test_a_config_with_code_of_its_own_says_that_it_was_not_run():
    config = {**tiny.CONFIG, "auto_map": {"AutoModel": "own.Model"}}
    assert tiny.codes(flopsight.flops(config, seq_len=9)) == ["remote-code-ignored"]
