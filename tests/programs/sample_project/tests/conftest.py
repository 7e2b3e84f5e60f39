import library
import pytest

import shmem


@pytest.fixture(scope="session")
def size():
    return shmem.n_pes()


@pytest.fixture
def resource(size, pytestconfig):
    yield
    library.release_resource(pytestconfig.rootpath / f"resource{shmem.my_pe()}")
