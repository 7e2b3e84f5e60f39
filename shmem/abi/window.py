"""The records of a window: memory of any size on each member, with locks and epochs of its own."""

from ctypes import Structure, sizeof
from enum import IntEnum

from shmem.abi.layout import LINE_PAIR, make_int64_fields

# The bits of an access: which buffers it has, and how it runs.
HAS_ORIGIN, HAS_RESULT, HAS_COMPARE = 1, 2, 4
IS_ATOMIC = 8  # it holds the member's `accumulate_lock`
IS_SINGLE = 16  # each buffer must have one item
# The values of `AccessBinder.reducer` that are not addresses.
REPLACES, KEEPS = 1, 2


class SyncOpcode(IntEnum):
    FLUSH = 0
    FENCE = 1
    LOCK = 2
    UNLOCK = 3
    LOCK_ALL = 4
    UNLOCK_ALL = 5
    POST = 6
    START = 7
    COMPLETE = 8
    WAIT = 9


class LockType(IntEnum):
    NONE = 0
    EXCLUSIVE = 1
    SHARED = 2
    UNCHECKED = 3  # the program guarantees that there is no conflict, so no ticket is taken


class WindowControl(Structure):
    """A member's words in shared memory, which start as 0. Each wait is for a word to grow.

    The lock is a fair readers-writer lock. A request takes a ticket, and waits until `read_turn` or
    `write_turn` reaches it. A PeerCounters for each member follows, at PEER_COUNTERS.
    """

    _fields_ = make_int64_fields(
        "next_ticket",
        "read_turn",
        "write_turn",
        "accumulate_lock",  # -1 while it is held
        "fence_count",
        "left_count",  # the members that have begun to free the window, or to finalize
        "waiter_count",  # if not 0, whoever advances a word here must wake all members
    )


class PeerCounters(Structure):
    """One member's `post` and `complete` calls that named the member whose words these are."""

    _fields_ = make_int64_fields("posts", "completions")


PEER_COUNTERS, PEER_COUNTER_BYTES = LINE_PAIR, sizeof(PeerCounters)
POSTS, COMPLETIONS = (
    PEER_COUNTERS + field.offset for field in (PeerCounters.posts, PeerCounters.completions)
)


class WindowState(Structure):
    """One PE's private view of a window. A WindowMember for each rank follows it."""

    _fields_ = make_int64_fields(
        "segment_start",  # of the window's job; 0 if the fast path must not be used
        "size",
        "rank",
        "foreign_types",  # address of the ForeignTypes, or 0 before any foreign buffer
        "is_exposing",  # between `post` and the wait for its completions
        "is_accessing",  # between `start` and `complete`
    )


class WindowMember(Structure):
    _fields_ = make_int64_fields(
        "address",  # of its memory, in the process `pid`
        "pid",  # 0 if this process can load and store at `address`
        "nbytes",
        "unit",  # the bytes that one step of a displacement counts
        "control",  # address of its WindowControl
        "pe",
        "lock_type",  # that this PE holds on it
        "is_target",  # whether this PE's `complete` must notify it
        "expected_posts",  # the values that this PE awaits in its counters for that member
        "expected_completions",
    )


STATE_BYTES, MEMBER_BYTES = sizeof(WindowState), sizeof(WindowMember)


class AccessBinder(Structure):
    """The call table's entry for one combination of operator, dtypes and datatypes."""

    _fields_ = make_int64_fields(
        "reducer",
        # The Python bytes of each operand's StridedLayout.
        *("origin_layout", "result_layout", "compare_layout", "target_layout"),
    )
