"""Real JAX profiles of a CPU, whose compiler rewrites convolutions and ragged dots."""

import random
from functools import partial

import pytest

import flopsight

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

STEPS, ROWS = 3, 3


def profiled_step_flops(forward, arrays, folder):
    """Of a step that takes the gradient of every array."""
    step = jax.jit(jax.value_and_grad(lambda arrays: jnp.tanh(forward(*arrays)).sum()))
    jax.block_until_ready(step(arrays))
    with jax.profiler.trace(folder):
        for _ in range(STEPS):
            jax.block_until_ready(step(arrays))
    report = flopsight.report(folder, peak_tflops=1, window="all")
    assert report.mfu_range is None
    return report.trace_flops / STEPS


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 15, 31])
def test_a_stack_of_random_convolutions(seed, tmp_path):
    draw = random.Random(seed)
    side, channels = draw.choice([4, 12, 20]), 8
    arrays, layers, forward_flops = [jnp.ones((ROWS, side, side, channels))], [], 0
    for _ in range(3):
        width, stride = draw.choice([3, 5, 7]), draw.choice([1, 1, 2] if side > 4 else [1])
        groups, outputs = draw.choice([1, 2, channels]), channels * draw.choice([1, 2])
        arrays.append(jnp.ones((width, width, channels // groups, outputs)))
        layers.append({"window_strides": (stride, stride), "feature_group_count": groups})
        side, channels = -(-side // stride), outputs
        forward_flops += 2 * ROWS * side**2 * arrays[-1].size
    axes = ("NHWC", "HWIO", "NHWC")
    convolve = partial(lax.conv_general_dilated, padding="SAME", dimension_numbers=axes)

    def forward(image, *kernels):
        for kernel, options in zip(kernels, layers, strict=True):
            image = jnp.tanh(convolve(image, kernel, **options))
        return image

    assert profiled_step_flops(forward, arrays, tmp_path) == 3 * forward_flops


def test_each_row_of_a_ragged_dot_meets_one_expert(tmp_path):
    forward = partial(lax.ragged_dot, group_sizes=jnp.array([100, 20, 0, 8, 128], "int32"))
    arrays = jnp.ones((256, 48)), jnp.ones((5, 48, 32))
    assert profiled_step_flops(forward, arrays, tmp_path) == 3 * 2 * 256 * 48 * 32


def test_a_band_matrix_is_no_ragged_dot(tmp_path):
    def forward(weights, x):
        row, column = jnp.arange(64)[:, None], jnp.arange(64)
        return jnp.where((column <= row) & (column > row - 8), weights, 0) @ x

    arrays = jnp.ones(64), jnp.ones((64, 32))
    assert profiled_step_flops(forward, arrays, tmp_path) == 3 * 2 * 64 * 64 * 32


@pytest.mark.parametrize(("side", "width"), [(4, 4), (7, 7), (6, 1)])
def test_a_depthwise_kernel_of_one_tap_or_of_the_whole_map(side, width, tmp_path):
    axes = ("NHWC", "HWIO", "NHWC")
    options = {"window_strides": (1, 1), "padding": "VALID", "feature_group_count": 8}
    forward = partial(lax.conv_general_dilated, dimension_numbers=axes, **options)
    arrays = jnp.ones((ROWS, side, side, 8)), jnp.ones((width, width, 1, 8))
    forward_flops = 2 * ROWS * (side - width + 1) ** 2 * width**2 * 8
    assert profiled_step_flops(forward, arrays, tmp_path) == 3 * forward_flops


def test_groups_that_are_found_outside_a_loop_give_a_range(tmp_path):
    @jax.jit
    def forward(x, experts, sizes):
        return lax.scan(lambda x, _: (lax.ragged_dot(x, experts, sizes), None), x, length=3)[0]

    arrays = jnp.ones((32, 8)), jnp.ones((4, 8, 8)), jnp.array([8, 4, 0, 20], "int32")
    jax.block_until_ready(forward(*arrays))
    with jax.profiler.trace(tmp_path):
        jax.block_until_ready(forward(*arrays))
    report = flopsight.report(tmp_path, peak_tflops=1, window="all")
    flops = [share * report.window_s * 1e12 for share in report.mfu_range]
    assert flops == pytest.approx([3 * 2 * 32 * 8 * 8, 4 * 3 * 2 * 32 * 8 * 8])
