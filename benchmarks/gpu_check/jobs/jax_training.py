"""The same decoder in plain JAX: scanned layers, 16-bit matmuls, and a donated state."""

import faulthandler
import json
import os
import time
from argparse import ArgumentParser
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from gpu_check.workload import HEAD_WIDTH, LAYERS, MLP_RATIO, SIZES, STEPS, WARM_UP_STEPS

_DTYPES = {"bf16": jnp.bfloat16, "fp16": jnp.float16}


def initial_weights(sizes):
    width, draw = sizes.width, np.random.default_rng(0)
    shapes = {
        "embedding": (sizes.vocabulary, width),
        "qkv": (LAYERS, width, 3 * width),
        "out": (LAYERS, width, width),
        "up": (LAYERS, width, MLP_RATIO * width),
        "down": (LAYERS, MLP_RATIO * width, width),
        "head": (width, sizes.vocabulary),
    }
    return {name: 0.01 * draw.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def loss_of(weights, ids, dtype, attention):
    weights = jax.tree.map(lambda each: each.astype(dtype), weights)

    def layer(hidden, own):
        qkv = (hidden @ own["qkv"]).reshape(*hidden.shape[:2], 3, -1, HEAD_WIDTH)
        mixed = jax.nn.dot_product_attention(
            *jnp.unstack(qkv, axis=2), is_causal=True, implementation=attention
        )
        hidden += mixed.reshape(hidden.shape) @ own["out"]
        return hidden + jax.nn.gelu(hidden @ own["up"]) @ own["down"], None

    layers = {name: weights[name] for name in ("qkv", "out", "up", "down")}
    hidden, _ = jax.lax.scan(layer, weights["embedding"][ids[:, :-1]], layers)
    log_chances = jax.nn.log_softmax((hidden @ weights["head"]).astype(jnp.float32))
    return -jnp.take_along_axis(log_chances, ids[:, 1:, None], axis=-1).mean()


def main():
    parser = ArgumentParser()
    for option in ("--device", "--dtype", "--out", "--deadline"):
        parser.add_argument(option, required=True)
    parser.add_argument("--deterministic", action="store_true")
    options = parser.parse_args()
    faulthandler.dump_traceback_later(max(1, float(options.deadline) - time.time()), exit=True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if options.deterministic and options.device == "cuda":
        os.environ["XLA_FLAGS"] = "--xla_gpu_deterministic_ops=true"
    if options.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    # cuDNN's attention needs Ampere, which is where bf16 begins too.
    has_cudnn = "NVIDIA" in jax.devices()[0].device_kind and options.dtype == "bf16"
    loss = partial(loss_of, dtype=_DTYPES[options.dtype], attention="cudnn" if has_cudnn else "xla")

    @partial(jax.jit, donate_argnums=0)
    def step(weights, ids):
        value, gradients = jax.value_and_grad(loss)(weights, ids)
        return jax.tree.map(lambda weight, slope: weight - 0.1 * slope, weights, gradients), value

    sizes = SIZES[options.device]
    rows = np.random.default_rng(1).integers(sizes.vocabulary, size=(sizes.rows, sizes.length + 1))
    weights, ids = jax.device_put((initial_weights(sizes), rows))
    losses = []
    for number in range(STEPS):
        if number == WARM_UP_STEPS:
            jax.block_until_ready(weights)
            started = time.perf_counter()
        weights, value = step(weights, ids)
        losses.append(value)
    jax.block_until_ready(weights)
    step_time_s = (time.perf_counter() - started) / (STEPS - WARM_UP_STEPS)
    bits = (np.asarray(each).view(np.int32).sum(dtype=np.int64) for each in weights.values())
    facts = {
        "losses": [float(each).hex() for each in losses],
        "weights_checksum": int(sum(bits)),
        "step_time_s": step_time_s,
        "has_cudnn": has_cudnn,
    }
    Path(options.out).write_text(json.dumps(facts))


if __name__ == "__main__":
    main()
