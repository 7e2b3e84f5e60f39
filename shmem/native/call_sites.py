"""The entry into the runtime from users' compiled code, with or without the GIL.

The arguments are descriptors: records on the caller's stack, laid out like NumPy's arrays and
scalars. So they take the same fast paths as calls from Python, and the same slow paths.
"""

from shmem.abi.executor import OBJECT_HEADER
from shmem.abi.layout import WORD
from shmem.abi.rma import DESCRIPTOR_WORDS, ArgumentSlot, CallSite, DispatchKind
from shmem.native.backoff import SLICE_NS
from shmem.native.cpython import (
    as_array,
    call_function,
    decref,
    ensure_gil,
    fetch_error,
    from_word,
    get_thread_id,
    holds_gil,
    restore_gil,
)
from shmem.native.dispatch.collectives import TEAM
from shmem.native.dispatch.rma import dispatch_rma
from shmem.native.intrinsics import alloca_zeroed, as_words, get_runtime, make_accessor, read_clock
from shmem.native.toolchain import export

_as_call_site, _as_slot = make_accessor(CallSite), make_accessor(ArgumentSlot)

_SLOT_BYTES = WORD * len(ArgumentSlot._fields_)
_SIGNAL_CHECK_INTERVAL = 64


@export
def _call_python(function: int, arguments: int, n_arguments: int) -> int:
    """Call `function` with the GIL. Return its result (borrowed), or 0 if it raised."""
    result = call_function(function, arguments, n_arguments, 0)
    decref(result)
    if result == 0:
        error = alloca_zeroed()
        as_words(error)[0] = fetch_error()
        decref(call_function(get_runtime().save_error, error, 1, 0))
        decref(as_words(error)[0])
    return result


@export
def _check_signals() -> int:
    """Call into Python periodically, so that signal handlers and other threads can run."""
    runtime = get_runtime()
    if not holds_gil():
        if read_clock() < runtime.next_signal_check:
            return 1
        runtime.next_signal_check = read_clock() + SLICE_NS
    state = ensure_gil()
    succeeded = _call_python(runtime.check_signals, 0, 0)
    restore_gil(state)
    return succeeded


@export
def enter_call_site(site_address: int, descriptors: int, result: int) -> int:
    """Run a CallSite's call. Return 0 if it raised: the exception is saved for this thread."""
    runtime, site = get_runtime(), _as_call_site(site_address)
    objects = alloca_zeroed()
    for index in range(site.n_slots):
        slot = _as_slot(site.slots + index * _SLOT_BYTES)
        descriptor = descriptors + slot.argument * DESCRIPTOR_WORDS * WORD
        if slot.argument < 0:
            as_words(objects)[index] = slot.object
        elif slot.object == 0:
            as_words(objects)[index] = as_words(descriptor + OBJECT_HEADER)[0]
        else:
            as_words(descriptor + OBJECT_HEADER - WORD)[0] = slot.object
            as_array(descriptor).dtype = slot.dtype
            as_words(objects)[index] = descriptor

    site.calls += 1
    if site.calls % _SIGNAL_CHECK_INTERVAL == 0 and not _check_signals():
        return 0
    if site.kind == DispatchKind.FAST_PATH.value and dispatch_rma(objects, result):
        runtime.call_site_hits += 1
        return 1

    state = ensure_gil()
    outcome = runtime.none
    if site.kind == DispatchKind.CACHED_COLLECTIVE.value:
        if runtime.kernel_thread == get_thread_id():  # Python validates any explicit team
            is_world = as_words(objects)[TEAM] == runtime.none
            as_words(objects)[TEAM] = runtime.kernel_team if is_world else 0
        outcome = _call_python(runtime.run_cached, objects, site.n_slots)
        runtime.call_site_hits += outcome == runtime.true
    if outcome == runtime.none:
        as_words(objects)[0], as_words(objects)[1] = from_word(descriptors), from_word(result)
        outcome = _call_python(site.call_python, objects, 2)
        decref(as_words(objects)[0])
        decref(as_words(objects)[1])
    restore_gil(state)
    return outcome
