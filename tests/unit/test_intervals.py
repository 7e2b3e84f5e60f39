"""The interval map and the range helpers, against one array element per address."""

import random

import numpy as np
import pytest

from shmem.memory import intervals
from shmem.memory.intervals import NONE, AddressRange, RangeMap, get_ranges, merge_ranges

SIZE = 64


def make_random_range(rng):
    return AddressRange(*sorted(rng.sample(range(SIZE + 1), 2)))


@pytest.mark.parametrize("seed", range(5))
def test_range_map_random_assignments_match_array(seed):
    rng, range_map, expected = random.Random(seed), RangeMap(), np.full(SIZE, NONE)
    for _ in range(300):
        query = make_random_range(rng)
        assert set(range_map.get_values(query)) == set(expected[slice(*query)].tolist())
        assert range_map.get_max([query]) == expected[slice(*query)].max()
        span, value = make_random_range(rng), rng.randrange(NONE, 100)
        range_map.assign([span], value)
        expected[slice(*span)] = value


def test_range_map_get_max_of_no_range_returns_none():
    range_map = RangeMap()
    range_map.assign([AddressRange(0, SIZE)], 3)
    assert range_map.get_max([]) == NONE


def test_range_map_get_max_over_many_intervals_coalesces_only_queried_range():
    count, range_map = intervals._MAX_INTERVALS + 1, RangeMap()
    for address in range(count + 2):
        range_map.assign([AddressRange(address, address + 1)], address)
    assert range_map.get_max([AddressRange(1, count + 1)]) == count
    assert range_map.get_values(AddressRange(0, count + 2)) == [0, count, count + 1]


def test_get_ranges_strided_views_include_gaps_and_omit_empty_arrays():
    array = np.zeros(8, np.int32)
    start = array.ctypes.data
    views = array[1:3], array[:0], array[6::-3]
    assert get_ranges(views) == ((start + 4, start + 12), (start, start + 28))


def test_merge_ranges_overlapping_nested_and_adjacent_ranges_are_joined():
    assert merge_ranges([(20, 21), (4, 9), (0, 5), (5, 6), (9, 10)]) == [(0, 10), (20, 21)]
