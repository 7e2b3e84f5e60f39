"""Cartesian topologies, in which ranks are numbered in row-major order."""

import math
import operator
from collections.abc import Iterator, Sequence
from itertools import compress, product
from typing import Any, NamedTuple

from shmem.mpi4py.comm_base import CommBase
from shmem.mpi4py.constants import PROC_NULL
from shmem.mpi4py.errors import ERR_ARG, ERR_DIMS, MPIException
from shmem.mpi4py.handles import parse_integers

__all__ = ["Compute_dims"]


class Grid(NamedTuple):
    dims: list[int]
    periods: list[int]

    def compute_coords(self, rank: int) -> list[int]:
        coords = []
        for size in reversed(self.dims):
            rank, coordinate = divmod(rank, size)
            coords.append(coordinate)
        return coords[::-1]

    def compute_rank(self, coords: Sequence[int]) -> int:
        """Return PROC_NULL if `coords` are beyond a boundary that is not periodic."""
        rank = 0
        for coordinate, size, is_periodic in zip(coords, *self, strict=True):
            if not (is_periodic or 0 <= coordinate < size):
                return PROC_NULL
            rank = rank * size + coordinate % size
        return rank

    def shift_rank(self, rank: int, axis: int, distance: int) -> int:
        coords = self.compute_coords(rank)
        coords[axis] += distance
        return self.compute_rank(coords)

    def list_subgrid_ranks(self, rank: int, is_kept: Sequence[int]) -> list[int]:
        """Return the ranks whose coordinates differ from those of `rank` only on kept axes."""
        axes = zip(is_kept, self.dims, self.compute_coords(rank), strict=True)
        ranges = [range(size) if varies else [own] for varies, size, own in axes]
        return list(map(self.compute_rank, product(*ranges)))

    def select_axes(self, is_kept: Sequence[int]) -> Grid:
        return Grid(list(compress(self.dims, is_kept)), list(compress(self.periods, is_kept)))


def parse_grid(comm: CommBase, dims: Sequence[int], periods: Any) -> Grid:
    dims = parse_integers(dims)
    if periods is None or isinstance(periods, bool):
        periods = [periods] * len(dims)
    periods = parse_integers(map(bool, periods), len(dims))
    if min(dims, default=1) < 1:
        raise comm._make_error(ERR_DIMS, f"dims must be positive, not {dims}")
    if math.prod(dims) > comm.size:
        raise comm._make_error(ERR_ARG, f"dims {dims} need more than the {comm.size} ranks")
    return Grid(dims, periods)


class CartesianMethods(CommBase):
    _shifts: dict[tuple[int, int], tuple[int, int]]  # programs call `Shift` in their loops

    def _create_shifts(self) -> dict[tuple[int, int], tuple[int, int]]:
        return {}

    def _get_grid(self) -> Grid:
        grid: Grid = self._get_state().topology
        return grid

    def Get_dim(self) -> int:
        return len(self._get_grid().dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        return self.dims, self.periods, self.coords

    dim = ndim = property(Get_dim)
    topo = property(Get_topo)
    dims = property(lambda self: self._get_grid().dims.copy())
    periods = property(lambda self: self._get_grid().periods.copy())
    coords = property(lambda self: self.Get_coords(self.rank))

    def Get_coords(self, rank: int) -> list[int]:
        return self._get_grid().compute_coords(self._parse_rank("Get_coords: rank", rank))

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        coords = parse_integers(coords, self.dim)
        if (rank := self._get_grid().compute_rank(coords)) == PROC_NULL:
            detail = f"Get_cart_rank: coords {coords} are outside the grid of {self.dims}"
            raise self._make_error(ERR_ARG, detail)
        return rank

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        if ranks := self._shifts.get((direction, disp)):
            return ranks
        grid, rank, disp = self._get_grid(), self.rank, operator.index(disp)
        if not 0 <= direction < len(grid.dims):
            detail = f"Shift: direction must be from 0 to {len(grid.dims) - 1}, not {direction}"
            raise self._make_error(ERR_DIMS, detail)
        ranks = grid.shift_rank(rank, direction, -disp), grid.shift_rank(rank, direction, disp)
        return self._shifts.setdefault((direction, disp), ranks)


def _list_factorizations(total: int, count: int, limit: int) -> Iterator[tuple[int, ...]]:
    """Yield the non-increasing factorizations into `count` factors of at most `limit`."""
    if count == 0 or total == 1:
        if total == 1:
            yield (1,) * count
        return
    small = [factor for factor in range(1, math.isqrt(total) + 1) if not total % factor]
    for factor in sorted({*small, *(total // factor for factor in small)}):
        if factor <= limit and factor**count >= total:
            for rest in _list_factorizations(total // factor, count - 1, factor):
                yield factor, *rest


def Compute_dims(nnodes: int, dims: Any) -> list[int]:
    """Replace the zeros in `dims` by the most balanced factors that give `nnodes` ranks."""
    dims = parse_integers(dims) if hasattr(dims, "__len__") else [0] * operator.index(dims)
    remaining, remainder = divmod(operator.index(nnodes), math.prod(filter(None, dims)))
    is_valid = nnodes > 0 and min(dims, default=0) >= 0 and not remainder
    candidates = list(_list_factorizations(remaining, dims.count(0), remaining)) if is_valid else []
    if not candidates:
        raise MPIException(ERR_DIMS, f"Compute_dims: dims {dims} cannot hold {nnodes} ranks")
    factors = iter(min(candidates, key=lambda each: each and each[0] - each[-1]))
    return [size or next(factors) for size in dims]
