"""What the jobs share: their options, the training loop, and the file that they leave."""

import faulthandler
import json
import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpu_check.jobs.model import Decoder, Kernels
from gpu_check.workload import SIZES, STEPS, WARM_UP_STEPS

# Takes a batch's inputs and targets, and returns its loss.
Step = Callable[[Tensor, Tensor], Tensor]

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_BATCHES = 8


def read_options(*own_flags: str) -> Namespace:
    """The options that the check gives every job, and any flags of this job's own."""
    parser = ArgumentParser()
    parser.add_argument("--device", choices=SIZES, required=True)
    parser.add_argument("--dtype", choices=_DTYPES, required=True)
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to leave")
    parser.add_argument("--deadline", type=float, help="the Unix time at which to give up")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--timed-seconds", type=float, default=0, help="train at least this long")
    for flag in own_flags:
        parser.add_argument(flag, action="store_true")
    return parser.parse_args()


class Training:
    """A seeded model, its optimizer and its batches. A job may wrap `model` before it runs."""

    def __init__(self, options: Namespace, kernels: Kernels | None = None) -> None:
        self._options = options
        if options.deadline:
            # A job that hangs prints where each thread stands, and exits.
            faulthandler.dump_traceback_later(max(1, options.deadline - time.time()), exit=True)
        if options.deterministic:
            _use_deterministic_kernels()
        sizes = SIZES[options.device]
        torch.manual_seed(0)
        with torch.device(options.device):
            self.decoder = Decoder(sizes, kernels or Kernels())
            ids = torch.randint(sizes.vocabulary, (_BATCHES, sizes.rows, sizes.length + 1))
        self._batches = [(rows[:, :-1].contiguous(), rows[:, 1:].contiguous()) for rows in ids]
        self.model: nn.Module = self.decoder
        self.optimizer = torch.optim.AdamW(self.decoder.parameters(), lr=1e-4, fused=True)
        self._losses: list[Tensor] = []
        self._timed_s = 0.0

    def forward_and_backward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        # A CUDA graph must hold the casts of the weights, so autocast may not keep them.
        with torch.autocast(
            self._options.device, _DTYPES[self._options.dtype], cache_enabled=False
        ):
            logits = self.model(inputs)
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
        loss.backward()
        return loss.detach()

    def step(self, inputs: Tensor, targets: Tensor) -> Tensor:
        loss = self.forward_and_backward(inputs, targets)
        self.optimizer.step()
        return loss

    def run(self, step: Step) -> None:
        """The host waits for the device only at the two ends of the timed steps."""
        while len(self._losses) < WARM_UP_STEPS:
            self._take(step)
        started = self._synchronised_time()
        timed_until = started + self._options.timed_seconds
        while len(self._losses) < STEPS or time.perf_counter() < timed_until:
            self._take(step)
        self._timed_s = self._synchronised_time() - started

    def save(self, **own_facts: int) -> None:
        """The losses are in hexadecimal, which keeps every bit."""
        weight_bits = [each.detach().view(torch.int32) for each in self.decoder.parameters()]
        facts = {
            "losses": [loss.hex() for loss in torch.stack(self._losses).tolist()],
            "weights_checksum": sum(int(bits.sum(dtype=torch.int64)) for bits in weight_bits),
            "step_time_s": self._timed_s / (len(self._losses) - WARM_UP_STEPS),
            **own_facts,
        }
        self._options.out.write_text(json.dumps(facts))

    def _take(self, step: Step) -> None:
        inputs, targets = self._batches[len(self._losses) % _BATCHES]
        self._losses.append(step(inputs, targets))

    def _synchronised_time(self) -> float:
        if self._options.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def _use_deterministic_kernels() -> None:
    """By default, attention's backward pass and Inductor's scatters add up in any order.

    With `warn_only`, attention would stay that way. The strict mode also keeps cuDNN's attention
    out, and stops Inductor from choosing its reductions by their speed.
    """
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    # Filling every new tensor would add kernels that no real job has.
    torch.utils.deterministic.fill_uninitialized_memory = False
