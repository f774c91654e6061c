"""The ZeRO stage that a record states, which the expected MFU is predicted with."""

import pytest
import torch
import torch.distributed as dist
from support.metering import mlp
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.testing._internal.distributed.fake_pg import FakeStore

from flopsight.meter.frameworks.software import zero_stage_of


@pytest.fixture
def two_ranks():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("strategy", "stage"), [("FULL_SHARD", 3), ("SHARD_GRAD_OP", 2), ("NO_SHARD", 0)]
)
@pytest.mark.filterwarnings("ignore:.*NO_SHARD")
def test_fsdp_has_the_stage_of_its_strategy(two_ranks, strategy, stage):
    model = FullyShardedDataParallel(
        mlp(8, 8), sharding_strategy=ShardingStrategy[strategy], device_id=torch.device("cpu")
    )
    assert zero_stage_of(model) == stage


def test_ddp_is_found_inside_a_compiled_module(two_ranks):
    model = torch.nn.parallel.DistributedDataParallel(mlp(8, 8), init_sync=False)
    assert zero_stage_of(torch.compile(model, backend="eager")) == 0


def test_a_model_with_no_wrapper_has_no_stage():
    assert zero_stage_of(mlp(8, 8)) is None
