"""Small JAX programs, whose profiles on a GPU are kept as captures. The argument is the case.

Every case differentiates its input as well as its weights, so each matmul has three passes.
"""

import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ROWS, LENGTH, HEADS, HEAD, WIDTH = 4, 512, 6, 64, 384
SIDE, CHANNELS = 32, 64
STEPS = 40
draw = np.random.default_rng(0)


def arrays(*shapes, dtype=jnp.bfloat16):
    return [jnp.asarray(draw.normal(0, 0.05, shape), dtype) for shape in shapes]


def attention(key_heads=HEADS, **options):
    queries, keys = (ROWS, LENGTH, HEADS, HEAD), (ROWS, LENGTH, key_heads, HEAD)
    return partial(jax.nn.dot_product_attention, **options), arrays(queries, keys, keys)


def layers(dtype=jnp.bfloat16, wrap=lambda layer: layer):
    def forward(x, weights):
        return lax.scan(wrap(lambda x, weight: (jnp.tanh(x @ weight), None)), x, weights)[0]

    return forward, arrays((ROWS * LENGTH, WIDTH), (5, WIDTH, WIDTH), dtype=dtype)


def convolution(groups=1, stride=1, width=3, side=SIDE, outputs=CHANNELS):
    forward = partial(
        lax.conv_general_dilated,
        window_strides=(stride, stride),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )
    kernel = (width, width, CHANNELS // groups, outputs)
    return forward, arrays((ROWS, side, side, CHANNELS), kernel)


def transposed_convolution():
    forward = partial(lax.conv_transpose, strides=(2, 2), padding="SAME")
    return forward, arrays((ROWS, SIDE, SIDE, CHANNELS), (4, 4, CHANNELS, CHANNELS))


def image_stem():
    """cuDNN's tensor cores want more than three channels, so XLA pads them."""
    forward, _ = convolution(stride=2)
    return forward, arrays((ROWS, SIDE, SIDE, 3), (7, 7, 3, CHANNELS))


def odd_sizes():
    return jnp.matmul, arrays((1001, 777), (777, 1003))


def experts():
    sizes = jnp.array([1000, 24, 0, 1024], "int32")
    return partial(lax.ragged_dot, group_sizes=sizes), arrays((2048, WIDTH), (4, WIDTH, 256))


def fp8():
    import flax.linen as nn

    layer = nn.Dense(256, False, jnp.bfloat16, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    (x,) = arrays((ROWS * LENGTH, WIDTH))
    variables = layer.init(jax.random.key(0), x)
    return lambda x, weights: layer.apply(variables | {"params": weights}, x), [
        x,
        variables["params"],
    ]


def pallas_attention():
    from jax.experimental.pallas.ops.gpu.attention import mha

    return partial(mha, segment_ids=None, causal=True), attention()[1]


cudnn = partial(attention, implementation="cudnn", is_causal=True)
CASES = {
    "cudnn-causal": cudnn,
    "cudnn-window": partial(cudnn, local_window_size=(99, 0)),
    "cudnn-shared-keys": partial(cudnn, key_heads=2),
    "xla-causal": partial(attention, implementation="xla", is_causal=True),
    "pallas-causal": pallas_attention,
    "scan": layers,
    "scan-remat": partial(layers, wrap=jax.checkpoint),
    "scan-fp32": partial(layers, jnp.float32),
    "fp8": fp8,
    "experts": experts,
    "odd-sizes": odd_sizes,
    "convolution": convolution,
    "convolution-strided": partial(convolution, stride=2, outputs=96),
    "convolution-grouped": partial(convolution, groups=4),
    "convolution-depthwise": partial(convolution, groups=CHANNELS),
    "convolution-small-map": partial(convolution, width=7, side=4),
    "convolution-transposed": transposed_convolution,
    "convolution-stem": image_stem,
}


def main(case):
    forward, state = CASES[case]()

    @partial(jax.jit, donate_argnums=0)
    def step(state):
        def loss_of(state):
            return jnp.tanh(forward(*state).astype(jnp.float32)).mean()

        loss, slopes = jax.value_and_grad(loss_of)(state)
        return jax.tree.map(lambda each, slope: each - 0.1 * slope, state, slopes), loss

    for _ in range(STEPS):
        state, loss = step(state)
        time.sleep(0.005)
    print(float(loss).hex())


if __name__ == "__main__":
    main(sys.argv[1])
