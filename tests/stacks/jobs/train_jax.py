"""One small decoder in each of JAX's libraries, on four virtual devices, with no flopsight in it.

The first argument is the case. It prints the last loss's bits, and its traces and compilations.
"""

import inspect
import json
import os
import pickle
import sys
import time
from functools import partial

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

STEPS, ROWS, LENGTH, WIDTH, HEADS, LAYERS, VOCAB = 12, 8, 48, 64, 4, 3, 96
counts = {"traces": 0, "compiles": 0}
optimizer = optax.adam(1e-3)


def mesh():
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=(jax.sharding.AxisType.Auto,) * 2)


def batch(length=LENGTH):
    ids = np.random.default_rng(0).integers(VOCAB, size=(ROWS, length))
    return jax.device_put(ids, NamedSharding(mesh(), P(("data", "model"))))


def cross_entropy(logits, ids):
    counts["traces"] += 1
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids).mean()


def linen(model_axis="model"):
    """Scan, remat, Flax's own mask, and weights that tensor parallelism divides."""
    import flax.linen as nn

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            mask = nn.make_causal_mask(x[..., 0])
            x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x), mask=mask)
            return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(x))), None

    class Decoder(nn.Module):
        @nn.compact
        def __call__(self, ids):
            stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            blocks = nn.scan(nn.remat(Block), length=LAYERS, **stacked)()
            return nn.Dense(VOCAB)(blocks(nn.Embed(VOCAB, WIDTH)(ids), None)[0])

    def place(weight):
        spec = P(*[model_axis if size == 4 * WIDTH else None for size in weight.shape])
        return jax.device_put(weight, NamedSharding(mesh(), spec))

    model, ids = Decoder(), batch()
    if model_axis:
        ids = jax.device_put(ids, NamedSharding(mesh(), P("data")))
    weights = jax.tree.map(place, jax.jit(model.init)(jax.random.key(0), ids))
    state = optimizer.init(weights)

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(weights, state, ids):
        loss, slopes = jax.value_and_grad(lambda w: cross_entropy(model.apply(w, ids), ids))(
            weights
        )
        updates, state = optimizer.update(slopes, state)
        return optax.apply_updates(weights, updates), state, loss

    for _ in range(STEPS):
        weights, state, loss = step(weights, state, ids)
    return loss


def linen_data_parallel():
    """No device repeats another's work, so a profile shows just the model's."""
    return linen(model_axis=None)


def nnx():
    from flax import nnx

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
            self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
            self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

        def __call__(self, x):
            x += self.attention(x, mask=nnx.make_causal_mask(x[..., 0]))
            return x + self.down(nnx.gelu(self.up(x)))

    rngs, ids = nnx.Rngs(0), batch()
    blocks = [Block(rngs) for _ in range(LAYERS)]
    model = nnx.Sequential(
        nnx.Embed(VOCAB, WIDTH, rngs=rngs), *blocks, nnx.Linear(WIDTH, VOCAB, rngs=rngs)
    )
    updater = nnx.Optimizer(model, optimizer, wrt=nnx.Param)

    @nnx.jit
    def step(model, updater, ids):
        loss, slopes = nnx.value_and_grad(lambda model: cross_entropy(model(ids), ids))(model)
        updater.update(model, slopes)
        return loss

    return [step(model, updater, ids) for _ in range(STEPS)][-1]


def equinox():
    """Scan over stacked layers, remat, and `vmap` over a sharded batch."""
    import equinox as eqx

    keys = jax.random.split(jax.random.key(0), 3)

    def block(key):
        mlp = eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, depth=1, key=key)
        return eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key), mlp

    blocks = eqx.filter_vmap(block)(jax.random.split(keys[0], LAYERS))
    model = (
        eqx.nn.Embedding(VOCAB, WIDTH, key=keys[1]),
        blocks,
        eqx.nn.Linear(WIDTH, VOCAB, key=keys[2]),
    )

    def forward(model, ids):
        embedding, blocks, head = model
        arrays, rest = eqx.partition(blocks, eqx.is_array)

        @jax.checkpoint
        def layer(x, own):
            attention, mlp = eqx.combine(own, rest)
            x += attention(x, x, x, mask=jnp.tri(len(x), dtype=bool))
            return x + jax.vmap(mlp)(x), None

        return jax.vmap(head)(jax.lax.scan(layer, jax.vmap(embedding)(ids), arrays)[0])

    @eqx.filter_jit(donate="all-except-first")
    def step(ids, model, state):
        def loss_of(model):
            return cross_entropy(jax.vmap(partial(forward, model))(ids), ids)

        loss, slopes = eqx.filter_value_and_grad(loss_of)(model)
        updates, state = optimizer.update(slopes, state)
        return eqx.apply_updates(model, updates), state, loss

    state, ids = optimizer.init(eqx.filter(model, eqx.is_array)), batch()
    for _ in range(STEPS):
        model, state, loss = step(ids, model, state)
    return loss


def keras():
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    ids = keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(VOCAB, WIDTH)(ids)
    for _ in range(LAYERS):
        x += layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(x, x, use_causal_mask=True)
        x += layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(x))
    model = keras.Model(ids, layers.Dense(VOCAB)(x))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = np.tile(np.asarray(batch()), (STEPS // 2, 1))
    fit = model.fit(data, data, ROWS, epochs=2, verbose=0, validation_data=(data, data))
    return fit.history["loss"][-1]


def plain_weights():
    shapes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH)}
    shapes = {name: (LAYERS, *shape) for name, shape in shapes.items()}
    shapes |= {"down": (LAYERS, 4 * WIDTH, WIDTH), "table": (VOCAB, WIDTH)}
    draw = np.random.default_rng(0)
    return {
        name: jnp.asarray(draw.normal(0, 0.05, shape), "float32") for name, shape in shapes.items()
    }


def plain_logits(weights, ids):
    def layer(x, own):
        qkv = (x @ own["qkv"]).reshape(*x.shape[:2], 3, HEADS, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x += mixed.reshape(x.shape) @ own["out"]
        return x + jax.nn.gelu(x @ own["up"]) @ own["down"], None

    layers = {name: weight for name, weight in weights.items() if name != "table"}
    return jax.lax.scan(layer, weights["table"][ids], layers)[0] @ weights["table"].T


def plain_loss(weights, ids):
    return cross_entropy(plain_logits(weights, ids), ids)


def plain_step(weights, ids, axes=()):
    loss, slopes = jax.value_and_grad(plain_loss)(weights, ids)
    loss, slopes = jax.lax.pmean((loss, slopes), axes)
    return jax.tree.map(lambda weight, slope: weight - 0.1 * slope, weights, slopes), loss


def train(step, weights, batches):
    for ids in batches:
        weights, loss = step(weights, ids)
    return loss.ravel()[0]


def ahead_of_time():
    weights, ids = jax.device_put(plain_weights(), NamedSharding(mesh(), P())), batch()
    return train(jax.jit(plain_step).lower(weights, ids).compile(), weights, [ids] * STEPS)


def shard_map():
    """Two devices repeat the work of the other two."""
    specs = {"in_specs": (P(), P("data")), "out_specs": P()}
    step = jax.shard_map(partial(plain_step, axes="data"), mesh=mesh(), check_vma=False, **specs)
    return train(jax.jit(step), plain_weights(), [batch()] * STEPS)


def around_shard_map():
    """The same, with the gradient taken outside."""
    specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
    logits = jax.shard_map(plain_logits, mesh=mesh(), check_vma=False, **specs)

    @jax.jit
    def step(weights, ids):
        loss, slopes = jax.value_and_grad(lambda w: cross_entropy(logits(w, ids), ids))(weights)
        return jax.tree.map(lambda weight, slope: weight - 0.1 * slope, weights, slopes), loss

    return train(step, plain_weights(), [batch()] * STEPS)


def pmap():
    weights = jax.tree.map(lambda each: jnp.stack([each] * 4), plain_weights())
    ids = np.asarray(batch()).reshape(4, -1, LENGTH)
    return train(jax.pmap(partial(plain_step, axes="data"), "data"), weights, [ids] * STEPS)


def two_lengths():
    """A program that prints never takes JAX's quick way."""

    @jax.jit
    def step(weights, ids):
        jax.debug.callback(lambda: None)
        return plain_step(weights, ids)

    batches = [np.asarray(batch(length)) for length in (LENGTH, LENGTH // 2)]
    return train(step, plain_weights(), batches * (STEPS // 2))


def pauses():
    """A teacher before each step, and an evaluation and a checkpoint in the middle."""
    import orbax.checkpoint

    step = jax.jit(lambda weights, ids, targets: plain_step(weights, ids))
    teacher, evaluate = jax.jit(plain_logits), jax.jit(plain_loss)
    weights, ids = plain_weights(), batch()
    for number in range(STEPS):
        weights, loss = step(weights, ids, teacher(weights, ids))
        if number == 7:
            for _ in range(3):
                float(evaluate(weights, ids))
                time.sleep(0.1)
            folder = os.path.abspath(f"saved-{os.getpid()}")
            orbax.checkpoint.PyTreeCheckpointer().save(folder, weights)
    return loss


def donated_and_queued():
    """Every result is given to the next call, and the host never waits until the end."""

    @partial(jax.jit, donate_argnums=0)
    def step(state):
        weight, number = state
        slope = jax.grad(lambda w: jnp.tanh(jnp.tanh(w @ w) @ w).sum())(weight)
        return weight - 1e-6 * slope, number + 1

    state = jax.block_until_ready(step((jnp.eye(1024), jnp.int32(0))))
    start = time.perf_counter()
    for _ in range(24):
        state = step(state)
    jax.block_until_ready(state)
    counts["step_s"] = (time.perf_counter() - start) / 24
    return state[0][0, 0]


def separate_update():
    """Muon's matmuls run in a call of their own, which consumes the gradient's only result."""
    gradient = jax.jit(jax.grad(lambda w: jnp.tanh(w @ w).sum()))
    predict = jax.jit(lambda w: (w @ w).argmax(0))

    @partial(jax.jit, donate_argnums=1)
    def update(weight, slope):
        return weight - 1e-9 * slope @ slope.T

    weight = jax.block_until_ready(update(jnp.eye(768), gradient(jnp.eye(768))))
    start = time.perf_counter()
    for _ in range(24):
        weight = update(weight, gradient(weight))
    jax.block_until_ready(weight)
    counts["step_s"] = (time.perf_counter() - start) / 24
    return predict(weight)[0]


def force_field():
    """Forces are a gradient of the inputs, which evaluation takes too."""

    def forces(weight, positions):
        return jax.grad(lambda x: jnp.tanh(x @ weight).sum())(positions)

    @jax.jit
    def step(weight, positions):
        return weight - 1e-3 * jax.grad(lambda w: (forces(w, positions) ** 2).sum())(weight)

    weight, positions, evaluate = jnp.eye(WIDTH), jnp.ones((ROWS, WIDTH)), jax.jit(forces)
    for number in range(STEPS):
        weight = step(weight, positions)
        if number % 4 == 3:
            evaluate(weight, positions)
    return weight[0, 0]


def unusual_uses():
    """A step that returns nothing, and what jobs do with jitted functions."""
    assert pickle.loads(pickle.dumps(jax.jit)) is jax.jit
    assert inspect.signature(jax.jit(plain_loss)) == inspect.signature(plain_loss)
    weight = jax.new_ref(jnp.eye(WIDTH))

    class Trainer:
        @partial(jax.jit, static_argnums=0)
        def step(self, weight):
            weight[...] -= 0.1 * jax.grad(lambda w: jnp.tanh(w @ w).sum())(weight[...])

    trainer = Trainer()
    for _ in range(STEPS):
        trainer.step(weight)
    return weight[0, 0]


def two_processes():
    jax.distributed.initialize(sys.argv[2], 2, int(sys.argv[3]))
    everywhere = jax.make_mesh((8,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    own_rows = np.ones((ROWS // 2, LENGTH), "int32")
    ids = jax.make_array_from_process_local_data(NamedSharding(everywhere, P("data")), own_rows)
    weights, step = jax.tree.map(np.asarray, plain_weights()), jax.jit(plain_step)
    for _ in range(STEPS):
        weights, loss = jax.block_until_ready(step(weights, ids))
    return loss


def note_compile(event, seconds, **details):
    counts["compiles"] += event.endswith("backend_compile_duration")


if __name__ == "__main__":
    jax.monitoring.register_event_duration_secs_listener(note_compile)
    last_loss = float(globals()[sys.argv[1]]())
    print(json.dumps({"loss": last_loss.hex(), **counts}))
