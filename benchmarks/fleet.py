"""`flopsight fleet` on a real Prometheus: a day at 30 s, for 1,024 GPUs and for 4,096."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from timing import machine, python

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import fake_cluster


def measure(gpus):
    jobs = [fake_cluster.Job({"hpc_job": str(n)}, gpus=32, mfu=0.4) for n in range(gpus // 32)]
    jobs[0].first = {"clock": 1400}
    with tempfile.TemporaryDirectory() as folder, fake_cluster.prometheus(Path(folder)) as url:
        fake_cluster.load(url, jobs, 86400)
        words = (
            "-m",
            "flopsight",
            "fleet",
            "--prometheus",
            url,
            "--until",
            fake_cluster.END,
            "--json",
        )
        used = sorted(python(*words) for _ in range(3))[1]
    result = json.loads(used.output)
    assert round(result["gpu_hours"]) == gpus * 24
    assert [job["name"] for job in result["jobs"] if job["stragglers"]] == ["0"]
    print(
        f"{gpus:,} GPUs: {used.wall_s:.1f} s, of which {used.cpu_s:.1f} s of CPU are flopsight's, "
        f"and {used.peak_bytes / 1e6:,.0f} MB",
        flush=True,
    )
    return used.wall_s


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=4096)
    gpus = parser.parse_args().gpus
    machine()
    small = measure(gpus // 4)
    print(f"4x the fleet takes {measure(gpus) / small:.2f}x the time")
    print("targets: 4,096 GPUs in under 60 s and 1 GB, and at most 4x")
