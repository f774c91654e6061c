"""The arguments that an H100 gave cuDNN's and Inductor's operators, rebuilt without a GPU."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from flopsight.meter.batches import Batch
from flopsight.meter.live.calls import CallKind, ModelCall
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.observation import matmuls
from flopsight.meter.live.observation.inductor_padding import without_inductors_padding
from flopsight.meter.live.observation.matmuls import Matmul


@pytest.mark.parametrize("has_biases", [True, False])
def test_cudnns_biases_are_no_matrices_though_autocast_makes_them_columns(has_biases):
    layer = [torch.ones(384, 256), torch.ones(384, 128)]
    if has_biases:
        layer += [torch.ones(384, 1), torch.ones(384, 1)]
    arguments = {
        "input": torch.ones(4, 10, 256),
        "weight": 2 * layer,
        "weight_stride0": len(layer),
        "bidirectional": True,
    }
    matmul = matmuls.READERS["_cudnn_rnn"](arguments, None)
    assert matmul.flops == 2 * 40 * 2 * 384 * (256 + 128)


@pytest.mark.parametrize(
    ("padded", "own"),
    [
        ((1024, 256, 1008), (1022, 256, 1001)),
        ((256, 1024, 1008), (256, 1022, 1001)),
        ((1022, 1008, 256), (1022, 1001, 256)),
        ((8, 256, 8), (8, 256, 2)),
        # These fit a weight as they are, or fit none.
        ((8, 256, 256), (8, 256, 256)),
        ((1024, 512, 1008), (1024, 512, 1008)),
    ],
)
def test_inductors_padding_is_not_counted(padded, own):
    assert unpadded(padded, Batch(2, 511)) == own


def test_tokens_that_are_as_many_as_a_weight_is_wide():
    assert unpadded((256, 256, 8), Batch(2, 128)) == (256, 256, 2)
    assert unpadded((256, 256, 256), Batch(2, 128)) == (256, 256, 256)


def unpadded(padded, batch):
    module = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 1001), nn.Linear(256, 2))
    model = LiveModel(module)
    model.compilations = 1
    call = ModelCall(CallKind(model), (), 0, batch=batch)
    arguments = {"self": torch.ones(1, dtype=torch.bfloat16), "out": SimpleNamespace(is_cuda=True)}
    found = without_inductors_padding(Matmul("matmul", 1, *padded), arguments, call)
    return found.rows, found.inner, found.columns
