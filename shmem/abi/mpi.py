"""The structs and constants that `internode` shares with `native.mpi`."""

from ctypes import Structure, c_int64, c_uint8
from enum import IntEnum

from shmem.abi.layout import make_int64_fields

EAGER_PACKET_BYTES = 2048  # MPI libraries send this size eagerly, so a receive never blocks
# A replica of a staging buffer has memory for this much, until a step needs more.
REPLICA_PREFIX_BYTES = 16 << 10


class Tag(IntEnum):
    HEADER = 0  # HEADER and PART make up an active message
    PART = 1
    EAGER = 2


class EagerPacket(Structure):
    """Followed by `n_parts` parts: a segment offset, a length, and data padded to whole words."""

    _fields_ = make_int64_fields(
        "sender",
        "header",  # offset of the sync header that gets the next four fields; 0 in a wakeup
        "sequence_number",  # in a wakeup, 1 if it follows a write
        "call",
        "count",
        "context",
        "n_parts",
    )


class SendSlot(Structure):
    _fields_ = (("in_use", c_int64), ("request", c_int64), ("packet", c_uint8 * EAGER_PACKET_BYTES))


MPI_FUNCTIONS = "improbe", "iprobe", "mrecv", "imrecv", "isend", "test", "win_sync"


class EagerState(Structure):
    _fields_ = make_int64_fields(
        *MPI_FUNCTIONS,  # their addresses
        "communicator",  # these three differ between libraries
        "byte",
        "any_source",
        "window",  # its handle while memory is attached and the epoch is open, else 0
        "active_syncs",  # threads in `sync_window`
        "error",  # of an MPI call, until Python raises it
        "my_pe",
        "segment",
        "doorbells",  # table of the local PEs' doorbell addresses
        "n_doorbells",
        "send_slots",  # these three are tables by PE
        "sent",
        "handled",
        "last_wakeup_time",  # these two are in nanoseconds
        "yield_start_time",
        "stop",  # ends `serve_window`
    )


class SendDescriptor(Structure):
    """One member's sends and receives on a communicator that spans hosts."""

    _fields_ = make_int64_fields(
        "eager",
        "comm",
        "header",  # offset of this member's first sync header
        "sent",  # table by receiver: whether this step was sent as an eager packet
        "receivers",  # table of a PE for each other host
        "n_receivers",
        "incoming",  # table of the first sync headers that this member receives for its host
        "n_incoming",
        "is_over",  # whether the fast path completed this step
    )


class ExchangeStage(IntEnum):
    """Each round of an exchange passes through the first four."""

    SEND = 0
    MATCH = 1
    RECEIVE = 2
    COMPLETE_SEND = 3
    DONE = 4
    MISMATCH = 5


class Exchange(Structure):
    """One member's state of the exchange among a communicator's leaders."""

    _fields_ = make_int64_fields(
        "eager",
        "communicator",  # MPI's handle
        "comm",
        "host_comm",  # of the members on this host, or 0 if there is only one
        "buffer",  # a block for each host, which starts with a SyncHeader
        "capacity",
        "stride",  # between the blocks
        "n_hosts",
        "pes",  # these two tables and the blocks are by host, starting with this one
        "tags",
        "distance",  # to the hosts of the current round
        "stage",
        "send_request",
        "receive_request",
    )
