"""Attention in the kernels of flash-attn, Transformer Engine and flex attention.

The expected pairs are counted one by one, from the mask that each call means.
"""

import random
import sys
from inspect import signature
from itertools import accumulate

import pytest
import torch
from support import cuda_kernels, tiny
from support.cuda_kernels import flex_kernel_backend
from support.metering import descend, metered, sgd
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

from flopsight.meter.kernels import flex_attention, transformer_engine
from flopsight.meter.live.observation import sampling
from flopsight.pytorch import patching

HEADS, KV_HEADS, HEAD_DIM, LENGTH, STEPS = 4, 2, 16, 48, 30
WIDTH = HEADS * HEAD_DIM
QKV_WIDTH = (HEADS + 2 * KV_HEADS) * HEAD_DIM
NO_WINDOW = (-1, -1)
KERNELS = [
    cuda_kernels.flash_attention_2,
    cuda_kernels.flash_attention_3,
    cuda_kernels.flash_attention_4,
    cuda_kernels.transformer_engine_attention,
]
MASKS = [(True, NO_WINDOW), (True, (5, 0)), (False, NO_WINDOW), (False, (3, 3))]


@pytest.fixture(autouse=True)
def libraries(monkeypatch):
    cuda_kernels.register_operators()
    for name, module in cuda_kernels.modules().items():
        monkeypatch.setitem(sys.modules, name, module)


@pytest.fixture
def few_observed(monkeypatch):
    """Most steps must be priced from their batches alone."""
    monkeypatch.setattr(sampling, "_EARLY_ALLOWANCE_S", 0)


class Attender(nn.Module):
    """An embedding, one projection, and `attend(query, key, value, **arguments)`."""

    def __init__(self, attend):
        super().__init__()
        self.embed = nn.Embedding(10, WIDTH)
        self.qkv = nn.Linear(WIDTH, QKV_WIDTH, bias=False)
        self.attend = attend

    def forward(self, input_ids, **arguments):
        heads = self.qkv(self.embed(input_ids)).unflatten(-1, (-1, HEAD_DIM))
        return self.attend(*heads.split([HEADS, KV_HEADS, KV_HEADS], -2), **arguments)


def pairs(length, causal=True, window=NO_WINDOW):
    left, right = (length if reach < 0 else reach for reach in window)
    ahead = 0 if causal else right
    return sum(-left <= key - query <= ahead for query in range(length) for key in range(length))


def flops(lengths, *mask, passes=3):
    attention = sum(4 * WIDTH * pairs(length, *mask) for length in lengths)
    return passes * (attention + 2 * sum(lengths) * WIDTH * QKV_WIDTH)


def documents(step, length=LENGTH):
    generator = random.Random(step)
    ends = [*sorted(generator.sample(range(1, length), generator.randrange(5))), length]
    return [end - start for start, end in zip([0, *ends], ends, strict=False)]


def offsets_of(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def positions_of(lengths):
    return torch.cat([torch.arange(length) for length in lengths])


def ids(*shape):
    return torch.randint(10, shape)


def train(attend, call_in_step, steps=STEPS):
    with metered() as job:
        model = Attender(attend)
        optimizer = sgd(model)
        for step in range(steps):
            descend(optimizer, call_in_step(model, step))
    return job.report


def assert_exact(report, expected):
    assert (report.gaps, report.mfu_range) == ((), None)
    assert report.total_model_flops == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_rows_are_counted_by_the_kernels_flags(kernel, mask):
    report = train(
        lambda *qkv: kernel(*qkv, None, *mask), lambda model, _: model(ids(2, LENGTH)), 4
    )
    assert_exact(report, 4 * flops([LENGTH] * 2, *mask))


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kernel", [*KERNELS, cuda_kernels.torch_varlen])
def test_packed_documents_are_counted_in_steps_that_are_not_observed(few_observed, kernel, mask):
    def attend(*qkv, positions):
        starts = (positions == 0).nonzero().flatten().tolist()
        return kernel(*qkv, torch.tensor([*starts, LENGTH], dtype=torch.int32), *mask)

    report = train(
        attend, lambda model, n: model(ids(LENGTH), positions=positions_of(documents(n)))
    )
    assert_exact(report, sum(flops(documents(step), *mask) for step in range(STEPS)))
    assert report.count_check.steps < STEPS / 2


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_batch_that_is_unpadded_for_the_kernel(few_observed, kernel):
    def attend(*qkv, attention_mask):
        offsets = offsets_of(attention_mask.sum(1).tolist())
        return kernel(*(each[attention_mask == 1] for each in qkv), offsets, True, NO_WINDOW)

    def call(model, step):
        mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [step + 1]])
        return model(ids(2, LENGTH), attention_mask=mask.long())

    assert_exact(train(attend, call), sum(flops([LENGTH, step + 1]) for step in range(STEPS)))


def test_documents_that_the_model_finds_itself_give_a_range_that_holds():
    steps = iter(range(200))

    def attend(*qkv):
        offsets = offsets_of(documents(next(steps)))
        return cuda_kernels.flash_attention_2(*qkv, offsets, True, NO_WINDOW)

    report = train(attend, lambda model, _: model(ids(LENGTH)), 200)
    expected = sum(flops(documents(step)) for step in range(200))
    low, high = report.mfu_range or (1, 1)
    assert report.total_model_flops == pytest.approx(expected, rel=(high - low) / (high + low))
    assert report.total_model_flops == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_that_is_recomputed_is_in_hfu_alone(kernel, reentrant):
    class Layer(nn.Module):
        def forward(self, *qkv):
            return kernel(*(2 * each for each in qkv), None, True, NO_WINDOW).square()

    def attend(*qkv):
        return checkpoint(Layer(), *qkv, use_reentrant=reentrant)

    report = train(attend, lambda model, _: model(ids(1, LENGTH)), 6)
    assert_exact(report, 6 * flops([LENGTH]))
    recomputed = 4 * WIDTH * pairs(LENGTH)
    assert report.hfu / report.mfu == pytest.approx(1 + recomputed / flops([LENGTH]))


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_before_the_first_trained_weight_has_no_backward_pass(kernel):
    with metered() as job:
        frozen = Attender(lambda *qkv: kernel(*qkv, None, True, NO_WINDOW).reshape(-1, WIDTH))
        model = nn.Sequential(frozen.requires_grad_(False), nn.Linear(WIDTH, 1, bias=False))
        optimizer = sgd(model)
        for _ in range(4):
            descend(optimizer, model(ids(1, LENGTH)))
    assert_exact(job.report, 4 * (flops([LENGTH], passes=1) + 2 * 2 * LENGTH * WIDTH))


def test_packed_keys_and_values_have_their_gradients():
    """`flash_attn_kvpacked_func` gives its operator detached slices."""
    operators = torch.ops.flash_attn

    class KVPacked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, query, packed):
            inputs = query, packed[:, :, 0].detach(), packed[:, :, 1].detach()
            out = operators._flash_attn_forward(*inputs, True, *NO_WINDOW)
            ctx.save_for_backward(*inputs, out)
            return out

        @staticmethod
        def backward(ctx, gradient):
            own = operators._flash_attn_backward(gradient, *ctx.saved_tensors, True, *NO_WINDOW)
            return own[0], torch.stack(own[1:], 2)

    def attend(query, key, value):
        return KVPacked.apply(query, torch.stack([key, value], 2))

    assert_exact(train(attend, lambda model, _: model(ids(2, LENGTH)), 4), 4 * flops([LENGTH] * 2))


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_window_with_unlike_sides_gives_a_lower_bound(kernel):
    def attend(*qkv):
        return kernel(*qkv, None, False, (2, -1))

    report = train(attend, lambda model, _: model(ids(2, LENGTH)), 4)
    assert any("asymmetric window" in gap for gap in report.gaps)


def test_fewer_queries_than_keys_are_the_last_of_the_sequence():
    def attend(query, key, value):
        return cuda_kernels.flash_attention_2(query[:, -8:], key, value, None, True, NO_WINDOW)

    report = train(attend, lambda model, _: model(ids(1, LENGTH)), 4)
    assert_exact(report, 4 * (flops([LENGTH]) - 12 * WIDTH * pairs(LENGTH - 8)))


def test_a_mask_that_cannot_be_read_gives_a_lower_bound():
    def attend(*qkv):
        return cuda_kernels.flash_attention_4(*qkv, None, False, NO_WINDOW, mask_mod=len)

    report = train(attend, lambda model, _: model(ids(1, LENGTH)), 4)
    (gap,) = report.gaps
    assert "flash attention with mask_mod" in gap
    assert report.mfu is None


def test_a_version_with_other_arguments_is_named_and_not_guessed_at():
    def renamed(queries, keys, values, **_):
        return queries.clone(), None

    sys.modules["flash_attn.cute.interface"]._flash_attn_fwd = renamed
    kernel = cuda_kernels.flash_attention_4
    report = train(lambda *qkv: kernel(*qkv, None, *MASKS[0]), lambda m, _: m(ids(1, LENGTH)), 4)
    (gap,) = report.gaps
    assert "_flash_attn_fwd, whose arguments are not understood in this version" in gap
    assert report.mfu is None


@pytest.mark.parametrize("order", ["bshd", "bhsd"])
def test_an_attention_function_of_the_jobs_own_in_either_layout(order):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, query, key, value):
            ctx.causal = True
            return query + key + value

        @staticmethod
        def backward(ctx, gradient):
            return gradient, gradient, gradient

    def attend(query, *_):
        query = query.transpose(1, 2) if order == "bhsd" else query
        return Fused.apply(query * 1, query * 2, query * 3)

    assert_exact(train(attend, lambda model, _: model(ids(2, LENGTH)), 4), 4 * flops([LENGTH] * 2))


@pytest.mark.parametrize(("tp_size", "sequence_parallel"), [(1, False), (2, False), (2, True)])
def test_transformer_engines_mlp_is_two_matmuls_on_the_gathered_tokens(tp_size, sequence_parallel):
    with metered() as job:
        model = nn.Sequential(cuda_kernels.LayerNormMLP(8, 32, tp_size, sequence_parallel))
        optimizer = sgd(model)
        for _ in range(4):
            descend(optimizer, model(torch.ones(6 // tp_size if sequence_parallel else 6, 8)))
    assert_exact(job.report, 4 * 6 * 6 * 2 * 8 * 32 // tp_size)


@pytest.fixture
def flex_trains(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    torch._dynamo.reset()


def document_mask(lengths, window=None, block_size=16):
    owner = torch.repeat_interleave(torch.tensor(lengths))
    reach = window or len(owner)

    def allows(row, head, query, key):
        return (owner[query] == owner[key]) & (key <= query) & (query - key < reach)

    size = len(owner)
    return flex.create_block_mask(allows, 1, None, size, size, "cpu", BLOCK_SIZE=block_size)


def attend_by_flex(*qkv, block_mask=None, positions=None, run=flex.flex_attention):
    return run(*(each.transpose(1, 2) for each in qkv), block_mask=block_mask, enable_gqa=True)


def call_packed(model, lengths, window=None):
    with patching.hidden_from_the_job():
        mask = document_mask(lengths, window)
    return model(ids(1, sum(lengths)), positions=positions_of(lengths)[None], block_mask=mask)


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("compiled", ["kernel", "layer", "checkpointed layer"])
def test_compiled_flex_attention_is_counted_by_its_mask(
    flex_trains, few_observed, compiled, window
):
    def checkpointed(*qkv, **arguments):
        return checkpoint(attend_by_flex, *qkv, **arguments, use_reentrant=False)

    def with_compiled_kernel(*qkv, **arguments):
        return attend_by_flex(*qkv, **arguments, run=kernel)

    kernel = torch.compile(flex.flex_attention, backend=flex_kernel_backend)
    attend = {
        "kernel": with_compiled_kernel,
        "layer": torch.compile(attend_by_flex, backend=flex_kernel_backend),
        "checkpointed layer": torch.compile(checkpointed, backend=flex_kernel_backend),
    }[compiled]
    report = train(attend, lambda model, step: call_packed(model, documents(step), window))
    mask = (True, (window - 1, 0) if window else NO_WINDOW)
    assert_exact(report, sum(flops(documents(step), *mask) for step in range(STEPS)))
    assert report.count_check.steps < STEPS / 2


def test_flex_attention_with_dynamic_shapes(flex_trains):
    attend = torch.compile(attend_by_flex, backend=flex_kernel_backend, dynamic=True)
    batches = [documents(step, 40 + 16 * step) for step in range(6)]
    report = train(attend, lambda model, step: call_packed(model, batches[step]), 6)
    assert_exact(report, sum(map(flops, batches)))


def test_flex_attention_with_no_mask(flex_trains):
    attend = torch.compile(attend_by_flex, backend=flex_kernel_backend)
    report = train(attend, lambda model, _: model(ids(2, LENGTH)), 4)
    assert_exact(report, 4 * flops([LENGTH] * 2, False))


def test_a_mask_that_is_given_by_its_blocks_alone(flex_trains):
    """Each block of 16 queries sees its own keys, and those of the first block."""
    counts = torch.tensor([[[1, 2, 2]]], dtype=torch.int32)
    indices = torch.tensor([[[[0, 1, 2], [0, 1, 2], [0, 2, 1]]]], dtype=torch.int32)
    mask = flex.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=16)
    attend = torch.compile(attend_by_flex, backend=flex_kernel_backend)
    report = train(attend, lambda model, _: model(ids(1, LENGTH), block_mask=mask), 4)
    assert_exact(report, 4 * (12 * WIDTH * 5 * 16**2 + 6 * LENGTH * WIDTH * QKV_WIDTH))


def test_a_vast_mask_is_read_for_some_queries_and_still_matched(flex_trains, monkeypatch):
    monkeypatch.setattr(flex_attention, "_MOST_PAIRS", 2**12)
    monkeypatch.setattr(flex_attention, "_LEAST_QUERIES", 100)
    attend = torch.compile(attend_by_flex, backend=flex_kernel_backend)
    batches = [documents(step, 512) for step in range(4)]
    report = train(attend, lambda model, step: call_packed(model, batches[step]), 4)
    assert_exact(report, sum(map(flops, batches)))


def test_a_mask_that_compiled_code_makes_gives_a_lower_bound(flex_trains):
    def attend(*qkv, positions):
        owner = (positions[0] == 0).cumsum(0)
        mask = flex.create_block_mask(
            lambda row, head, query, key: owner[query] == owner[key], 1, 1, LENGTH, LENGTH, "cpu"
        )
        return attend_by_flex(*qkv, block_mask=mask)

    def call(model, step):
        return model(ids(1, LENGTH), positions=positions_of(documents(step))[None])

    report = train(torch.compile(attend, backend=flex_kernel_backend), call, 4)
    (gap,) = report.gaps
    assert "whose mask is made in compiled code" in gap
    assert report.mfu is None


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_teacher_with_torchs_own_flex_attention(backend):
    torch._dynamo.reset()
    with metered() as job:
        teacher = Attender(torch.compile(attend_by_flex, backend=backend)).requires_grad_(False)
        student = nn.Linear(HEAD_DIM, 1, bias=False)
        optimizer = sgd(student)
        for step in range(4):
            descend(optimizer, student(call_packed(teacher, documents(step))))
    by_teacher = sum(flops(documents(step), passes=1) for step in range(4))
    assert_exact(job.report, by_teacher + 4 * 2 * 2 * LENGTH * WIDTH)
    assert "count-has-gaps" not in tiny.codes(job.report)


def test_unseen_attention_in_a_split_model_gives_a_lower_bound():
    """A whole model's would be taken from its config."""
    import transformers

    def attend(module, query, key, value, *_, **__):
        return (query + key.mean() + value.mean()).transpose(1, 2), None

    transformers.AttentionInterface.register("own_kernel", attend)
    model = tiny.model(attn_implementation="own_kernel")
    model.lm_head.requires_grad_(False)
    with metered(options={"ep": 2}) as job:
        optimizer = sgd(model)
        for _ in range(4):
            descend(optimizer, model(ids(2, 8)).logits)
    assert job.report.gaps == ("attention in a kernel that bypasses PyTorch's dispatcher",)


@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
def test_transformer_engines_attention_is_shared_by_the_context_parallel_ranks(layout, monkeypatch):
    """Each of four ranks passes its own 8 positions, and together they attend over 32."""
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: 4)
    layer = cuda_kernels.DotProductAttention(layout, cp_group=object())
    inputs = torch.zeros({"sbhd": (8, 3, 2, 16), "bshd": (3, 8, 2, 16)}[layout])
    arguments = signature(layer.forward).bind(inputs, inputs, inputs)
    arguments.apply_defaults()
    work = transformer_engine._attention({"self": layer, **arguments.arguments})
    assert (work.matmul.flops, work.ranks) == (4 * 3 * 2 * 16 * 32**2, 4)
