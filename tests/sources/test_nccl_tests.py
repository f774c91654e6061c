"""The output of nccl-tests gives back the latency and the bandwidth that it was made from."""

import random
import re

import pytest
from pytest import approx
from support import fake_nccl
from support.fake_logs import save

from flopsight import InputError
from flopsight.sources.nccl_tests import is_nccl_test, read_nccl_tests

FORMS = {
    "printed": fake_nccl.printed,
    "old": lambda *test: fake_nccl.printed(*test, is_old=True),
    "json": fake_nccl.saved,
    "mpirun": lambda *test: re.sub(r"(?m)^(?=.)", "[1,0]<stdout>:", fake_nccl.printed(*test)),
    "srun": lambda *test: re.sub(r"(?m)^(?=.)", " 0: ", fake_nccl.printed(*test)),
    "utf-16": lambda *test: fake_nccl.printed(*test).replace("\n", "\r\n").encode("utf-16"),
    "debug": lambda *test: fake_nccl.printed(*test).replace("\n", "\nn0:4:5 [0] NCCL INFO x\n"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(4))
def test_any_ring_is_recovered(form, seed, tmp_path):
    draw = random.Random(seed)
    nodes, name = draw.choice([1, 2, 4]), ["all_reduce", "all_gather", "reduce_scatter"][seed % 3]
    latency_s, bytes_per_s = draw.uniform(20e-6, 100e-6), draw.uniform(10e9, 150e9)
    path = save(tmp_path, FORMS[form](nodes, name, latency_s, bytes_per_s))
    assert is_nccl_test(path)
    (ring,) = read_nccl_tests(path)
    assert (ring.ranks, ring.nodes, ring.is_all_reduce) == (8 * nodes, nodes, name == "all_reduce")
    assert ring.bytes_per_s == approx(bytes_per_s, rel=0.01)
    assert ring.latency_s == approx(latency_s, rel=0.05)


def test_a_file_may_hold_several_tests(tmp_path):
    text = fake_nccl.printed(1) + fake_nccl.printed(2, "alltoall") + fake_nccl.printed(4)
    assert [ring.nodes for ring in read_nccl_tests(save(tmp_path, text))] == [1, 4]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (fake_nccl.printed(sizes=[2**20, 2**24]), "64 MiB"),
        (fake_nccl.printed(name="broadcast"), "no rows of all_reduce_perf"),
        (re.sub(r"#  Rank.*\n", "", fake_nccl.printed()), "Rank"),
        ('{"config": {"minimum_bytes": 8}}', "-J"),
    ],
    ids=["small", "other", "no ranks", "json"],
)
def test_what_shows_no_link_is_refused(text, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read_nccl_tests(save(tmp_path, text))


def test_an_all_to_all_that_only_its_file_names_is_no_ring(tmp_path):
    text = fake_nccl.printed(2, "alltoall", is_old=True)
    with pytest.raises(InputError, match="all-to-all by its name"):
        read_nccl_tests(save(tmp_path, text, "alltoall_2nodes.txt"))
