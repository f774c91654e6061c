"""Measure and profile train.py, which trains a small Llama, and print its report."""

import argparse
import sys
from pathlib import Path

import flopsight


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default="100")
    parser.add_argument("--out", default="runs/demo")
    args = parser.parse_args()

    command = [sys.executable, str(Path(__file__).with_name("train.py")), "--steps", args.steps]
    finished = flopsight.run(command, out=args.out, profile=3)
    if finished.report:
        print(f"\n{finished.report}")
    sys.exit(finished.returncode)


if __name__ == "__main__":
    main()
