"""The communicator: the sync headers, staging buffers and call order of one team or queue."""

import zlib
from array import array
from collections.abc import Hashable, Sequence
from ctypes import addressof, c_int64, sizeof
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shmem.abi.layout import LINE_PAIR, CommState, SyncHeader
from shmem.abi.signature import describe_call, describe_mismatch
from shmem.job.tuning import Tuning


@dataclass(frozen=True)
class CommLayout:
    """The view of a communicator that algorithms use."""

    rank: int
    state: Any  # address of the CommState. In a program template, these addresses are registers
    payloads: Sequence[Any]  # address of the payload of each member's first staging buffer
    segment: range  # addresses that all PEs can reach
    heap: range  # this PE's symmetric heap
    tuning: Tuning
    swap_buffers: Sequence[Any] = ()  # one per member if there are two members, else none
    # From a member's first payload to its tile buffers. With 0, the staging buffers hold tiles.
    tile_distance: int = 0

    @property
    def size(self) -> int:
        return len(self.payloads)

    def variant(self, tag: int) -> int:
        """Return a hash that distinguishes equal signatures whose protocols may differ."""
        return zlib.crc32(str(tag).encode(), self.tuning.checksum)


class Communicator:
    parent: Communicator | None = None  # set if this one only runs steps of that one's calls

    def __init__(
        self,
        members: Sequence[int],
        rank: int,
        comm_headers: Sequence[int],
        doorbells: Sequence[int],
        segment: range,
        heap: range,
        tuning: Tuning,
        name: int,
        shares_memory: bool,
    ) -> None:
        self.members = tuple(members)
        self.rank = rank
        self.size = len(members)
        self.comm_headers = tuple(comm_headers)  # address of each member's CommHeader
        self.name = name  # equal on all members, and unique among communicators with these members
        self.shares_memory = shares_memory  # whether loads and stores reach every member's memory
        self.closed = False
        self.timeout: float | None = None  # seconds per wait, in place of SHMEM_TIMEOUT
        self.programs: dict[Hashable, Any] = {}  # the program cache of higher layers
        self._segment, self._heap, self._tuning = segment, heap, tuning
        self._headers = array("q", [address + LINE_PAIR for address in comm_headers])
        self._doorbells = array("q", doorbells)
        self.state = self._sync_state = state = CommState(
            self.size, rank, self._headers.buffer_info()[0], self._doorbells.buffer_info()[0]
        )
        self.address = addressof(state)
        if shares_memory:
            state.staging_bytes, state.staging_mask = tuning.staging_bytes, tuning.staging_count - 1
            state.tile_bytes = tuning.tile
            state.group_members = tuning.group_members * (self.size >= tuning.tree_members)
            state.swap_buffer = comm_headers[rank] + tuning.comm_bytes - tuning.tile
        else:
            state.staging_bytes, state.staging_mask = tuning.replicated_staging_bytes, 1

    @cached_property
    def shape(self) -> CommLayout:
        tuning, payload_offset = self._tuning, LINE_PAIR + sizeof(SyncHeader)
        pair = self.comm_headers if self.size == 2 and self.shares_memory else ()
        return CommLayout(
            self.rank,
            addressof(self._sync_state),
            tuple(address + payload_offset for address in self.comm_headers),
            self._segment,
            self._heap,
            tuning,
            tuple(address + tuning.comm_bytes - tuning.tile for address in pair),
            (tuning.tile_offset - payload_offset) * self.shares_memory,
        )

    def _get_header_offset(self, sequence: int) -> int:
        return int((sequence - 1 & self.state.staging_mask) * self.state.staging_bytes)

    def _get_header(self, rank: int, sequence: int) -> SyncHeader:
        return SyncHeader.from_address(self._headers[rank] + self._get_header_offset(sequence))

    def _get_latest_header(self, rank: int) -> SyncHeader:
        return self._get_header(rank, self.state.sequence)

    def describe_current_call(self) -> str:
        header = self._get_latest_header(self.rank)
        return describe_call(header.call, header.count)

    def get_posted_count_address(self) -> int:
        return addressof(self._get_latest_header(self.rank)) + SyncHeader.count.offset

    def list_pending_members(self) -> list[int]:
        """Return the PEs that have not reached this PE's latest synchronization."""
        latest, get_word = self.state.sequence, c_int64.from_address
        offset = self._get_header_offset(latest) + SyncHeader.sequence_number.offset
        headers = zip(self.members, self._headers, strict=True)
        return [pe for pe, address in headers if get_word(address + offset).value < latest]

    def describe_mismatch_with(self, rank: int) -> str:
        """Describe the earliest unverified call in which the member `rank` differs."""
        latest = self.state.sequence
        for sequence in range(min(self.state.verified + 1, latest), latest + 1):
            own, other = self._get_header(self.rank, sequence), self._get_header(rank, sequence)
            if bytes(own) != bytes(other):
                break
        return describe_mismatch(self.members[self.rank], own, self.members[rank], other)
