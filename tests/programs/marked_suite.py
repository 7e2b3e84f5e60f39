"""A suite for test_pytest_plugin.py to run. Many of its tests fail by design."""

import os
import signal
import threading
import time
import unittest

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shmem


def get_rank():
    return int(os.environ["RANK"])


@pytest.mark.pes(2, 1)
@pytest.mark.parametrize("iteration", [0, 1])
def test_warm(iteration):
    print(os.getpid())
    if iteration == 0:
        pytest.skip("a skip keeps the PEs")


retained_streams = []


@pytest.mark.pes(1)
def test_retain_stream():
    retained_streams.append(shmem.Stream())


@pytest.mark.pes(1)
def test_put_stream_in_cycle():
    cycle = [retained_streams.pop(), shmem.Stream()]
    cycle.append(cycle)


@pytest.mark.pes(1)
def test_heaps():
    with open("/proc/self/maps") as maps:
        print(maps.read().count("shmem-heap"))


@pytest.mark.pes(2)
def test_assertion():
    print("printed by", get_rank())
    if get_rank() == 0:
        pytest.skip("hides nothing")
    assert [1, 2, get_rank()] == [1, 2, 0]


@pytest.mark.pes(2)
def test_crash():
    if get_rank() == 1:
        signal.raise_signal(signal.SIGKILL)


@pytest.mark.pes(1)
def test_after_crash():
    print(os.getpid())


@pytest.mark.pes(1, timeout=0.5)
def test_slow():
    time.sleep(100)


@pytest.mark.pes(1)
@pytest.mark.xfail(raises=KeyError, strict=True)
def test_expected():
    raise KeyError


@pytest.mark.pes(2)
def test_early_return():
    shmem.barrier_all()
    if get_rank() == 0:
        shmem.barrier_all()


@pytest.mark.pes(2)
@given(st.integers(0, 100))
def test_falsified(number):
    shmem.barrier_all()
    assert get_rank() == 0 or number < 50


@pytest.fixture
def lock():
    return threading.Lock()


@pytest.mark.pes(1)
def test_unpicklable(lock):
    pass


@pytest.mark.pes(1)
def test_subtests(subtests):
    pass


@pytest.mark.pes(1)
def test_undeclared(request):
    request.getfixturevalue("lock")


@pytest.mark.pes(1)
async def test_async():
    pass


@pytest.mark.pes(0)
def test_zero():
    pass


@pytest.mark.pes
def test_bare():
    pass


@pytest.mark.pes(1, timout=1)
def test_typo():
    pass


@pytest.mark.pes(1)
class TestUnit(unittest.TestCase):
    def test_unittest(self):
        pass
