"""Profiles the warm-up, the capture and five replays of a CUDA graph, into the file that is named.

The graph trains two bf16 layers around causal attention.
"""

import sys

import torch
from torch import nn
from torch.nn import functional
from torch.profiler import profile, record_function

ROWS, LENGTH, HEADS, WIDTH = 4, 1024, 8, 1024
REPLAYS = 5

with torch.device("cuda"):
    first = nn.Linear(WIDTH, 3 * WIDTH, bias=False, dtype=torch.bfloat16)
    last = nn.Linear(WIDTH, WIDTH // 2, bias=False, dtype=torch.bfloat16)
    batch = torch.randn(ROWS, LENGTH, WIDTH, dtype=torch.bfloat16)


def forward_and_backward():
    first.zero_grad()
    last.zero_grad()
    heads = first(batch).view(ROWS, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
    mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
    last(mixed.transpose(1, 2).flatten(2)).square().mean().backward()


stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
with torch.cuda.stream(stream):
    forward_and_backward()
torch.cuda.synchronize()
with profile(record_shapes=True) as profiler:
    with torch.cuda.stream(stream):
        forward_and_backward()
    with torch.cuda.graph(graph, stream=stream):
        forward_and_backward()
    for step in range(REPLAYS):
        with record_function(f"ProfilerStep#{step}"):
            graph.replay()
            torch.cuda.synchronize()
profiler.export_chrome_trace(sys.argv[1])
