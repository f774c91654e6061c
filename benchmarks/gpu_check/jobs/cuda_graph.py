"""A step that is captured once as a CUDA graph, and then replayed.

The graph holds the forward and backward passes, as torchtitan's does. With `--capture-optimizer`
it holds the optimizer too, and no Python of the step runs again.
"""

import torch
from torch import Tensor

from gpu_check.jobs import graph_stand_in
from gpu_check.jobs.training import Step, Training, read_options

EAGER_CALLS = 3


class Graphed:
    """Calls a function a few times, so that libraries set up their workspaces, then replays it.

    A capture runs nothing, so each call does the function's work exactly once.
    """

    def __init__(self, function: Step) -> None:
        self._function = function
        self._calls = 0
        # CUDA cannot capture the default stream.
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self, inputs: Tensor, targets: Tensor) -> Tensor:
        self._calls += 1
        if self._calls <= EAGER_CALLS:
            return self._call_on_own_stream(inputs, targets)
        if self._calls == EAGER_CALLS + 1:
            self._inputs, self._targets = inputs.clone(), targets.clone()
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._loss = self._function(self._inputs, self._targets)
        self._inputs.copy_(inputs)
        self._targets.copy_(targets)
        self._graph.replay()
        return self._loss.clone()

    def _call_on_own_stream(self, inputs: Tensor, targets: Tensor) -> Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            loss = self._function(inputs, targets)
        torch.cuda.current_stream().wait_stream(self._stream)
        return loss


def main() -> None:
    options = read_options("--capture-optimizer")
    training = Training(options)
    if options.device == "cpu":
        graph_stand_in.install()
    if options.capture_optimizer:
        for group in training.optimizer.param_groups:
            group["capturable"] = True
        training.run(Graphed(training.step))
    else:
        # The gradients are made in the capture, and every replay writes over them.
        forward_and_backward = Graphed(training.forward_and_backward)

        def step(inputs: Tensor, targets: Tensor) -> Tensor:
            loss = forward_and_backward(inputs, targets)
            training.optimizer.step()
            return loss

        training.run(step)
    training.save()


if __name__ == "__main__":
    main()
