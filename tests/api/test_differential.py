"""One random call through every path must give the bytes of a NumPy oracle, or the same error.

All PEs draw the same case. Its arrays are views of two byte buffers, which are compared whole, so
a write to a gap, a stride's hole or the surrounding memory shows too.
"""

import random
from dataclasses import dataclass

import numba
import numpy as np
import pytest

import shmem

BUFFER_BYTES = 1 << 19
OFFSETS = [64, 128, 192]
PADDED = np.dtype([("flag", "i1"), ("value", "i4")], align=True)
FIELD_VIEW = np.dtype([("x", "f4"), ("id", "i2"), ("y", "i2")])[["x", "y"]]
NUMBERS = [np.dtype(code) for code in ("u1", "i2", "i4", ">i4", "i8")]
RECORDS = [
    np.dtype([("a", "i2"), ("b", "u1", (3,))]),
    np.dtype([("a", "u1"), ("nested", [("b", "i2")])]),
    np.dtype([("a", "u1"), ("padded", PADDED)]),
    np.dtype([("views", FIELD_VIEW, (2,))]),
    np.dtype({"names": ["a", "b"], "formats": ["u1", "i2"], "offsets": [3, 0]}),
    PADDED,
    FIELD_VIEW,
]
REDUCTIONS = ["allreduce", "reduce_scatter", "scan"]
MOVES = ["copy", "put", "get", "sendrecv", "broadcast", "allgather", "alltoall", "alltoallv"]


@dataclass
class View:
    buffer_index: int
    offset: int
    count: int
    layout: str
    dtype: np.dtype
    is_writeable: bool = True

    def select(self, buffers):
        count, buffer = self.count, buffers[self.buffer_index]
        elements = np.ndarray(2 * count, self.dtype, buffer, self.offset)
        rows = 2 - count % 2
        view = {
            "flat": elements[:count],
            "matrix": elements[:count].reshape(rows, count // rows),
            "strided": elements[::2],
            "reversed": elements[:count][::-1],
            "columns": elements.reshape(rows, 2 * count // rows)[:, : count // rows],
            "fortran": elements[:count].reshape(count // rows, rows).T,
        }[self.layout]
        view.flags.writeable = self.is_writeable
        return view


@dataclass
class Case:
    call: str
    count: int  # of one block
    target: View
    source: View
    seed: int
    error: type[Exception] | None = None


def draw_case(seed, calls, dtypes=None, layouts=None):
    """Draw a random call. Buffer 0 is symmetric and buffer 1 is private."""
    draw, n_pes = random.Random(seed), shmem.n_pes()
    call = draw.choice(calls)
    dtype = draw.choice(dtypes or (NUMBERS if call in REDUCTIONS else NUMBERS + RECORDS * 2))
    count = draw.choice([0, 1, 2, 6, 50, 2000])
    is_one_sided = call in ("put", "get")
    layouts = layouts or ["flat", "flat", "strided", "reversed"] + ["matrix", "columns"] * (
        call != "alltoallv"
    ) + ["fortran"] * (call != "alltoallv" and not is_one_sided)
    target_blocks = n_pes if call in ("allgather", "alltoall", "alltoallv") else 1
    source_blocks = n_pes if call in ("reduce_scatter", "alltoall", "alltoallv") else 1
    target, source = (
        View(draw.randrange(2), draw.choice(OFFSETS), count * blocks, draw.choice(layouts), dtype)
        for blocks in (target_blocks, source_blocks)
    )
    if is_one_sided:  # an overlap would race with the peer's access
        target.buffer_index, source.buffer_index = (0, 1) if call == "put" else (1, 0)
    elif draw.random() < 0.3:
        source.offset += draw.choice([1, dtype.itemsize])
    case = Case(call, count, target, source, seed)
    if dtypes is None and count:
        match draw.randrange(25):
            case 0:
                target.is_writeable, case.error = False, ValueError
            case 1 if call != "sendrecv":  # there the receiver detects it, and the job fails
                target.dtype, case.error = np.dtype("f4"), TypeError
            case 2 if call not in ("sendrecv", "alltoallv"):
                target.count, case.error = target.count - 1, ValueError
    return case


def make_buffers(case, pe):
    """Return random bytes that cover the extent of `case` and a margin."""
    views = case.target, case.source
    nbytes = 512 + max(2 * view.count * view.dtype.itemsize for view in views)
    return np.random.default_rng([case.seed, pe]).integers(0, 256, (2, nbytes), np.uint8)


def assign_fields(target, values):
    if target.dtype.names is None:
        target[...] = values
    for name in target.dtype.names or ():
        assign_fields(target[name], values[name])


def compute_expected(case):
    my_pe, n_pes, count = shmem.my_pe(), shmem.n_pes(), case.count
    buffers = make_buffers(case, my_pe)
    if case.error:
        return buffers
    sources = [case.source.select(make_buffers(case, pe)).flatten() for pe in range(n_pes)]
    own_blocks = [source[my_pe * count : (my_pe + 1) * count] for source in sources]
    parts = {
        "copy": [sources[my_pe]],
        "put": [sources[my_pe - 1]],
        "sendrecv": [sources[my_pe - 1]],
        "get": [sources[(my_pe + 1) % n_pes]],
        "broadcast": [sources[-1]],
        "scan": sources[: my_pe + 1],
        "allgather": sources,
        "allreduce": sources,
    }.get(case.call, own_blocks)
    values = sum(parts) if case.call in REDUCTIONS else np.concatenate(parts)
    target = case.target.select(buffers)
    assign_fields(target, values.reshape(target.shape))
    return buffers


def issue_call(case, target, source, stream=None):
    pe, n_pes = shmem.my_pe(), shmem.n_pes()
    right, left = (pe + 1) % n_pes, (pe - 1) % n_pes
    arguments = {
        "put": [right],
        "get": [right],
        "sendrecv": [right, left],
        "broadcast": [n_pes - 1],
        "alltoallv": [[case.count] * n_pes],
    }.get(case.call, [])
    getattr(shmem, case.call)(target, source, *arguments, stream=stream)


def run_on_stream(case, target, source):
    with shmem.Stream() as stream:
        issue_call(case, target, source, stream)


def run_in_graph(case, target, source, optimize=False):
    with shmem.capture(optimize) as graph:
        issue_call(case, target, source)
    with graph:
        graph.replay()


def run_with_passes(case, target, source):
    run_in_graph(case, target, source, optimize=True)


def run_through_temporaries(case, target, source):
    """The passes may drop both copies, which must not change the result."""
    with shmem.capture() as graph:
        staged = [graph.temporary(view.shape, view.dtype) for view in (target, source)]
        shmem.copy(staged[1], source)
        issue_call(case, *staged)
        shmem.copy(target, staged[0])
    with graph:
        graph.replay()


def run_prepared(case, target, source):
    counts = [[case.count] * shmem.n_pes()] * 2 if case.call == "alltoallv" else [case.count]
    with shmem.CommQueue() as queue:
        if case.call == "put":
            right = (shmem.my_pe() + 1) % shmem.n_pes()
            queue.batch_write([(target, source, right)], commit=True).wait()
        else:
            getattr(queue, case.call)(target, source, *counts, commit=True).wait()


def select_paths(case, target, source):
    paths = [issue_call, issue_call, run_on_stream, run_in_graph, run_with_passes]
    if case.call not in ("put", "get"):
        paths.append(run_through_temporaries)
    is_prepared = case.call == "put" or hasattr(shmem.CommQueue, case.call)
    if is_prepared and not np.may_share_memory(target, source):
        paths.append(run_prepared)
    return paths


def check_paths(case, buffers, paths):
    initial, expected = make_buffers(case, shmem.my_pe()), compute_expected(case)
    target, source = case.target.select(buffers), case.source.select(buffers)
    used = [buffer[: initial.shape[1]] for buffer in buffers]
    for index, path in enumerate(paths or select_paths(case, target, source)):
        used[0][:], used[1][:] = initial
        shmem.barrier_all()
        error = None
        try:
            path(case, target, source)
        except (TypeError, ValueError) as raised:
            error = type(raised)
        shmem.barrier_all()
        label = f"path {index} ({path.__name__}) of {case}"
        assert error is case.error, label
        assert np.array_equal(used, expected), label


def allocate_buffers():
    return shmem.empty(BUFFER_BYTES, np.uint8), np.empty(BUFFER_BYTES, np.uint8)


@pytest.mark.pes(1, 2, 3)
def test_paths_random_call_match_numpy():
    buffers, first_seed = allocate_buffers(), 1000 * shmem.n_pes()
    for seed in range(first_seed, first_seed + 120):
        check_paths(draw_case(seed, MOVES + REDUCTIONS), buffers, None)


@numba.njit
def issue_compiled(call_index, target, source, right):
    if call_index == 0:
        shmem.put(target, source, right)
    elif call_index == 1:
        shmem.get(target, source, right)
    elif call_index == 2:
        shmem.allgather(target, source)
    elif call_index == 3:
        shmem.alltoall(target, source)


@pytest.mark.pes(2)
@pytest.mark.parametrize(
    "dtype", [np.dtype("i4"), PADDED, FIELD_VIEW], ids=["i4", "padded", "view"]
)
def test_compiled_random_call_matches_numpy(dtype):
    calls, buffers = ["put", "get", "allgather", "alltoall"], allocate_buffers()
    array_type = numba.types.Array(numba.from_dtype(dtype), 1, "A", aligned=False)
    # One signature for all layouts keeps the compilation short.
    compiled = issue_compiled.compile((numba.int64, array_type, array_type, numba.int64))

    def run_compiled(case, target, source):
        compiled(calls.index(case.call), target, source, 1 - shmem.my_pe())

    for seed in range(40):
        case = draw_case(seed, calls, [dtype], ["flat", "flat", "strided", "reversed"])
        check_paths(case, buffers, [run_compiled, run_compiled, issue_call])
