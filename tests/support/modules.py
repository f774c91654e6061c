"""Small modules for the tracer's tests."""

import torch
import torch.nn.functional as F
from torch import nn


class Function(nn.Module):
    """`function(self, *inputs)` as a module, with the given parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if torch.is_tensor(part) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def needs_values(function):
    """The same, but it cannot run on the meta device, so the CPU's own kernels are traced."""

    def guarded(self, *inputs):
        assert not (self.guard * inputs[0].float()).sum().isnan()
        return function(self, *inputs)

    return guarded


def attention_model(attend):
    def forward(self, ids):
        q = self.embed(ids).view(*ids.shape, 2, 4).transpose(1, 2)
        return attend(q, torch.arange(ids.shape[1], device=ids.device))

    return Function(forward, embed=nn.Embedding(10, 8))


def eager(rule):
    def attend(q, at):
        scores = (q @ q.mT / 2).masked_fill(~rule(at[:, None], at), float("-inf"))
        return F.dropout(scores.softmax(-1), 0.1) @ q

    return attend
