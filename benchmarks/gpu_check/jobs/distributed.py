"""DDP on one rank under torchrun, with a collective of the job's own in each step.

It runs over NCCL on a GPU, and over Gloo on a CPU.
"""

import gc

import torch
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from gpu_check.jobs.training import Training, read_options


def train() -> None:
    options = read_options()
    training = Training(options)
    if options.device == "cuda":
        distributed.init_process_group("nccl", device_id=torch.device("cuda", 0))
    else:
        distributed.init_process_group("gloo")
    training.model = DistributedDataParallel(training.decoder)

    def step(inputs: Tensor, targets: Tensor) -> Tensor:
        loss = training.step(inputs, targets)
        distributed.all_reduce(loss)
        return loss

    training.run(step)
    training.save()


def main() -> None:
    train()
    # DDP must not be the group's last holder. Freeing it would then wait for Gloo's threads with
    # the GIL held, and one of them may need the GIL to free a tensor.
    gc.collect()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
