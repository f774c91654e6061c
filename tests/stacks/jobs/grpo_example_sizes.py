"""Runs a GRPO script as it is, and writes down the sizes of the batches that it trains on.

python grpo_example_sizes.py SIZES.json SCRIPT [ARGUMENT ...]
"""

import json
import runpy
import sys
from pathlib import Path

import trl
from train_trl import noting_sizes

if __name__ == "__main__":
    sizes_file = Path(sys.argv[1])
    sys.argv = sys.argv[2:]
    batches = []
    trl.GRPOTrainer = noting_sizes(trl.GRPOTrainer, batches)
    runpy.run_path(sys.argv[0], run_name="__main__")
    sizes_file.write_text(json.dumps(batches))
