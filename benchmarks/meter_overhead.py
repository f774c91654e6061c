"""What a meter costs: a step beside Lightning's Throughput, a loop of 50 ms steps, and memory."""

import argparse
import gc
import tempfile
import time
import tracemalloc

import timing
import torch
from lightning.fabric.utilities.throughput import Throughput

import flopsight

CALLS = 50_000
STEP_S = 0.05
LOOP_STEPS = 25


def new_meter(folder):
    return flopsight.Meter("llama-3-8b", folder, seq_len=4096, device="h100")


def step_cost(folder):
    with new_meter(folder) as meter:

        def ours():
            start = time.perf_counter()
            for _ in range(CALLS):
                meter.step(tokens=4096)
            return (time.perf_counter() - start) / CALLS

        def theirs():
            throughput = Throughput(available_flops=989e12)
            start = time.perf_counter()
            for n in range(1, CALLS + 1):
                throughput.update(
                    time=n * 0.1, batches=n, samples=n, lengths=n * 4096, flops=10**14
                )
                throughput.compute()
            return (time.perf_counter() - start) / CALLS

        samples = timing.interleave({"flopsight": ours, "Lightning": theirs}, 20)
    timing.compare("meter.step(tokens=...)", samples, "flopsight", "Lightning", 1, "µs", 1e6)


def loop_cost(folder, device):
    """A step keeps the host busy for 50 ms, so that all of the meter's time shows."""
    lengths = torch.randint(1000, 4096, (8, 1), device=device)
    mask = (torch.arange(4096, device=device) < lengths).long()
    batches = [{"input_ids": mask, "attention_mask": mask}] * LOOP_STEPS

    def work():
        end = time.perf_counter() + STEP_S
        while time.perf_counter() < end:
            pass

    def plain():
        start = time.perf_counter()
        for _ in batches:
            work()
        return (time.perf_counter() - start) / LOOP_STEPS

    with new_meter(folder) as meter:

        def metered():
            start = time.perf_counter()
            for batch in meter.iter(batches):
                work()
                meter.step(batch)
            return (time.perf_counter() - start) / LOOP_STEPS

        samples = timing.interleave({"metered": metered, "plain": plain}, 40)
    title = f"50 ms steps, masks of 8 x 4,096 on {device}"
    timing.compare(title, samples, "metered", "plain", 1.005, "ms", 1e3)


def memory(folder):
    tracemalloc.start()
    with new_meter(folder) as meter:
        for step in range(1, 1_000_001):
            meter.step(tokens=4096)
            if step in (100_000, 500_000, 1_000_000):
                gc.collect()
                size = tracemalloc.get_traced_memory()[0]
                print(f"memory after {step:,} steps: {size / 1e3:.0f} kB")
    tracemalloc.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    timing.machine()
    with tempfile.TemporaryDirectory() as folder:
        step_cost(folder)
        loop_cost(folder, args.device)
        memory(folder)


if __name__ == "__main__":
    main()
