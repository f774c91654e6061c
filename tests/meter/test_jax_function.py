"""A `Meter` that is given a JAX function."""

import time

import numpy as np
import pytest
from pytest import approx

import flopsight

jax = pytest.importorskip("jax")


def make_step(traces):
    @jax.jit
    def step(weights, x):
        traces.append(x.shape)
        loss, slopes = jax.value_and_grad(lambda w: ((x @ w) ** 2).mean())(weights)
        return weights - 1e-3 * slopes, loss

    return step


@pytest.mark.parametrize("is_warm", [False, True])
def test_each_call_is_counted_by_the_jobs_own_trace(is_warm):
    traces, weights = [], jax.numpy.eye(16)
    step = make_step(traces)
    batches = [np.ones((rows, 16), "float32") for rows in (8, 24)]
    for x in batches if is_warm else ():
        step(weights, x)
    with flopsight.Meter(step, peak_tflops=1) as meter:
        for x in batches * 5:
            weights, _ = step(weights, x)
            meter.step(x)
    report = meter.report()
    # The product, and the weights' gradient.
    assert (report.total_steps, report.total_model_flops) == (10, 5 * 4 * (8 + 24) * 16 * 16)
    assert traces == [(8, 16), (24, 16)]


def test_steps_have_the_devices_time_though_the_host_never_waits():
    step, weights, x = make_step([]), jax.numpy.eye(1024), jax.numpy.ones((1024, 1024))
    with flopsight.Meter(step, peak_tflops=1) as meter:
        jax.block_until_ready(step(weights, x))
        meter.step()
        start = time.perf_counter()
        for _ in range(20):
            weights, _loss = step(weights, x)
            meter.step()
        jax.block_until_ready(weights)
        step_s = (time.perf_counter() - start) / 20
    assert meter.report().step_time_s == approx(step_s, rel=0.6)


def test_a_function_that_was_never_called_is_named():
    with pytest.warns(RuntimeWarning, match="no call"), flopsight.Meter(make_step([])) as meter:
        meter.step()
    assert meter.report().mfu is None


def test_a_mask_from_the_batch_gives_a_range_up_to_the_causal_count():
    def loss(x, is_real):
        return (jax.nn.dot_product_attention(x, x, x, mask=is_real, is_causal=True) ** 2).sum()

    step, x = jax.jit(jax.grad(loss)), jax.numpy.ones((1, 32, 2, 8))
    with flopsight.Meter(step, peak_tflops=1) as meter:
        for _ in range(10):
            step(x, np.ones((1, 1, 1, 32), bool))
            meter.step()
    report = meter.report()
    causal_flops = 12 * 2 * 8 * (32 * 33 // 2)
    assert report.mfu is None
    assert report.mfu_range == approx((0, causal_flops / report.step_time_s / 1e12), rel=1e-3)
    assert any("attention mask" in finding.message for finding in report.findings)
