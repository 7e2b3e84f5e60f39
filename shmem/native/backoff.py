"""Adaptive waiting: spin, then yield, then sleep on this PE's doorbell."""

from shmem.abi.executor import Backoff, ProfilerState
from shmem.native.intrinsics import (
    alloca_words,
    as_words,
    atomic_add,
    atomic_or,
    call_pointer,
    cpu_relax,
    full_fence,
    get_runtime,
    load_acquire,
    make_accessor,
    read_clock,
    sched_yield,
    syscall,
)
from shmem.native.toolchain import export, native
from shmem.system.linux import FUTEX_SYSCALL, FUTEX_WAIT, FUTEX_WAKE

# Waking a sleeper costs tens of microseconds, so yield for well over that.
YIELD_NS = 1_000_000
# Python gets control this often: for Ctrl-C, deadlock checks, and stores that ring no doorbell.
SLICE_NS = 50_000_000
_ARMED = 1
_FUTEX_BITS = 0xFFFFFFFF
_ALL_SLEEPERS = 0x7FFFFFFF

as_backoff = make_accessor(Backoff)
_as_profiler = make_accessor(ProfilerState)


@export
def get_remaining_ns(backoff_address: int) -> int:
    """Return the nanoseconds left of the time slice, which starts at the first call."""
    backoff = as_backoff(backoff_address)
    time = read_clock()
    if backoff.deadline == 0:
        backoff.deadline = time + (backoff.time_slice_ns or SLICE_NS)
    return backoff.deadline - time


@export
def back_off(backoff_address: int) -> int:
    """Delay after a failed poll. Return 1 to poll again, or 0 to return to Python first."""
    backoff = as_backoff(backoff_address)
    runtime = get_runtime()
    if runtime.profiler and backoff.poll_count == 0:
        backoff.profiler, backoff.start_time = runtime.profiler, read_clock()
    backoff.poll_count += 1
    if backoff.poll_count <= runtime.spin_count:
        cpu_relax()
        return 1
    if backoff.holds_gil:
        return 0
    remaining = get_remaining_ns(backoff_address)
    if remaining <= 0:
        return 0
    # What this PE waits for may depend on a peer that waits for one of this PE's requests.
    endpoint = runtime.message_endpoint
    if endpoint and call_pointer(runtime.progress_messages, endpoint):
        backoff.yield_start = 0
        return 1
    time = backoff.deadline - remaining
    if backoff.yield_start == 0:
        backoff.yield_start = time
    if time - backoff.yield_start < YIELD_NS:
        sched_yield()
    elif backoff.doorbell_value == 0:
        # One more poll follows: a write after it finds the doorbell armed, and rings.
        backoff.doorbell_value = atomic_or(runtime.doorbell, _ARMED) | _ARMED
        full_fence()
    else:
        timespec = alloca_words()
        as_words(timespec)[0] = 0
        as_words(timespec)[1] = remaining
        expected = backoff.doorbell_value & _FUTEX_BITS
        syscall(FUTEX_SYSCALL, runtime.doorbell, FUTEX_WAIT, expected, timespec)
        backoff.doorbell_value = 0
    return 1


@native
def finish_wait(backoff_address: int) -> None:
    backoff = as_backoff(backoff_address)
    if backoff.profiler:
        arguments = alloca_words()
        as_words(arguments)[0], as_words(arguments)[1] = backoff.profiler, backoff.start_time
        call_pointer(_as_profiler(backoff.profiler).observe_wait, arguments)
        backoff.profiler = 0
    backoff.poll_count = 0
    backoff.yield_start = 0
    backoff.doorbell_value = 0
    backoff.wait_count += 1


@native
def ring_doorbell(doorbell: int) -> None:
    """Wake a PE's sleepers. A full fence must lie between the write that they await and this."""
    if load_acquire(doorbell) & _ARMED:
        atomic_add(doorbell, 1)
        syscall(FUTEX_SYSCALL, doorbell, FUTEX_WAKE, _ALL_SLEEPERS, 0)


@native
def signal_counter(address: int, amount: int, doorbell: int) -> None:
    atomic_add(address, amount)
    full_fence()
    ring_doorbell(doorbell)


@export
def has_reached(arguments: int) -> int:
    """For WAIT: (address, value). Return whether the word at the address is at least the value."""
    return load_acquire(as_words(arguments)[0]) >= as_words(arguments)[1]


@export
def add_and_ring(arguments: int) -> int:
    """For CALL: (address, amount, doorbell)."""
    values = as_words(arguments)
    signal_counter(values[0], values[1], values[2])
    return 0
