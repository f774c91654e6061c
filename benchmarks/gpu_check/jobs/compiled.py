"""The model under `torch.compile`. With `--reduce-overhead`, Inductor replays it as CUDA graphs."""

import torch
from torch._dynamo.utils import counters

from gpu_check.jobs.training import Training, read_options


def main() -> None:
    options = read_options("--reduce-overhead")
    training = Training(options)
    mode = "default"
    if options.reduce_overhead:
        mode = "reduce-overhead"
        # Some versions of Inductor keep an embedding's deterministic gradient out of CUDA graphs.
        # A lookup has no FLOPs, and the first norm still needs its gradient, so the count stands.
        training.decoder.embedding.requires_grad_(False)
    training.model = torch.compile(training.decoder, mode=mode, fullgraph=True)
    training.run(training.step)
    training.save(
        compiled_graphs=counters["stats"]["unique_graphs"],
        cuda_graph_skips=counters["inductor"]["cudagraph_skips"],
    )


if __name__ == "__main__":
    main()
