"""The choice among the ways to copy a message, by the time that each has taken lately.

No rule can know the fastest. Cached stores are twice as fast as non-temporal ones between cores
that share a cache, and half as fast between others. Reading in place wins while the source is in
the receiver's cache. Virtual CPUs hide their caches, and move. So both PEs time their copies, and
the receiver now and then tries the other methods again.
"""

from ctypes import sizeof

from shmem.abi.p2p import MAX_EAGER_BYTES, PAGE_BYTES, SIZE_CLASS_COUNT, CopyCosts, CopyMethod
from shmem.native.intrinsics import as_words, make_accessor
from shmem.native.toolchain import export

_as_costs = make_accessor(CopyCosts)
_COSTS_BYTES = sizeof(CopyCosts)
_DIRECT, _CACHED, _STREAMED, _ = map(int, CopyMethod)
_COST_UNIT_BYTES = 64 << 10
# A trial's first message, and this many bytes, find the caches as another method has left them.
_WARM_UP_BYTES = 12 * PAGE_BYTES
# Between trials, the best method runs for this many times as long as they took.
_TRIAL_INTERVAL = 32


@export
def locate_costs(table: int, nbytes: int, is_in_segment: int) -> int:
    """Return the CopyCosts for a message. Each size class is four times the previous one."""
    size_class, limit = 0, MAX_EAGER_BYTES
    while nbytes > limit and size_class < SIZE_CLASS_COUNT - 1:
        size_class, limit = size_class + 1, 4 * limit
    return table + (2 * size_class + (is_in_segment != 0)) * _COSTS_BYTES


@export
def choose_method(address: int, nbytes: int, allows_direct: int) -> int:
    """Return the CopyMethod for the next message."""
    costs, by_method = _as_costs(address), as_words(address)
    best = _CACHED if costs.cached <= costs.streamed else _STREAMED
    # A direct read also delays the sender's next write to its source, which is not timed.
    if allows_direct and costs.direct * 9 // 8 < by_method[best]:
        best = _DIRECT
    if costs.trials_left == 0:
        costs.time_to_trial -= by_method[best]
        if costs.time_to_trial > 0:
            return best
        costs.trial_length = 2 + _WARM_UP_BYTES // nbytes
        costs.trials_left = costs.trial_length * (_STREAMED + (1 if allows_direct else 0))
    costs.trials_left -= 1
    if costs.trials_left == 0:
        trial_time = costs.trial_length * (costs.direct + costs.cached + costs.streamed)
        costs.time_to_trial = _TRIAL_INTERVAL * trial_time
    method = _STREAMED - costs.trials_left // costs.trial_length
    return method if allows_direct else max(method, _CACHED)


@export
def record_cost(address: int, method: int, nanoseconds: int, nbytes: int) -> int:
    """A cost rises slowly while its method is in use, so that one preemption changes nothing."""
    costs, by_method = _as_costs(address), as_words(address)
    cost = nanoseconds * _COST_UNIT_BYTES // max(nbytes, 1) + 1
    if method == costs.last_method and by_method[method]:
        cost = min(cost, by_method[method] * 5 // 4 + 1)
    by_method[method], costs.last_method = cost, method
    return 0
