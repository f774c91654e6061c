"""What `flopsight run` adds to 50 ms steps of a JAX model with 1,000 parameter arrays.

Under `run`, the job calls the watched step and the jitted function inside it in turns, so that both
meet the same machine. It waits for each loss, and so nothing of the meter's time is hidden.
"""

import json
import sys
import tempfile
import time

import timing

ARRAYS, WIDTH, STEP_S, TURNS, STEPS_IN_A_TURN = 1000, 16, 0.05, 120, 5


def job():
    import jax
    import jax.numpy as jnp

    def loss_of(weights):
        stack = jnp.stack([layer["kernel"] for layer in weights.values()])
        return jnp.tanh(stack @ stack).mean()

    @jax.jit(donate_argnums=0)
    def step(weights):
        loss, slopes = jax.value_and_grad(loss_of)(weights)
        return jax.tree.map(lambda weight, slope: weight - slope, weights, slopes), loss

    weights = {f"layer_{number}": {"kernel": jnp.eye(WIDTH)} for number in range(ARRAYS)}

    def turn(function, busy_s):
        """The host spins for the rest of each step, which is steadier than arithmetic."""
        nonlocal weights
        start = time.perf_counter()
        for _ in range(STEPS_IN_A_TURN):
            weights, loss = function(weights)
            float(loss)
            until = time.perf_counter() + busy_s
            while time.perf_counter() < until:
                pass
        return (time.perf_counter() - start) / STEPS_IN_A_TURN

    turn(step, 0)
    busy_s = STEP_S - min(turn(step._jitted, 0) for _ in range(5))
    contenders = {"run": lambda: turn(step, busy_s), "plain": lambda: turn(step._jitted, busy_s)}
    print(json.dumps(timing.interleave(contenders, TURNS)))


def main():
    timing.machine()
    with tempfile.TemporaryDirectory() as folder:
        run = "-m", "flopsight", "run", "--quiet", "--peak-tflops", "1", "--out", folder
        samples = json.loads(timing.python(*run, "--", sys.executable, __file__, "job").output)
    timing.compare("a step", samples, "run", "plain", 1.005, "ms", 1e3)


if __name__ == "__main__":
    job() if sys.argv[1:] == ["job"] else main()
