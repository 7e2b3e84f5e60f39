"""`Group`, an ordered set of PEs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from shmem.job.lifecycle import get_rank_and_size
from shmem.mpi4py.constants import IDENT, PROC_NULL, SIMILAR, UNDEFINED, UNEQUAL
from shmem.mpi4py.errors import ERR_ARG, ERR_GROUP, ERR_RANK, MPIException
from shmem.mpi4py.handles import Handle, parse_integers

__all__ = ["GROUP_EMPTY", "GROUP_NULL", "Group"]

type Ranges = Sequence[tuple[int, int, int]]


@dataclass(eq=False)
class _GroupState:
    pes: tuple[int, ...]


def get_pes(group: Group) -> tuple[int, ...]:
    """Return the PE of each rank of the argument `group`."""
    state: _GroupState = Group._check_type("group", group)._get_state()
    return state.pes


def _expand_ranges(ranges: Ranges) -> list[int]:
    ranks: list[int] = []
    for first, last, stride in map(parse_integers, ranges):
        if not stride or (last - first) * stride < 0:
            raise MPIException(ERR_ARG, f"stride {stride} does not lead from {first} to {last}")
        ranks += range(first, last + (1 if stride > 0 else -1), stride)
    return ranks


class Group(Handle, error_class=ERR_GROUP):
    @classmethod
    def _from_pes(cls, pes: Iterable[int]) -> Self:
        state = _GroupState(tuple(pes))
        return cls._from_state(state if state.pes else GROUP_EMPTY._state)

    def Get_size(self) -> int:
        return len(get_pes(self))

    def Get_rank(self) -> int:
        pes, own_pe = get_pes(self), get_rank_and_size()[0]
        return pes.index(own_pe) if own_pe in pes else UNDEFINED

    size = property(Get_size)
    rank = property(Get_rank)

    def _select_pes(self, ranks: Sequence[int]) -> list[int]:
        pes, ranks = get_pes(self), parse_integers(ranks)
        if len(set(ranks)) < len(ranks) or not all(0 <= rank < len(pes) for rank in ranks):
            detail = f"ranks must be distinct and from 0 to {len(pes) - 1}, not {ranks}"
            raise MPIException(ERR_RANK, detail)
        return [pes[rank] for rank in ranks]

    def Translate_ranks(
        self, ranks: Sequence[int] | None = None, group: Group | None = None
    ) -> list[int]:
        """Return the rank in `group`, by default the world, of each of this group's `ranks`."""
        other_pes = range(get_rank_and_size()[1]) if group is None else get_pes(group)
        other_ranks = {pe: rank for rank, pe in enumerate(other_pes)}
        return [
            rank if rank == PROC_NULL else other_ranks.get(self._select_pes([rank])[0], UNDEFINED)
            for rank in (range(self.size) if ranks is None else parse_integers(ranks))
        ]

    def Compare(self, group: Group) -> int:
        pes, other_pes = get_pes(self), get_pes(group)
        if pes == other_pes:
            return IDENT
        return SIMILAR if set(pes) == set(other_pes) else UNEQUAL

    def Dup(self) -> Self:
        return self._from_pes(get_pes(self))

    @classmethod
    def Union(cls, group1: Group, group2: Group) -> Self:
        return cls._from_pes(dict.fromkeys(get_pes(group1) + get_pes(group2)))

    @classmethod
    def Intersection(cls, group1: Group, group2: Group) -> Self:
        return cls._from_pes(filter(set(get_pes(group2)).__contains__, get_pes(group1)))

    Intersect = Intersection

    @classmethod
    def Difference(cls, group1: Group, group2: Group) -> Self:
        excluded = set(get_pes(group2))
        return cls._from_pes(pe for pe in get_pes(group1) if pe not in excluded)

    def Incl(self, ranks: Sequence[int]) -> Self:
        return self._from_pes(self._select_pes(ranks))

    def Excl(self, ranks: Sequence[int]) -> Self:
        return self.Difference(self, self.Incl(ranks))

    def Range_incl(self, ranks: Ranges) -> Self:
        return self.Incl(_expand_ranges(ranks))

    def Range_excl(self, ranks: Ranges) -> Self:
        return self.Excl(_expand_ranges(ranks))


GROUP_NULL = Group._define("GROUP_NULL", None)
GROUP_EMPTY = Group._define("GROUP_EMPTY", _GroupState(()))
