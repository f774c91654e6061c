"""The time and the memory of `report` on 500 MB profiles of a TPU's and of a GPU's kind."""

import argparse
import json
import sys
import tempfile
from multiprocessing import Process
from pathlib import Path

import timing

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import fake_xplane
from support.fake_xplane import Hlo, message

OPERATIONS, WIDTH, PERIOD_PS = 2000, 2048, 50 * 10**6


def program():
    """Every other operation is a matmul."""
    hlo = Hlo()
    operands = hlo.arrays((WIDTH, WIDTH), (WIDTH, WIDTH))
    for number in range(OPERATIONS):
        opcode = "dot" if number % 2 else "add"
        hlo.add(f"op.{number}", opcode, (WIDTH, WIDTH), operands, (30, message((2, [0]))))
    return hlo


def write(path, kind, devices, size_bytes):
    """Events have the stats that those of real files do."""
    planes, host = [], fake_xplane.Plane("/host:CPU")
    launch, link = host.describe("cuLaunchKernel"), 0
    for device in range(devices):
        plane = fake_xplane.tpu(device) if kind == "TPU" else fake_xplane.h100(device)
        shared = []
        for number in range(OPERATIONS):
            name = f"op.{number}"
            if kind == "TPU":
                described = plane.describe(f"%{name} = x", hlo_category="fusion", program_id=7)
                stats = {"device_offset_ps": 2**42, "device_duration_ps": 2**25, "scale": 1}
            else:
                described = plane.describe(f"fusion_{number}")
                stats = {"kernel_details": "grid", "tf_op": "XlaModule:", "name": name}
                stats |= {"hlo_op": name, "hlo_module": "jit_step", "program_id": 7}
            shared.append(message((1, described), (3, PERIOD_PS - 10**6), (4, plane.stats(stats))))
        written = index = 0
        while written < size_bytes / devices:
            events, launches = [], []
            for fields in shared:
                index, link = index + 1, link + 1
                own = message((2, index * PERIOD_PS))
                if kind == "GPU":
                    times = (2, (index - 1) * PERIOD_PS), (3, 10**6)
                    launches.append(
                        message((1, launch), *times, (4, host.stats({"correlation_id": link})))
                    )
                    own += message((4, plane.stats({"correlation_id": link})))
                events.append(fields + own)
            step, calls = message((4, events)), message((4, launches))
            plane.add_encoded("XLA Ops" if kind == "TPU" else "Stream #1", step)
            host.add_encoded(f"thread {device}", calls)
            written += len(step) + len(calls)
        planes.append(plane)
    fake_xplane.save(path, program(), *planes, host)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=500)
    size_bytes = parser.parse_args().megabytes * 1e6
    timing.machine()
    for kind, devices in (("TPU", 4), ("GPU", 8)):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "host.xplane.pb")
            # In a process of its own, since the reader would start from this one's peak memory.
            writer = Process(target=write, args=(path, kind, devices, size_bytes))
            writer.start()
            writer.join()
            usage = timing.python("-m", "flopsight", "report", path, "--json")
            report = json.loads(usage.output)
            true_flops = report["profiled_steps"] * OPERATIONS * WIDTH**3
            print(
                f"{devices} {kind}s, {path.stat().st_size / 1e6:,.0f} MB: {usage.wall_s:.1f} s "
                f"(target 30), {usage.peak_bytes / 1e6:,.0f} MB (target 2,000); "
                f"FLOPs {report['trace_flops'] / true_flops:.4f}x the true ones",
                flush=True,
            )


if __name__ == "__main__":
    main()
