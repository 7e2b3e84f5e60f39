"""A suite for test_pytest_project.py to run. One test fails by design."""

import logging

import library
import pytest

import shmem


def test_unmarked(size):
    assert size == 1


@pytest.mark.pes(2)
def test_role(size, dynamic_size):
    assert (size, dynamic_size) == (2, (2, shmem.my_pe()))
    assert library.get_role() == ["root", "worker"][shmem.my_pe()]


def test_unmarked_again(size, dynamic_size):
    assert (size, dynamic_size) == (1, (1, 0))


@pytest.mark.pes(2)
@pytest.mark.xfail(strict=True)
def test_expected_failure():
    library.run_before_xfail()
    raise KeyError


@pytest.mark.pes(2)
def test_failure(resource):
    library.run_before_failure()
    logging.getLogger("library").warning("record of PE %d", shmem.my_pe())
    assert shmem.my_pe() == 0
