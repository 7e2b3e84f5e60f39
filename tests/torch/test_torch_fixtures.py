"""A process group as the fixture of a marked test."""

import os

import pytest


@pytest.fixture
def group():
    distributed = pytest.importorskip("torch.distributed")
    distributed.init_process_group("shmem")
    yield distributed.group.WORLD
    distributed.destroy_process_group()


@pytest.mark.pes(2)
@pytest.mark.parametrize("iteration", [0, 1])
def test_process_group_fixture_is_set_up_and_torn_down_on_pes(group, iteration):
    assert (group.rank(), group.size()) == (int(os.environ["RANK"]), 2)
