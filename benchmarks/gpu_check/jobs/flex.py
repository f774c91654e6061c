"""Compiled flex attention with a sliding window, inside a model that is not compiled."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from gpu_check.jobs.model import Kernels
from gpu_check.jobs.training import Training, read_options
from gpu_check.workload import SIZES


def main() -> None:
    options = read_options()
    length, window = SIZES[options.device].length, SIZES[options.device].window

    def is_in_window(row: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        return (key_index <= query_index) & (query_index - key_index < window)

    block_mask = create_block_mask(is_in_window, None, None, length, length, device=options.device)
    compiled_flex_attention = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if options.device == "cpu":
            # Flex attention has no backward pass on a CPU. The rest of the model still trains.
            query, key, value = query.detach(), key.detach(), value.detach()
        return compiled_flex_attention(query, key, value, block_mask=block_mask)

    training = Training(options, Kernels(attention=attention))
    training.run(training.step)
    training.save()


if __name__ == "__main__":
    main()
