"""The records of prepared collectives. The GIL guards them, except `done` and `committed`."""

from ctypes import Structure

from shmem.abi.layout import make_int64_fields

MAX_ROUND_INPUTS = 6
HANDLE_SLOTS = "_arrays", "_plan", "_state"  # CPython stores slots in this order, sorted by name
# What `run_rounds` waits for, if that is not the RoundState at some address.
NO_ROUNDS, ALL_ROUNDS = 0, 1


class RoundState(Structure):
    """One handle. Its counts of rounds continue across restarts, so a waiter never misses one."""

    _fields_ = make_int64_fields(
        "done",
        "committed",
        "waited",
        "start",  # the count before the current rounds
        "limit",  # the count after them: closing lowers it to `committed`
        "next",  # address of the next RoundState in the queue, or 0
        "id",
        "preparing_thread",
        "committing_thread",  # that last committed or restarted it
        "argument_errors",  # the communicator's, when it was prepared or restarted
        # The remaining fields are copied from a `RoundPlan`.
        "queue",  # address of the QueueState
        "context",  # address of the program's ExecutionContext
        "repeat",
        "is_inline",
        "is_collective",
        "binds_arrays",  # whether the first two inputs are the addresses of the handle's arrays
        "identity",  # equal on all members, and different for any two of their handles
        "n_inputs",
        "variant",  # of the signature of the current rounds. The program's inputs follow it
        *(f"input_{index}" for index in range(MAX_ROUND_INPUTS)),
    )


class QueueState(Structure):
    _fields_ = make_int64_fields(
        "first",  # address of the first RoundState with rounds left, or 0
        "last",
        "is_running",  # whether a thread runs a program of the queue without the GIL
        "has_started",  # whether the first handle is inline, and in the middle of a round
        "is_pending",  # whether `fast_path_blockers` counts a PENDING_TASK for the queue
        "is_stopped",
        "failure_reporter",  # that of the RuntimeState, which identifies the job; 0 once closed
        "handle_count",
        "collective_count",  # of the prepared and restarted handles in which all members take part
        "comm",
        "is_notified",  # address of a word: whether the progress thread has been notified
        # Borrowed references to Python objects.
        *("append", "popleft"),  # of the deque that keeps the handles with rounds left alive
        *("wake", "abort", "job"),
    )
