"""The layout of the segment, and the records that Python and compiled code share.

segment        = control | slice of PE 0 | slice of PE 1 | ...
control        = JobState | a PeState per PE | two HandshakeSlots per ordered pair of PEs
slice          = symmetric heap | arena
communicator   = CommHeader | ring of staging buffers | 2 tile buffers | swap buffer (in an arena)
staging buffer = SyncHeader | payload | a node of the synchronization tree
"""

from ctypes import Structure, c_char, c_int64, c_uint8, sizeof
from dataclasses import dataclass
from functools import cached_property

from shmem.system.settings import MAX_PES

WORD = 8
CACHE_LINE = 64
# CPUs prefetch cache lines in pairs, so words with different writers are this far apart.
LINE_PAIR = 2 * CACHE_LINE
HUGE_PAGE = 2 << 20
# An arena is this much larger than the heap, so that a small heap does not limit teams. The odd
# huge page makes the stride odd: see docs/internals/architecture.md.
ARENA_MARGIN = (1 << 30) + HUGE_PAGE
EXPOSURE_SLOTS = 4093
MAX_STAGING_COUNT = 16  # in a communicator's ring
MAX_LAG = MAX_STAGING_COUNT // 2 - 1  # see native.synchronization


def round_up(value: int, multiple: int) -> int:
    """Return the least multiple of `multiple` that is not below `value`."""
    return -(-value // multiple) * multiple


def make_int64_fields(*names: str) -> list[tuple[str, type]]:
    """Return the `_fields_` of a record that holds only 64-bit integers."""
    return [(name, c_int64) for name in names]


class JobState(Structure):
    _fields_ = make_int64_fields(
        "failure_reporter",  # 1 + the PE whose PeState says why the job failed; 0 while it runs
    )


class PublishedWaits(Structure):
    """The waits of a PE in which no thread can run. See `deadlock.WaitState`."""

    _fields_ = (
        ("is_cancellable", c_int64),  # a wait ends instead of failing the job in a deadlock
        ("mask_count", c_int64),
        ("needed_masks", c_uint8 * (MAX_PES // 8) * 8),  # one bit per PE
        ("description", c_char * 1024),
    )


class PeState(Structure):
    _fields_ = (
        ("doorbell", c_int64),  # a futex; odd while a thread of this PE may be asleep on it
        ("_doorbell_padding", c_uint8 * (LINE_PAIR - WORD)),
        ("atomic_user_count", c_int64),  # see native.atomic_domain_lock
        ("atomic_claim", c_int64),
        ("_atomic_padding", c_uint8 * (LINE_PAIR - 2 * WORD)),
        ("finalized", c_int64),
        ("cma_write_count", c_int64),  # of this PE's writes to private memory that are in flight
        ("messages", c_int64),  # offset of this PE's message queues in the segment; 0 before any
        ("blocked_state", c_int64),  # epoch << 32 | scan_count; 0 while any thread can run
        ("waits_for_any_pe", c_int64),
        ("waits", PublishedWaits),
        ("failure_type", c_char * 32),
        ("failure", c_char * 8192),
        ("exposed", c_uint8 * EXPOSURE_SLOTS),  # see Heap.expose
    )


PE_STATE_BYTES = round_up(sizeof(PeState), LINE_PAIR)


class HandshakeSlot(Structure):
    """The data that one PE sends another to open a communicator with it."""

    _fields_ = make_int64_fields("sequence_number", "members_hash", "comm_offset")


class CommHeader(Structure):
    _fields_ = make_int64_fields(
        "reference_count",  # members that may still read this communicator
        "host_offset",  # across hosts: of the buffers for the members on this PE's host, or 0
    )


class SyncHeader(Structure):
    """A synchronization's flag, and the signature of the call that it belongs to."""

    _fields_ = make_int64_fields("sequence_number", "call", "count", "context")


INLINE_BYTES = CACHE_LINE - sizeof(SyncHeader)  # of payload, in the same line as the flag


class CommState(Structure):
    """One PE's private view of a communicator."""

    _fields_ = (
        *make_int64_fields(
            "size",
            "rank",
            "headers",  # table of each member's staging buffer 0
            "doorbells",  # table of each member's doorbell
            "staging_bytes",
            "staging_mask",  # the number of staging buffers, minus 1
            "tile_bytes",
            "group_members",  # the fan-in of the synchronization tree; 0 if there is none
            "sequence",  # synchronizations posted so far
            "verified",  # those that all members are known to have posted, with equal signatures
            "next_staging",  # offset from staging buffer 0 to that of the next synchronization
            "next_tile",  # the same for the tile buffers
            "swap_buffer",  # in a communicator of two, the address of the one that this PE holds
            "is_cma_denied",  # whether CMA has failed on some member
            "issue_lock",  # not 0 while a thread issues a call
            "issued",  # order tickets issued to streams
            "completed",  # order tickets that streams have completed
            "argument_errors",  # calls that failed validation of their arguments
            "call_argument_errors",  # that count when the running call was issued
        ),
        ("history", SyncHeader * MAX_STAGING_COUNT),  # copies of the latest posted headers
    )


HIT_COUNTERS = (
    "collective_hits",  # blocking, including `copy` and graph replay
    "packed_hits",  # those of `collective_hits` that ran on contiguous copies
    "stream_hits",
    "alltoallv_hits",
    "frame_hits",
    "mpi_collective_hits",
    "rma_hits",
    "call_site_hits",
    "message_hits",
    "launch_hits",
    "elementwise_hits",
    "layout_hits",
    "repeat_hits",
    "round_hits",
)


class RuntimeState(Structure):
    """The global state of compiled code. One record serves every job of this process."""

    _fields_ = make_int64_fields(
        "fast_path_blockers",  # reasons to take the slow path: no healthy job, or a capture
        "my_pe",
        "n_pes",
        "segment_start",
        "segment_end",
        "failure_reporter",  # address of that word of the JobState
        "doorbell",  # address of this PE's doorbell
        "spin_count",  # polls before a wait yields its core
        "streaming_bytes",  # output size from which stores are non-temporal
        "remote_streaming_bytes",  # see job.tuning
        "is_cma_denied",  # whether process_vm_readv or process_vm_writev has failed
        "allocation_count",  # of live symmetric arrays
        "profiler",  # address of the ProfilerState while profiling, else 0
        "freed_ranges",  # address of the heap's Quarantine.table
        "heap_start",  # address of PE 0's heap
        "stride",  # from one PE's slice to the next
        "local_pe_start",  # the PEs in range(local_pe_start, local_pe_stop) are on this host
        "local_pe_stop",
        "spans_hosts",
        "call_table",  # address of CALL_TABLE_SLOTS CallTableSlots
        "message_endpoint",  # address of the job's EndpointState, or 0
        "progress_messages",  # a function of that, which returns whether it made progress
        "unpickle_frame",  # the address of that function, once its library is loaded
        "kernel_thread",  # the thread that runs a CollectiveKernel, or 0
        # Borrowed references to Python objects.
        *("none", "true", "false", "ellipsis", "absent", "int64_dtype"),
        *("int", "float", "str", "bytes", "list", "tuple", "dict"),
        *("ndarray", "int32", "int64", "uint64", "float64"),
        *("allocation_type", "request_type"),
        *("in_place", "datatype_type", "op_type"),  # of the MPI interface, once it is imported
        *("mpi_request_type", "persistent_type", "completed"),  # likewise
        *("memoryview", "mmap", "obj_name"),  # two types, and the string "obj"
        "kernel_team",  # replaces the world team in the collectives of `kernel_thread`
        *("copy", "empty_like"),  # each takes an array, and returns a new one in C order
        "deserialize",  # the loader for which compiled code may substitute `unpickle_frame`
        *("resume", "handle_status", "handle_error"),  # see Executable
        *("run_cached", "save_error", "check_signals"),  # see native.call_sites
        # Written by fast paths, so kept off the cache lines of the fields that they read.
        "next_signal_check",
        "run_in_frame",  # see `take_frame_function`
        *("bytes_until_probe", "cached_store_votes"),  # see native.memcpy; not atomic
        "seed",  # of the choice among the elements that satisfy a WaitMode.ANY condition
        *HIT_COUNTERS,  # calls that each fast path has handled; not atomic
    )


@dataclass(frozen=True)
class SegmentLayout:
    """Offsets from the start of the segment."""

    n_pes: int
    heap_size: int

    def get_pe_state_offset(self, pe: int) -> int:
        return LINE_PAIR + pe * PE_STATE_BYTES

    def get_handshake_offset(self, sender: int, receiver: int, sequence_number: int) -> int:
        index = 2 * (sender * self.n_pes + receiver) + sequence_number % 2
        return self.get_pe_state_offset(self.n_pes) + index * sizeof(HandshakeSlot)

    @cached_property
    def control_size(self) -> int:
        return self.get_handshake_offset(self.n_pes, 0, 0)

    @cached_property
    def arena_size(self) -> int:
        return round_up(self.heap_size, HUGE_PAGE) + ARENA_MARGIN

    @cached_property
    def stride(self) -> int:
        return round_up(self.heap_size, HUGE_PAGE) + self.arena_size

    def heap(self, pe: int) -> int:
        return round_up(self.control_size, HUGE_PAGE) + pe * self.stride

    def arena(self, pe: int) -> int:
        return self.heap(pe + 1) - self.arena_size

    @property
    def segment_size(self) -> int:
        return self.heap(self.n_pes)
