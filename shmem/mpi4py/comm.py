"""The communicator classes, and the calls that create and free communicators."""

import math
import operator
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

from shmem.abi.signature import Signature
from shmem.api.teams import Team, make_team
from shmem.collectives.frames import FrameCall
from shmem.job.lifecycle import get_current_job
from shmem.mpi4py import collective_queue, constants
from shmem.mpi4py.cartesian import CartesianMethods, Grid, parse_grid
from shmem.mpi4py.collective_neighbors import NeighborCollectives
from shmem.mpi4py.collectives import Collectives
from shmem.mpi4py.comm_base import CommState, PredefinedCommState
from shmem.mpi4py.constants import CART, CONGRUENT, IDENT, UNDEFINED
from shmem.mpi4py.errhandler import abort_job
from shmem.mpi4py.errors import ERR_ARG, ERR_COMM, ERR_GROUP, add_unsupported, get_last_used_code
from shmem.mpi4py.group import Group, get_pes
from shmem.mpi4py.handles import parse_integers
from shmem.mpi4py.info import INFO_NULL, Info, parse_info
from shmem.mpi4py.p2p_objects import ObjectMessages
from shmem.mpi4py.request import Request
from shmem.scheduling.call_scope import collective_call
from shmem.scheduling.ordering import run_in_order
from shmem.scheduling.recording import forbid_capture
from shmem.teams.color_split import NO_COLOR, split_by_color
from shmem.teams.communicators import split_comm

__all__ = [
    "COMM_NULL", "COMM_SELF", "COMM_WORLD", "Cartcomm", "Comm", "Distgraphcomm", "Graphcomm",
    "Intercomm", "Intracomm", "Topocomm",
]  # fmt: skip

_SPLITS = {name: FrameCall(f"Comm.{name}") for name in ("Dup", "Split", "Split_type", "Create")}
_GUIDED_SPLITS = (constants.COMM_TYPE_HW_GUIDED, constants.COMM_TYPE_RESOURCE_GUIDED)


class Comm(ObjectMessages, Collectives):
    """A communicator. `team` is the `shmem.Team` of its ranks."""

    def __new__(cls, comm: Comm | None = None) -> Self:
        self = super().__new__(cls, comm)
        if self and not self._has_valid_class():
            raise TypeError(f"the communicator is not an MPI.{cls.__name__}")
        return self

    def _has_valid_class(self) -> bool:
        return True

    @classmethod
    def _from_team(cls, team: Team, topology: Grid | None = None) -> Self:
        return cls._from_state(CommState(team, topology) if team else None)

    def _split(self, call: str, color: int, key: int = 0) -> Team:
        forbid_capture(call)
        return Team._from_state(
            split_by_color(self.team, color, operator.index(key), _SPLITS[call])
        )

    def _prepare_split(self, call: str, ranks: Sequence[int], checksum: int) -> Callable[[], Team]:
        """Return the collective step that makes the team of `ranks`, which needs no colors."""
        forbid_capture(call)
        (parent,), job = self._get_comms(), get_current_job()

        def split() -> Team:
            comm = split_comm(job, parent, ranks, Signature(f"Comm.{call}"), checksum)
            return make_team(job, comm) if comm else Team()

        return split

    def Get_group(self) -> Group:
        return Group._from_pes(self.team._get_comms()[0].members)

    group = property(Get_group)

    def Compare(self, comm: Comm) -> int:
        result = self.Get_group().Compare(self._check_type("comm", comm).Get_group())
        return CONGRUENT if result == IDENT and self != comm else result

    def _make_duplicate(self, info: Info | None) -> Self:
        """Return a copy of this communicator that still lacks its team."""
        state = CommState(None, self._get_state().topology)
        state.hints = dict(self._state.hints) if info is None else parse_info(info)
        return self._from_state(state)

    @collective_call
    def Dup(self, info: Info | None = None) -> Self:
        duplicate = self._make_duplicate(info)
        duplicate._state.team = self._split("Dup", 0)
        self._copy_attributes(duplicate._state)
        return duplicate

    @collective_call
    def Idup(self, info: Info | None = None) -> tuple[Self, Request]:
        duplicate, split = (
            self._make_duplicate(info),
            self._prepare_split("Idup", range(self.size), 0),
        )
        request = collective_queue.submit(self, lambda: setattr(duplicate._state, "team", split()))
        self._copy_attributes(duplicate._state)
        return duplicate, request

    Clone = Dup_with_info = Dup
    Idup_with_info = Idup

    @collective_call
    def Split(self, color: int = 0, key: int = 0) -> Intracomm:
        if operator.index(color) < 0 and color != UNDEFINED:
            raise self._make_error(ERR_ARG, f"Split: color must be UNDEFINED or >= 0, not {color}")
        return Intracomm._from_team(self._split("Split", max(color, NO_COLOR), key))

    @collective_call
    def Split_type(self, split_type: int, key: int = 0, info: Info = INFO_NULL) -> Intracomm:
        """The only resource that splits a communicator is a host's shared memory."""
        if split_type != UNDEFINED and not 0 <= operator.index(split_type) <= _GUIDED_SPLITS[-1]:
            raise self._make_error(ERR_ARG, f"Split_type: {split_type} is no split_type")
        resource = parse_info(info).get("mpi_hw_resource_type")
        is_shared = split_type == constants.COMM_TYPE_SHARED or (
            split_type in _GUIDED_SPLITS and resource == "mpi_shared_memory"
        )
        self._get_comms()  # starts the job
        color = min(get_current_job().local_pes) if is_shared else NO_COLOR
        return Intracomm._from_team(self._split("Split_type", color, key))

    def _parse_subgroup(self, call: str, group: Group) -> tuple[int, ...]:
        if outsiders := set(get_pes(group)).difference(get_pes(self.Get_group())):
            detail = f"{call}: group has world ranks {sorted(outsiders)}, the communicator has not"
            raise self._make_error(ERR_GROUP, detail)
        return get_pes(group)

    @collective_call
    def Create(self, group: Group) -> Intracomm:
        pes, rank = self._parse_subgroup("Create", group), group.Get_rank()
        return Intracomm._from_team(
            self._split("Create", NO_COLOR if rank == UNDEFINED else pes[0], rank)
        )

    def Free(self) -> None:
        state = self._get_state()
        if self._is_predefined():
            raise self._make_error(ERR_COMM, f"Free: {self.name} is predefined")
        team = state.get_team()
        self._delete_attributes()
        state.close_extensions()
        team.destroy()
        state.team = None
        state.detach()
        self._release()

    Disconnect = Free

    def Abort(self, errorcode: int = 0) -> NoReturn:
        abort_job(operator.index(errorcode))

    def Get_attr(self, keyval: int) -> Any:
        self._get_state()
        match keyval:
            case constants.TAG_UB:
                return constants.MAX_TAG
            case constants.IO:
                return constants.ANY_SOURCE
            case constants.APPNUM | constants.WTIME_IS_GLOBAL:
                return 0
            case constants.LASTUSEDCODE:
                return get_last_used_code()
            case constants.UNIVERSE_SIZE:
                return COMM_WORLD.size
        return super().Get_attr(keyval)

    def Is_inter(self) -> bool:
        self._get_state()
        return False

    def Is_intra(self) -> bool:
        return not self.Is_inter()

    def Get_topology(self) -> int:
        return UNDEFINED if self._get_state().topology is None else CART

    is_inter = property(Is_inter)
    is_intra = property(Is_intra)
    topology = property(Get_topology)
    is_topo = property(lambda self: self.topology != UNDEFINED)

    @classmethod
    def Get_parent(cls) -> Intercomm:
        """Return the null communicator, since no PE is spawned."""
        return Intercomm()

    def Is_revoked(self) -> bool:
        self._get_state()
        return False


class Intracomm(Comm):
    def Create_group(self, group: Group, tag: int = 0) -> Intracomm:
        self._parse_subgroup("Create_group", group)
        return Intracomm.Create_from_group(group)

    @classmethod
    def Create_from_group(
        cls, group: Group, stringtag: str = "", info: Info = INFO_NULL, errhandler: Any = None
    ) -> Self:
        comm = cls._from_team(Team.from_pes(pes) if (pes := get_pes(group)) else Team())
        if comm and errhandler is not None:
            comm.Set_errhandler(errhandler)
        return comm

    @collective_call
    def Create_cart(
        self, dims: Sequence[int], periods: Sequence[bool] | None = None, reorder: bool = False
    ) -> Cartcomm:
        grid = parse_grid(self, dims, periods)
        return self._make_cart("Create_cart", range(math.prod(grid.dims)), grid, grid)

    def _make_cart(
        self, call: str, ranks: Sequence[int], grid: Grid, arguments: object
    ) -> Cartcomm:
        split = self._prepare_split(call, ranks, zlib.crc32(repr(arguments).encode()))
        return Cartcomm._from_team(run_in_order(get_current_job(), self._get_comms(), split), grid)

    def Cart_map(self, dims: Sequence[int], periods: Sequence[bool] | None = None) -> int:
        grid = parse_grid(self, dims, periods)
        return self.rank if self.rank < math.prod(grid.dims) else UNDEFINED


class Topocomm(Intracomm, NeighborCollectives):
    _neighbors: list[int]

    def _has_valid_class(self) -> bool:
        return bool(self.is_topo)

    def _create_neighbors(self) -> list[int]:
        grid: Grid = self._state.topology
        axes = range(len(grid.dims))
        return [grid.shift_rank(self.rank, axis, step) for axis in axes for step in (-1, 1)]

    inedges = outedges = property(lambda self: self._neighbors.copy())
    inoutedges = property(lambda self: (self.inedges, self.outedges))
    indegree = outdegree = property(lambda self: len(self._neighbors))
    degrees = property(lambda self: (self.indegree, self.outdegree))


class Cartcomm(Topocomm, CartesianMethods):
    @collective_call
    def Sub(self, remain_dims: Sequence[bool]) -> Cartcomm:
        grid = self._get_grid()
        remains = parse_integers(map(bool, remain_dims), len(grid.dims))
        subgrid, ranks = grid.select_axes(remains), grid.list_subgrid_ranks(self.rank, remains)
        return self._make_cart("Sub", ranks, subgrid, remains)


class _UnsupportedComm(Comm):
    """A class that has only null handles."""

    def _has_valid_class(self) -> bool:
        return False


class Graphcomm(_UnsupportedComm, Topocomm):
    pass


class Distgraphcomm(_UnsupportedComm, Topocomm):
    pass


class Intercomm(_UnsupportedComm):
    pass


add_unsupported(Comm, "fault tolerance", "Revoke Get_failed Ack_failed Agree Iagree Shrink Ishrink")
add_unsupported(Comm, "dynamic processes", "Join")
add_unsupported(Intracomm, "dynamic processes", "Spawn Spawn_multiple Accept Connect")
add_unsupported(Intracomm, "intercommunicators", "Create_intercomm")
add_unsupported(Intracomm, "graph topologies", "Create_graph Graph_map")
add_unsupported(Intracomm, "graph topologies", "Create_dist_graph Create_dist_graph_adjacent")
add_unsupported(Intercomm, "intercommunicators", "Create_from_groups Merge")
add_unsupported(Intercomm, "intercommunicators", "Get_remote_group Get_remote_size")

COMM_NULL = Comm._define("COMM_NULL", None)
COMM_SELF = Intracomm._define("COMM_SELF", PredefinedCommState("MPI_COMM_SELF", is_world=False))
COMM_WORLD = Intracomm._define("COMM_WORLD", PredefinedCommState("MPI_COMM_WORLD", is_world=True))
