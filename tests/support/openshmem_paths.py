"""Runs a test body on the slow path and on the fast path, and counts fast-path hits."""

import contextlib
import functools
import threading

import shmem
from shmem.abi.layout import HIT_COUNTERS
from shmem.abi.state import process


@contextlib.contextmanager
def count_hits():
    """Yield a dict that receives, on exit, the hit counters that increased within the block."""
    hits, initial = {}, {name: getattr(process, name) for name in HIT_COUNTERS}
    yield hits
    for name in HIT_COUNTERS:
        if increase := getattr(process, name) - initial[name]:
            hits[name.removesuffix("_hits")] = increase


@contextlib.contextmanager
def _capture_elsewhere():
    """While any thread captures, every call of the process takes the slow path."""
    capturing, done = threading.Event(), threading.Event()

    def capture():
        with shmem.capture():
            capturing.set()
            done.wait()

    thread = threading.Thread(target=capture)
    thread.start()
    capturing.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def both_paths(body, requires_hit=True):
    """Run `body` with the fast paths blocked, and again with them enabled."""

    @functools.wraps(body)
    def run(*args, **kwargs):
        shmem.init()
        with _capture_elsewhere(), count_hits() as hits:
            body(*args, **kwargs)
        assert not hits, f"the slow-path run took fast paths: {hits}"
        with count_hits() as hits:
            # RMA to a remote PE has no fast path.
            if not requires_hit or shmem.TEAM_SHARED.n_pes() < shmem.n_pes():
                shmem.quiet()  # shows that the fast path is enabled
            body(*args, **kwargs)
        assert hits.keys() & {"rma", "call_site"}, f"no RMA call took the fast path: {hits}"

    return run


# For a body whose calls the fast path sees, but must all leave to the slow path.
both_paths_with_fallback = functools.partial(both_paths, requires_hit=False)


def local_pes():
    """Return the numbers of this PE and of its left and right neighbors."""
    my_pe, n_pes = shmem.my_pe(), shmem.n_pes()
    return my_pe, (my_pe - 1) % n_pes, (my_pe + 1) % n_pes
