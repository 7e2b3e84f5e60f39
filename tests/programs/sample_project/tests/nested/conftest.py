import pytest

import shmem


@pytest.fixture
def dynamic_size(request):
    return request.getfixturevalue("size"), shmem.my_pe()
