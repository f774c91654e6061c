"""CPU time of `calc --json` beside llm-flops, of `plan`, and of a huge and a tiny config."""

import compileall
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timing

import flopsight
from flopsight.counting.load_config import built_in_configs


def cpu_time(command):
    program, *arguments = command.split()

    def measure():
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        executable = Path(sys.executable).with_name(program)
        subprocess.run([executable, *arguments], check=True, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    return measure


def reading(config):
    def measure():
        start = time.process_time()
        for _ in range(20):
            flopsight.flops(config, seq_len=4096)
        return (time.process_time() - start) / 20

    return measure


def main():
    timing.machine()
    # As pip leaves a package, the peer included.
    compileall.compile_dir(Path(flopsight.__file__).parent, quiet=1)
    huge = built_in_configs()["kimi-k2"]
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "n_routed_experts": 8, "vocab_size": 100}
    small = {**huge, **sizes, "moe_intermediate_size": 16, "intermediate_size": 64}
    with tempfile.TemporaryDirectory() as folder:
        for name, config in (
            ("70b", built_in_configs()["llama-3.1-70b"]),
            ("1t", huge),
            ("small", small),
        ):
            Path(folder, f"{name}.json").write_text(json.dumps(config))
        commands = {
            "flopsight": f"flopsight calc --model {folder}/70b.json --seq-len 8k --tokens 4M "
            "--step-time 6.2 --device h100 -n 512 --json",
            "llm-flops": "llm-flops estimate meta-llama/Llama-3.1-70B --json --no-hf",
            "MoE": "flopsight calc --model deepseek-v3 --seq-len 4k --global-batch 15360 "
            "--step-time 20 --device h100 -n 2048 --json",
            "plan": "flopsight plan --model llama-3.1-405b --seq-len 8k --global-batch 2048 "
            "--device h100 -n 16384 --json",
            "1T": f"flopsight flops {folder}/1t.json --json",
            "small": f"flopsight flops {folder}/small.json --json",
        }
        samples = timing.interleave({k: cpu_time(v) for k, v in commands.items()}, 40)
    timing.compare("calc --json on a 70B config", samples, "flopsight", "llm-flops", 1.25)
    timing.compare("calc --json on DeepSeek-V3", samples, "MoE", "llm-flops", 1.25)
    print(f"plan for 405B on 16,384 devices: {statistics.median(samples['plan']):.2f} s, target 2")
    timing.compare("flops --json", samples, "1T", "small", 1.1)
    samples = timing.interleave({"1T": reading(huge), "small": reading(small)}, 40)
    timing.compare("flopsight.flops", samples, "1T", "small", float("inf"), "ms", 1e3)


if __name__ == "__main__":
    main()
