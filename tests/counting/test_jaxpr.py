"""The count of a JAX function, against derivations by hand."""

import random
from functools import partial

import numpy as np
import pytest
from pytest import approx

import flopsight
from flopsight.counting.jaxpr.program import count_program
from flopsight.counting.jaxpr.walk import Walk

jax = pytest.importorskip("jax")
self_check = pytest.importorskip("flopsight.counting.jaxpr.self_check")
jnp, lax = jax.numpy, jax.lax

ROWS, WIDTH, LAYERS = 8, 16, 6
PRODUCT = 2 * ROWS * WIDTH * WIDTH
HEADS, LENGTH, HEAD = 4, 256, 128


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def count(function, *inputs):
    return flopsight.flops(function, inputs=inputs)


def recomputed(counted):
    return sum(entry.flops for entry in counted.entries if entry.pass_ == "recompute")


def layer(x, weight):
    return jnp.tanh(x @ weight), None


def unrolled(weights, x, layer=layer):
    for weight in weights:
        x, _ = layer(x, weight)
    return x.sum()


def scanned(weights, x, layer=layer):
    return lax.scan(layer, x, weights)[0].sum()


@pytest.mark.parametrize("model", [unrolled, scanned])
@pytest.mark.parametrize("has_remat", [False, True])
def test_a_stack_counts_three_passes_and_its_recompute_apart(model, has_remat):
    loss = partial(model, layer=jax.checkpoint(layer) if has_remat else layer)
    inputs = array(LAYERS, WIDTH, WIDTH), array(ROWS, WIDTH)
    counted = count(jax.jit(jax.value_and_grad(loss, (0, 1))), *inputs)
    assert (counted.model_flops, counted.phase) == (3 * LAYERS * PRODUCT, "train")
    passes = {entry.pass_: entry.flops for entry in counted.entries}
    assert passes["input_grad"] == passes["weight_grad"] == LAYERS * PRODUCT
    assert recomputed(counted) == has_remat * LAYERS * PRODUCT
    assert count(loss, *inputs).model_flops == LAYERS * PRODUCT


def test_a_matmul_that_no_result_needs_is_left_out():
    square = array(WIDTH, WIDTH)
    assert (
        count(lambda x, w: (x @ w, x @ w.T)[0], array(ROWS, WIDTH), square).model_flops == PRODUCT
    )


def test_each_row_of_a_ragged_dot_meets_one_expert():
    def loss(x, experts, sizes):
        return (lax.ragged_dot(x, experts, sizes) ** 2).sum()

    inputs = array(ROWS, WIDTH), array(4, WIDTH, WIDTH), array(4, dtype="int32")
    assert count(jax.grad(loss, (0, 1)), *inputs).model_flops == 3 * PRODUCT


@pytest.mark.parametrize("seed", range(30))
def test_a_convolutions_gradients_each_cost_what_it_does(seed):
    draw = random.Random(seed)
    side, kernel, stride = draw.randint(1, 14), draw.choice([1, 3, 4, 7]), draw.randint(1, 3)
    groups, padding = draw.choice([1, 2, 4]), draw.choice(["SAME", "VALID"][: 1 + (side > kernel)])

    def loss(x, w):
        return (
            lax.conv_general_dilated(x, w, (stride,) * 2, padding, feature_group_count=groups) ** 2
        ).sum()

    out = -(-side // stride) if padding == "SAME" else (side - kernel) // stride + 1
    forward = 2 * 3 * out**2 * 8 * (4 // groups) * kernel**2
    inputs = array(3, 4, side, side), array(8, 4 // groups, kernel, kernel)
    counted = count(jax.grad(loss, (0, 1)), *inputs)
    passes = {entry.pass_: entry.flops for entry in counted.entries}
    assert passes == dict.fromkeys(("forward", "input_grad", "weight_grad"), forward)


def test_a_pallas_kernel_runs_at_each_point_of_its_grid():
    from jax.experimental import pallas

    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    rows = pallas.BlockSpec((ROWS // 4, WIDTH), lambda i: (i, 0))
    whole = pallas.BlockSpec((WIDTH, WIDTH), lambda i: (0, 0))
    call = pallas.pallas_call(
        kernel, array(ROWS, WIDTH), grid=4, in_specs=[rows, whole], out_specs=rows
    )
    assert count(call, array(ROWS, WIDTH), array(WIDTH, WIDTH)).model_flops == PRODUCT


@pytest.mark.parametrize(
    "embed", [lambda table, ids: table[ids], lambda table, ids: jax.nn.one_hot(ids, 50) @ table]
)
def test_an_embedding_gives_tokens_and_no_flops(embed):
    def loss(table, weight, ids):
        return ((embed(table, ids) @ weight) ** 2).sum()

    inputs = array(50, WIDTH), array(WIDTH, WIDTH), array(2, 4, dtype="int32")
    counted = count(jax.grad(loss, (0, 1)), *inputs)
    assert (counted.model_flops, counted.tokens, counted.seq_len) == (3 * PRODUCT, 8, 4)
    assert counted.params == 50 * WIDTH + WIDTH**2


def test_a_branch_is_a_range_and_an_open_loop_a_gap():
    def branch(x, w):
        return lax.cond(x.sum() > 0, lambda: x @ w, lambda: x @ w @ w @ w)

    def loop(x, w):
        return lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ w, x)

    inputs = array(ROWS, WIDTH), array(WIDTH, WIDTH)
    branched, looped = count(branch, *inputs), count(loop, *inputs)
    assert (branched.model_flops, branched.findings[0].code) == (2 * PRODUCT, "count-estimated")
    assert looped.model_flops == PRODUCT and "while loop" in looped.gaps[0]


def pairs(length, window):
    return sum(min(query + 1, window) for query in range(length))


def attention_flops(function, shape, dtype="bfloat16"):
    def loss(q, k, v):
        return (function(q, k, v).astype("float32") ** 2).sum()

    counted = count(jax.grad(loss, (0, 1, 2)), *[array(*shape, dtype=dtype)] * 3)
    assert {entry.group for entry in counted.entries} == {"attention_core"}
    return counted.model_flops, [finding.code for finding in counted.findings]


def written_out(apply_mask):
    def attend(q, k, v):
        scores = apply_mask(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)

    return attend


def distance():
    return jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH)


def causal_bias(length):
    return jnp.where(jnp.tri(length, dtype=bool), 0.0, -1e9)


WRITTEN_OUT = {
    "none": (lambda s: s, LENGTH**2),
    "tril": (lambda s: jnp.where(jnp.tri(LENGTH, dtype=bool), s, -jnp.inf), pairs(LENGTH, LENGTH)),
    "inverted": (lambda s: jnp.where(distance() < 0, -1e9, s), pairs(LENGTH, LENGTH)),
    "constant": (
        lambda s: s + np.triu(np.full((LENGTH,) * 2, -1e9, "f"), 1),
        pairs(LENGTH, LENGTH),
    ),
    "subtracted": (lambda s: s - 1e9 * (1 - jnp.tri(LENGTH)), pairs(LENGTH, LENGTH)),
    "window": (
        lambda s: jnp.where((distance() >= 0) & (distance() < 9), s, -1e9),
        pairs(LENGTH, 9),
    ),
    "learned": (
        lambda s: s + (jnp.where(distance() < 0, -1e9, 0) + jnp.sin(s.mean(0))),
        pairs(LENGTH, LENGTH),
    ),
    "cut": (
        lambda s: s + lax.dynamic_slice(causal_bias(2 * LENGTH), (9, 9), (LENGTH, LENGTH)),
        pairs(LENGTH, LENGTH),
    ),
    "split": (
        lambda s: s + jnp.split(causal_bias(2 * LENGTH)[LENGTH:], 2, axis=1)[1],
        pairs(LENGTH, LENGTH),
    ),
    "prefix": (
        lambda s: s + jnp.hstack([jnp.zeros((LENGTH, 8)), causal_bias(LENGTH)[:, 8:]]),
        8 * LENGTH + pairs(LENGTH - 8, LENGTH),
    ),
    "slopes": (lambda s: s - 0.1 * jnp.abs(distance()), LENGTH**2),
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_attention_that_is_written_out_is_priced_by_its_mask(name):
    apply_mask, allowed = WRITTEN_OUT[name]
    found = attention_flops(written_out(apply_mask), (2, LENGTH, HEADS, HEAD), "float32")
    assert found == (12 * 2 * HEADS * HEAD * allowed, [])


@pytest.mark.parametrize(
    ("length", "window", "error"), [(64, 64, 0), (64, 5, 0), (8192, 8192, 0), (32768, 4096, 0.01)]
)
def test_jaxs_own_attention_is_priced_by_its_mask(length, window, error):
    attend = partial(
        jax.nn.dot_product_attention, is_causal=True, local_window_size=(window - 1, 0)
    )
    flops, _ = attention_flops(attend, (2, length, HEADS, HEAD))
    assert flops == approx(12 * 2 * HEADS * HEAD * pairs(length, window), rel=error or 1e-12)


@pytest.mark.parametrize("name", ["none", "tril", "window"])
def test_attention_sinks_leave_the_mask_as_it_is(name):
    apply_mask, allowed = WRITTEN_OUT[name]

    def attend(q, k, v):
        scores = apply_mask(jnp.einsum("bqhd,bkhd->bhqk", q, k))
        with_sinks = jnp.concatenate([scores, jnp.ones((2, HEADS, LENGTH, 1))], axis=-1)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(with_sinks)[..., :-1], v)

    flops, findings = attention_flops(attend, (2, LENGTH, HEADS, HEAD), "float32")
    assert (flops, findings) == (approx(12 * 2 * HEADS * HEAD * allowed, rel=1e-9), [])


def test_a_bias_that_is_cut_at_an_unknown_place_is_a_range():
    def attend(q, k, v):
        start = k[0, 0, 0, 0].astype(int)
        bias = lax.dynamic_slice(causal_bias(2 * LENGTH), (start, 0), (LENGTH, LENGTH))
        return written_out(lambda scores: scores + bias)(q, k, v)

    assert attention_flops(attend, (2, LENGTH, HEADS, HEAD), "float32")[1] == ["count-estimated"]


def test_a_mask_from_the_batch_is_a_range():
    def attend(q, k, v):
        is_real = (k[:, None, None, :, 0, 0] > 0).repeat(LENGTH, axis=2)
        return jax.nn.dot_product_attention(q, k, v, mask=is_real, is_causal=True)

    causal = 12 * 2 * HEADS * HEAD * pairs(LENGTH, LENGTH)
    assert attention_flops(attend, (2, LENGTH, HEADS, HEAD)) == (causal // 2, ["count-estimated"])


@pytest.mark.parametrize(
    "apply_mask",
    [
        lambda s, real: jnp.where((distance() >= 0) & (real > 0) & ~(real == 2), s, -1e9),
        lambda s, real: s + (1 - jnp.tri(LENGTH) * real) * -1e9,
        lambda s, real: jnp.where(real == 0, -jnp.inf, jnp.where(distance() < 0, -1e9, s)),
    ],
)
def test_any_mix_of_padding_and_a_causal_mask_is_a_range(apply_mask):
    def attend(q, k, v):
        real = lax.stop_gradient(k[0, :, 0, 0])
        return written_out(partial(apply_mask, real=real))(q, k, v)

    causal = 12 * 2 * HEADS * HEAD * pairs(LENGTH, LENGTH)
    found = attention_flops(attend, (2, LENGTH, HEADS, HEAD), "float32")
    assert found == (causal // 2, ["count-estimated"])


def test_a_mask_prices_only_its_own_attention():
    """Every array here is square, and the attention has one head and no batch."""

    def loss(x, weight):
        scores = jnp.where(jnp.tri(WIDTH, dtype=bool), jnp.sin(x) @ jnp.cos(x).T, -1e9)
        return (((jax.nn.softmax(scores) @ jnp.tanh(x)) @ weight) ** 2).sum()

    counted = count(jax.grad(loss, (0, 1)), array(WIDTH, WIDTH), array(WIDTH, WIDTH))
    assert counted.model_flops == 6 * WIDTH**3 + 12 * WIDTH * pairs(WIDTH, WIDTH)


def test_a_transposed_convolutions_gradients_each_cost_what_it_does():
    def loss(x, w):
        return (lax.conv_transpose(x, w, (2, 2), "SAME") ** 2).sum()

    counted = count(jax.grad(loss, (0, 1)), array(2, 8, 8, 4), array(4, 4, 4, 6))
    assert counted.model_flops == 3 * 2 * (2 * 8 * 8) * (4 * 4) * 4 * 6


def test_a_pass_after_the_update_is_the_models_and_the_optimizers_matmul_is_not():
    def step(weight, x):
        slope = jax.grad(lambda w: ((x @ w) ** 2).sum())(weight)
        return x @ (weight - slope @ slope.T)

    assert count(step, array(WIDTH, WIDTH), array(ROWS, WIDTH)).model_flops == 3 * PRODUCT


def test_a_solvers_matmuls_are_a_gap():
    def solve(matrix, target):
        return jax.scipy.sparse.linalg.cg(matrix, target)[0]

    assert "custom_linear_solve" in count(solve, array(8, 8), array(8, 2)).gaps[0]


@pytest.mark.parametrize("window", [None, 100, 512])
def test_splash_attention_is_priced_by_its_mask(window):
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    shape = 512, 512
    mask = splash.LocalMask(shape, (window - 1, 0), 0) if window else splash.FullMask(shape)
    mask = splash.CausalMask(shape) if window == 512 else mask
    kernel = splash.make_splash_mha(
        splash.MultiHeadMask([mask] * HEADS), head_shards=1, q_seq_shards=1
    )
    allowed = pairs(512, window) if window else 512**2
    found = attention_flops(jax.vmap(kernel), (2, HEADS, 512, HEAD))
    assert found == (12 * 2 * HEADS * HEAD * allowed, [])


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_flash_kernels_are_priced_by_their_masks(is_causal):
    from jax.experimental.pallas.ops.gpu.attention import mha
    from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

    expected = 12 * 2 * HEADS * HEAD * (pairs(512, 512) if is_causal else 512**2), []
    on_tpu = partial(flash_attention, causal=is_causal)
    assert attention_flops(on_tpu, (2, HEADS, 512, HEAD)) == expected
    on_gpu = partial(mha, segment_ids=None, causal=is_causal)
    assert attention_flops(on_gpu, (2, 512, HEADS, HEAD)) == expected


@pytest.mark.parametrize("window", [LENGTH, 40])
def test_cudnns_attention_is_priced_by_its_mask(window, monkeypatch):
    """Only the checks for a card are passed over. The primitives are JAX's own."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_is_flash_attention", lambda *_, **__: None)
    options = {"is_causal": True, "local_window_size": (window - 1, 0), "implementation": "cudnn"}
    found = attention_flops(
        partial(jax.nn.dot_product_attention, **options), (2, LENGTH, HEADS, HEAD)
    )
    assert found == (12 * 2 * HEADS * HEAD * pairs(LENGTH, window), [])


def test_a_function_needs_inputs_that_it_can_take():
    with pytest.raises(flopsight.InputError, match="inputs="):
        flopsight.flops(jax.jit(layer))
    with pytest.raises(flopsight.InputError, match="cannot trace layer"):
        count(layer, array(2, 3), array(4, 5))
    with pytest.raises(flopsight.InputError, match="seq_len"):
        flopsight.flops(layer, inputs=(array(2, 3), array(3, 5)), seq_len=8)


def test_logits_that_are_cut_and_joined_again_are_no_attention():
    def logits(x, w):
        z = x @ w
        return jax.nn.log_softmax(jnp.concatenate([z[:, :3], z[:, 7:], jnp.zeros((ROWS, 1))], 1))

    counted = count(logits, array(ROWS, WIDTH), array(WIDTH, WIDTH))
    assert [(entry.group, entry.flops) for entry in counted.entries] == [("other", PRODUCT)]


def test_the_outputs_of_a_long_unrolled_loop_are_counted():
    def unrolled_rnn(h, w):
        outputs = h @ w
        for _ in range(199):
            h = jnp.tanh(h)
            outputs = jnp.concatenate([outputs, h @ w + 1])
        return jax.nn.log_softmax(outputs)

    assert count(unrolled_rnn, array(ROWS, WIDTH), array(WIDTH, WIDTH)).model_flops == 200 * PRODUCT


def test_a_stack_of_masks_is_followed():
    def mask_half_of_the_heads(scores):
        return scores + jnp.stack([causal_bias(LENGTH), jnp.zeros((LENGTH, LENGTH))] * (HEADS // 2))

    found = attention_flops(
        written_out(mask_half_of_the_heads), (2, LENGTH, HEADS, HEAD), "float32"
    )
    assert found == (12 * HEADS * HEAD * (pairs(LENGTH, LENGTH) + LENGTH**2), [])


@pytest.mark.parametrize(("argument", "may_train"), [(0, True), (1, False)])
def test_a_gradient_of_the_inputs_alone_trains_no_weights(argument, may_train):
    def energy(w, x):
        return jnp.tanh(jnp.tanh(x @ (w / 4)) @ (w / 4)).sum()

    inputs = array(WIDTH, WIDTH), array(ROWS, WIDTH)
    program = count_program(jax.make_jaxpr(jax.grad(energy, argument))(*inputs))
    assert (program.trains, program.may_train_weights) == (True, may_train)
    ensemble = jax.vmap(jax.grad(energy))
    assert count_program(
        jax.make_jaxpr(ensemble)(*(array(3, *x.shape) for x in inputs))
    ).may_train_weights


def test_a_newer_jax_is_counted_only_if_a_known_program_comes_out_right(monkeypatch):
    inputs = array(LAYERS, WIDTH, WIDTH), array(ROWS, WIDTH)
    monkeypatch.setattr(jax, "__version_info__", (9, 0, 0))
    monkeypatch.setattr(self_check, "miscount", self_check.miscount.__wrapped__)
    assert count(scanned, *inputs).model_flops == LAYERS * PRODUCT
    # As if its softmax had become a primitive of another name.
    monkeypatch.setattr(Walk, "_softmax", lambda *arguments: None)
    with pytest.raises(flopsight.InputError, match="cannot count the programs of JAX"):
        count(scanned, *inputs)


@pytest.mark.parametrize("windows", [(4, 16), (16, 4)])
def test_branches_that_differ_in_their_masks_alone_give_a_range(windows):
    def loss(q, choice):
        def attend(window):
            options = {"is_causal": True, "local_window_size": (window - 1, 0)}
            return jax.nn.dot_product_attention(q, q, q, **options)

        return lax.cond(choice, *(partial(attend, window) for window in windows)).sum()

    jaxpr = jax.make_jaxpr(jax.value_and_grad(loss))(array(1, 16, 2, 8), True)
    totals = count_program(jaxpr).totals
    # A window of 4 has 1 + 2 + 3 + 13 × 4 pairs, and a causal mask 16 × 17 ÷ 2.
    assert sum(part.least for part in totals) == 12 * 2 * 8 * 58
    assert sum(part.most for part in totals) == 12 * 2 * 8 * 136


def test_a_transposed_convolution_of_one_pixel_is_counted_by_its_input():
    forward = partial(lax.conv_transpose, strides=(1, 1), padding="VALID")
    assert count(forward, array(2, 1, 1, 8), array(4, 4, 8, 3)).model_flops == 2 * 2 * 16 * 8 * 3
