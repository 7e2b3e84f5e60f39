"""The records behind point-to-point messages.

A PE writes packets for each peer into a chain of pages in its own arena. A short message is one
eager packet. A long or synchronous one starts as an RTS, and moves once a receive has matched it:
see `native.p2p_rendezvous`. While a receiver holds MAX_UNEXPECTED_BYTES of a sender's unmatched
payloads, that sender's short messages start as an RTS too. So the receiver can always read on to a
later tag, and keeps only a header for each further request of the sender.

Python relays the packets of a PE on another host, so all messages are matched in the same tables.

directory = Directory | first page for each PE | flags of each PE
page      = PageHeader | packet | packet | ...
packet    = PacketHeader | payload
"""

from ctypes import Structure, sizeof
from enum import IntEnum

from shmem.abi.layout import CACHE_LINE, LINE_PAIR, make_int64_fields, round_up

MAX_EAGER_BYTES = 32 << 10
PAGE_BYTES = 64 << 10
FRAGMENT_BYTES = PAGE_BYTES // 4 - 2 * CACHE_LINE
# A peer can always have this many pages, and the fragments of long messages never take more.
CREDIT_PAGES = 6
# Senders wait once this many pages are unread.
BACKLOG_PAGES = (64 << 20) // PAGE_BYTES
MAX_UNEXPECTED_BYTES = 64 << 20
# A sender on another host is told each time that this many bytes of its packets are consumed.
CREDIT_BYTES = 1 << 20
SIZE_CLASS_COUNT = 6
MAX_SWAP_BUFFERS = 8  # that one PE creates in a job
MIN_SWAPPED_BYTES = 1024  # of an eager payload in a swap buffer
# The bits of the word that a receiver keeps in each sender's directory.
QUEUE_FULL, PREFERS_STREAMED = 1, 2
MIN_STREAMED_BYTES = 2048
INITIAL_BUCKET_COUNT = 4096
MAX_LISTED_MESSAGES = 16  # in the report of a wait
ANY_PE = ANY_TAG = -1
NULL_PE = -2  # a transfer with it completes at once and moves nothing
# A dtype is encoded as its itemsize, above a checksum of its name.
ITEMSIZE_SHIFT = 32
OBJECT_DTYPE = 1 << ITEMSIZE_SHIFT  # the bytes of a serialized object

# The bits of a call's mode, and of `RequestState.mode`.
SENDS = 1 << 0
RECEIVES = 1 << 1
CHECKED = 1 << 2  # Python has validated the call, and it may run now
OBJECT = 1 << 3  # a source is a frame; a receive has no array, and allocates the payload
SYNCHRONOUS = 1 << 4  # a send completes only after a receive has matched it
PEEKS = 1 << 5  # a receive only reports the message
HOLDS = 1 << 6  # a receive reports the message and reserves it for a HELD receive
HELD = 1 << 7  # a receive's tag is the address that a HOLDS receive returned
POLLS = 1 << 8  # the call does not wait
MPI_RULES = 1 << 9  # wildcards are integers, dtypes are not compared, and truncation is not fatal
REMOTE = 1 << 10  # the peer may be on another host
CANCELLED = 1 << 11
# `data` is scratch memory for strided items, which `copy_items` copies. A send has not filled it.
HAS_ITEMS = 1 << 12
SHARES_COPY = 1 << 13  # a receive has offered its sender a share of the copy
UNPACKS = 1 << 14  # with HAS_ITEMS: a receive's message is in `data`, or has yet to arrive
LOADS = 1 << 15  # the result of an OBJECT receive may be a tuple of the unpickled object


class PacketType(IntEnum):
    UNWRITTEN = 0
    EAGER = 1  # link: the nanoseconds that the payload took, if timed; negative if STREAMED
    RTS = 2  # link: the offset of the sender's RequestState
    FRAGMENT = 3  # link: the address of the receiver's RequestState; tag: nanoseconds, if timed
    NEXT_PAGE = 4  # link: the offset of the next page
    SWAPPED = 5  # link: the offset of a swap buffer, which holds an EAGER or FRAGMENT packet


class CopyMethod(IntEnum):
    DIRECT = 0  # the receiver reads the source, in the segment or with CMA
    CACHED = 1  # the sender copies it into packets
    STREAMED = 2  # the same, with non-temporal stores
    SWAPPED = 3  # into swap buffers, while the receiver sends a long message too


class Command(IntEnum):
    """What Python asks of the endpoint, with up to two integers."""

    PROGRESS = 0  # (request, may_wait) -> whether it is done
    CANCEL = 1  # (request) -> whether it is cancelled
    PUSH_FREE = 2  # (offset of a FreeList, record)
    POP_FREE = 3  # (offset of a FreeList) -> a record, or 0
    LIST_UNEXPECTED = 4  # (pe, address for MAX_LISTED_MESSAGES (pe, context, tag)) -> their count
    POP_RELAYED = 5  # -> a request, or 0
    ACCEPT_PACKET = 6  # (pe, address of a packet from another host)
    COMPLETE = 7  # (relayed request)
    FREE_TABLES = 8  # once no thread uses the endpoint. Unexpected messages are discarded


class PacketHeader(Structure):
    _fields_ = make_int64_fields("kind", "context", "tag", "dtype", "nbytes", "link")


# A payload up to this size shares the header's cache line. A longer one starts at the next line.
INLINE_PAYLOAD_BYTES = CACHE_LINE - sizeof(PacketHeader)


class PageHeader(Structure):
    _fields_ = make_int64_fields("next", "was_read")


class Directory(Structure):
    """The part of a PE's state that its peers access."""

    _fields_ = make_int64_fields(
        "cts_stack",  # offset of the latest send that its receiver has answered
        "parts_read",  # counts the steps that receivers have taken on this PE's long messages
        "waiter_count",  # threads that poll, and so would write fragments at once
        "pid",
        "dtypes",  # offset of the latest entry of `p2p.dtype_codes`
    )


class RequestState(Structure):
    """One send or receive. It is in the arena, because the receiver writes its CTS into it."""

    _fields_ = make_int64_fields(
        "next",
        "sequence",  # the insertion order in a MatchTable
        "pe",
        *("older", "newer"),  # of an unexpected message: its neighbours from the same PE
        "done",
        "context",
        "tag",
        "mode",
        "dtype",
        "sent_dtype",
        "array",  # an owned reference that keeps `data` alive, or 0
        "data",
        "capacity",  # bytes in the array
        "nbytes",  # bytes in the message
        "transferred",  # bytes so far
        "allocation",  # from malloc: a frame's (address, size) pairs, or a received payload
        "peer_request",  # after a match, the address of the peer's record in the receiver
        "held_message",
        "copy_items",  # a function of (request, start, packed, nbytes)
        *("span_start", "span_stop"),  # with HAS_ITEMS: the addresses of the items
        "exchanged_bytes",  # of the send in the same call as this receive
        # The rest is used by long messages.
        "method",  # a CopyMethod, which the receiver sets in both records
        "deadline",  # for that choice
        "costs",  # address of the CopyCosts that chose it, or 0
        *("timed_bytes", "read_ns", "write_ns"),
        "offset",  # of the source in the segment; 0 if it is elsewhere
        "next_part",  # address of a pair in `allocation`
        "part_stop",  # the value of `transferred` up to which `data + transferred` is valid
        "participants",  # PEs that are still in a shared copy
        "target",  # the receiver's address
        "claimed",  # bytes that either PE has started to copy
        "copied",
        "has_failed",
    )


REQUEST_BYTES = round_up(sizeof(RequestState) + LINE_PAIR, LINE_PAIR)
# A synchronous send copies a payload that fits after its record, so the receiver needs no CMA.
REQUEST_PAYLOAD_OFFSET = sizeof(RequestState)
REQUEST_PAYLOAD_BYTES = REQUEST_BYTES - REQUEST_PAYLOAD_OFFSET


class MessageStatus(Structure):
    """The result of a request or probe. `source` is a rank, and `count` is in bytes."""

    _fields_ = make_int64_fields("source", "tag", "error", "count", "is_cancelled", "dtype_code")


class RequestObject(Structure):
    """The slots of a `shmem.Request`, which CPython lays out in alphabetical order."""

    _fields_ = make_int64_fields("array", "call", "channel", "comm_info", "record", "unpacking")


class LinkedList(Structure):
    """Of records whose first word links them."""

    _fields_ = make_int64_fields("first", "last")


class MatchTable(Structure):
    """A hash table with a LinkedList per bucket."""

    _fields_ = make_int64_fields("buckets", "bucket_count", "record_count", "insertion_count")


class FreeList(Structure):
    """A stack of free records."""

    _fields_ = make_int64_fields("top", "count")


class CopyCosts(Structure):
    """See `native.p2p_costs`."""

    _fields_ = make_int64_fields(
        *("direct", "cached", "streamed"),  # by CopyMethod; 0 until it has been timed
        "last_method",
        "trials_left",
        "trial_length",  # messages per method
        "time_to_trial",
    )


class PeerState(Structure):
    """This PE's private state for one other PE, or for itself."""

    _fields_ = make_int64_fields(
        "state",  # address of its PeState
        "is_remote",
        "sends",  # a LinkedList of those with packets still to write
        "_last_send",
        "pages",
        "pending_receives",  # unfinished receives that need its packets
        "write_address",
        "oldest_page",
        "newest_page",
        "read_address",
        "read_page",
        *("oldest_unexpected", "newest_unexpected"),
        "unexpected_bytes",  # of its short messages that no receive has matched
        "flags",  # as published in its directory
        "costs",  # address of two CopyCosts per size class: see `locate_costs`
        "consumed_bytes",  # of a remote PE's eager packets
    )


class EndpointState(Structure):
    """This PE's private state. The lock's holder makes progress on all of its messages."""

    _fields_ = make_int64_fields(
        "lock",
        "directory",
        "peers",
        "posted",  # address of a MatchTable: receives without a message
        "unexpected",  # address of a MatchTable: messages without a receive
        *("any_pe_receives", "any_tag_receives"),  # posted
        "first_pe",  # of the next pass, so that no sender starves the others
        *("readers", "_last_reader"),  # a LinkedList of receives that read their source in place
        *("writers", "_last_writer"),  # a LinkedList of sends that share their copy
        *("relayed", "_last_relayed"),  # a LinkedList of requests that Python must relay
        *("free_pages", "free_page_count"),  # a FreeList
        *("aging_pages", "_last_aging_page"),  # a LinkedList: see `reclaim_pages`
        *("aging_page_count", "max_aging_pages"),
        *("free_requests", "free_request_count"),  # a FreeList
        *("swap_buffers", "swap_buffer_count"),  # a FreeList
        "created_swap_buffers",
        "swap_credit",  # eager messages that may use a swap buffer, since as many were received
        "swap_deadline",  # until then, fragments wait for a swap buffer that is on its way
        "pages_in_use",
        "progress_count",  # passes that made progress
        "parts_read",  # the directory's count at the last pass
        "min_shared_copy_bytes",
        "min_exchange_cma_bytes",
        "last_long_send",  # its record may have been reused
        "needs_pages",  # Python must supply pages
        "needs_relay",  # Python must send `relayed` or credits
        "needs_credits",
        "mismatched_receive",  # a receive that its message does not fit; Python must fail the job
        "failed_allocation_bytes",  # Python must fail the job
        "is_notified",  # whether the progress thread has been notified
        "is_closed",  # the job has ended, or this process has forked from it
        "finish_call",  # from here on, Python objects
        "abort",
        "owner",
        "wake_thread",
        "wrap_payload",
        "pending",  # the set of incomplete requests
        "status_type",
    )


class CommInfo(Structure):
    """The fields of a communicator that messages need."""

    _fields_ = make_int64_fields(
        "endpoint",
        "context",
        "size",
        "members",
        "mode",  # MPI_RULES and REMOTE
        "max_tag",
        *("last_key", "last_code"),  # the latest hit in `datatype_codes`
        "stage_items",  # the address of that function of `dispatch.strided`, or 0
        "dtype_codes",  # from here on, Python objects
        "datatype_codes",  # for MPI: dtype codes by the `id` of a buffer specification's key
        "strided_context",  # for MPI, once a strided datatype was used: see `dispatch.strided`
        "channel",
        "raise_truncation",  # for MPI: takes the channel, the call, the size and the status
        "completed",  # if not 0, it replaces the Request of a send that completes at once
    )
