"""`flopsight report` on logs of 1 GB, beside Python only iterating over their lines."""

import argparse
import json
import random
import runpy
import statistics
import tempfile
from pathlib import Path
from types import SimpleNamespace

import timing

made = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[1] / "tests/support/fake_logs.py"))
)
LINES = "import sys\nfor line in open(sys.argv[1], errors='replace'): pass"
NOISE = "node-17:4112:4630 [3] NCCL INFO Channel 04/0 : 11[3] -> 12[4] via P2P/CUMEM comm 0x5d1\n"
BAR = "\r  9%|█▊       | {}/90000000 [00:35<05:12,  2.50s/it]"
EVALUATION = "".join(f"\n\r {25 * n}%|█▊  | {n}/4 [00:00<00:00, 9.50it/s]\x1b[A" for n in range(5))
DRAW = random.Random(0)
KINDS = {
    "Megatron-LM, step lines alone": made.megatron,
    "torchtitan, in colour, from 8 ranks": lambda *step: made.torchtitan(*step) * 8,
    "nanoGPT, step lines alone": made.nanogpt,
    "Megatron-LM, in 99% other lines": lambda *step: made.megatron(*step) + NOISE * 400,
    "Trainer, with progress bars": lambda n, *step: made.trainer(n, *step) + BAR.format(n) * 9,
    "Trainer, its progress bar alone": made.bar_frame,
    "Trainer, evaluating after every step": lambda *step: made.bar_frame(*step) + EVALUATION,
    "steps after one huge line": lambda step, *_: "x" * 2**20,
    # A file that begins as binary is refused, so this one begins with text.
    "steps after binary": lambda n, *_: DRAW.randbytes(2**20) if n > 1 else NOISE * 10 + "." * 400,
}


def write(path, line, size):
    with path.open("wb") as file:
        step = 0
        while file.tell() < size:
            for step in range(step + 1, step + 11):  # noqa: B020
                text = line(step, 2.5, 2.5 * step)
                file.write(text.encode() if isinstance(text, str) else text)
        ending = (line if "\n" in str(line(1, 1, 1)[-400:]) else made.megatron,)
        file.write(b"\n" + made.printed(*ending, [2.5] * 9, first=step + 1, at=2.5 * step).encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    timing.machine()
    options = *made.JOB.split(), "--global-batch", made.BATCH, "--json"
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "train.log")
        contenders = {
            "report": lambda: timing.python("-m", "flopsight", "report", path, *options),
            "lines": lambda: timing.python("-c", LINES, path),
        }
        for kind, line in KINDS.items():
            write(path, line, args.megabytes * 1e5)
            tenth = contenders["report"]()
            write(path, line, args.megabytes * 1e6)
            used = timing.interleave(contenders, args.repeats)
            samples = {name: [run.wall_s for run in runs] for name, runs in used.items()}
            timing.compare(kind, samples, "report", "lines", float("inf"))
            rate = path.stat().st_size / 1e6 / statistics.median(samples["report"])
            last = used["report"][-1]
            print(
                f"  {rate:.0f} MB/s, target 50 {'met' if rate >= 50 else 'MISSED'}; peak "
                f"{last.peak_bytes / 1e6:.0f} MB, and {tenth.peak_bytes / 1e6:.0f} MB on a tenth; "
                f"MFU {json.loads(last.output)['mfu'] / made.mfu(2.5):.4f}x the true one",
                flush=True,
            )


if __name__ == "__main__":
    main()
