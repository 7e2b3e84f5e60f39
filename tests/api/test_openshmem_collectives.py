import numpy as np
import pytest

import shmem

pytestmark = [pytest.mark.pes(3), pytest.mark.multi_host(3)]
UFUNCS = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "max": np.maximum,
    "min": np.minimum,
    "sum": np.add,
    "prod": np.multiply,
}
SOURCES = np.random.default_rng(0).integers(1, 100, (3, 12))


@pytest.mark.single_host("uses TEAM_SHARED as the world")
def test_reductions_with_size_match_numpy():
    source = SOURCES[shmem.my_pe()]
    for op, ufunc in UFUNCS.items():
        for size in (None, 12, 5, 0, None):
            expected = [*ufunc.reduce(SOURCES)[:size], *[-1] * 13][:13]
            first, second = np.full((2, 13), -1)
            shmem.reduce(first, source, shmem.OP(op), size)
            getattr(shmem, f"{op}_reduce")(second, source, size, shmem.TEAM_SHARED)
            assert first.tolist() == second.tolist() == expected


def test_fcollect_and_alltoalls_match_numpy():
    pe = shmem.my_pe()
    target = np.full(7, -1)
    shmem.fcollect(target, SOURCES[pe], size=2)
    assert target.tolist() == [*SOURCES[:, :2].flat, -1]
    for size in (None, 1):
        target, expected = np.full((2, 16), -1)
        count = size or 2
        expected[::3][: 3 * count] = SOURCES[:, ::2][:, pe * count :][:, :count].ravel()
        shmem.alltoalls(target, SOURCES[pe], tst=3, sst=2, size=size)
        assert target.tolist() == expected.tolist()
    shmem.sync_all()


def test_collective_with_ambiguous_fortran_order_raises():
    source = np.asfortranarray(SOURCES[shmem.my_pe()].reshape(3, 4))
    shmem.sum_reduce(np.zeros(12, int), np.zeros(12, int))  # not even once the call is cached
    shmem.fcollect(np.zeros(36, int), np.zeros(12, int))
    for call in (
        lambda: shmem.sum_reduce(np.zeros((3, 4), int), source),
        lambda: shmem.sum_reduce(np.zeros_like(source), source, size=5),
        lambda: shmem.fcollect(np.zeros(36, int), source),
        lambda: shmem.collect(np.zeros(36, int), source),
        lambda: shmem.alltoalls(np.zeros_like(source), source),
    ):
        with pytest.raises(ValueError, match="Fortran"):
            call()
    target = np.zeros_like(source)
    shmem.sum_reduce(target, source)
    assert target.tolist() == SOURCES.sum(0).reshape(3, 4).tolist()
