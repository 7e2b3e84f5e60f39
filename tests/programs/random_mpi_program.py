"""A seeded random mpi4py program, whose results the MPI standard determines.

Usage: SEED STEP_COUNT OUTPUT. Rank 0 writes every rank's result of every step to OUTPUT as JSON.
All ranks draw the same steps and arguments. Data are small integers, so sums are exact.
"""

import json
import random
import sys
import zlib
from itertools import accumulate

import numpy as np
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
DATATYPES = {"d": MPI.DOUBLE, "f": MPI.FLOAT, "i": MPI.INT, "l": MPI.LONG, "B": MPI.UNSIGNED_CHAR}
# Each reduction loop is compiled at its first use, so only these pairs are reduced.
REDUCTIONS = [("d", "SUM"), ("i", "MAX"), ("l", "SUM"), ("l", "BXOR"), ("i", "LAND"), ("f", "MIN")]
POISON = 99
MAX_COMMS = 6


class Step:
    """The arguments of one step. `rng` is equal on all ranks."""

    def __init__(self, seed, comm):
        self.rng, self.comm, self.rank, self.size = random.Random(seed), comm, comm.rank, comm.size
        self.data_rng = np.random.default_rng([seed, WORLD.rank])
        self.code, self.op_name = self.rng.choice(REDUCTIONS)
        self.op, self.root = getattr(MPI, self.op_name), self.rng.randrange(comm.size)
        self.count = self.rng.choice([0, 1, 3, 17, 1000, 20_000])
        self.is_in_place = self.rng.random() < 0.3
        self.is_blocking = self.rng.random() < 0.7
        self.spec_form = self.rng.randrange(3)

    def make_source(self, count):
        return self.data_rng.integers(0, 50, count).astype(self.code)

    def make_target(self, count):
        return np.full(count, POISON, self.code)

    def make_spec(self, array):
        return (array, [array, DATATYPES[self.code]], (array, self.code))[self.spec_form]

    def call(self, name, *arguments):
        specs = [self.make_spec(each) if type(each) is np.ndarray else each for each in arguments]
        if self.is_blocking:
            getattr(self.comm, name)(*specs)
        else:
            getattr(self.comm, f"I{name.lower()}")(*specs).Wait()

    def draw_blocks(self, counts):
        """Return displacements with gaps and in a random order, and the total length."""
        displacements, end = [0] * len(counts), 0
        for index in self.rng.sample(range(len(counts)), len(counts)):
            displacements[index] = end + self.rng.randrange(3)
            end = displacements[index] + counts[index]
        return displacements, end + 1

    def draw_counts(self):
        return [self.rng.randint(0, self.count) for _ in range(self.size)]

    def draw_datatype(self, depth=2):
        """Return a committed datatype of `code` whose elements do not overlap."""
        rng = self.rng
        if not depth:
            return DATATYPES[self.code]
        base = self.draw_datatype(depth - 1)
        lengths = [rng.randint(1, 3) for _ in range(rng.choice([1, 3, 12]))]
        offsets, _ = self.draw_blocks(lengths)
        byte_offsets = [offset * base.extent for offset in offsets]
        sizes = [rng.randint(2, 4) for _ in range(rng.randint(1, 3))]
        starts = [rng.randrange(size) for size in sizes]
        subsizes = [rng.randint(1, size - start) for size, start in zip(sizes, starts, strict=True)]
        order = rng.choice([MPI.ORDER_C, MPI.ORDER_F])
        distributions = [MPI.DISTRIBUTE_CYCLIC, MPI.DISTRIBUTE_BLOCK]
        grid = [7, 4], distributions, [2, MPI.DISTRIBUTE_DFLT_DARG], [2, 2], order
        constructors = [
            lambda: base.Create_contiguous(lengths[0]),
            lambda: base.Create_vector(len(lengths), lengths[0], lengths[0] + offsets[0]),
            lambda: base.Create_hvector(3, 2, 5 * base.extent),
            lambda: base.Create_indexed(lengths, offsets),
            lambda: base.Create_hindexed(lengths, byte_offsets),
            lambda: base.Create_indexed_block(1, offsets),
            lambda: base.Create_subarray(sizes, subsizes, starts, order),
            lambda: base.Create_darray(4, starts[0], *grid),
            lambda: base.Create_resized(base.lb, base.extent * 2),
            lambda: MPI.Datatype.Create_struct(lengths, byte_offsets, [base] * len(lengths)),
            base.Dup,
        ]
        return rng.choice(constructors)().Commit()

    def count_elements(self, datatype, count):
        """Return the number of elements in the memory of `count` items, and in their message."""
        itemsize = np.dtype(self.code).itemsize
        span = datatype.true_ub + datatype.extent * (count - 1)
        return span // itemsize + 1, datatype.size * count // itemsize


def run_fixed_count(step):
    name = step.rng.choice(["Bcast", "Gather", "Scatter", "Allgather", "Alltoall"])
    source_blocks = step.size if name in ("Scatter", "Alltoall") else 1
    target_blocks = 1 if name == "Scatter" else step.size
    source = step.make_source(step.count * source_blocks)
    target = step.make_source(step.count * target_blocks)
    if name == "Bcast":
        step.call(name, target, step.root)
    elif name in ("Gather", "Scatter"):
        step.call(name, source, target, step.root)
    else:
        step.call(name, MPI.IN_PLACE if step.is_in_place else source, target)
    return name, target


def run_reduction(step):
    name = step.rng.choice(["Allreduce", "Reduce", "Scan", "Exscan", "Reduce_scatter_block"])
    source = step.make_source(step.count * (step.size if name == "Reduce_scatter_block" else 1))
    if step.op_name == "LAND":
        source %= 2  # a lone operand's truth value is not normalized
    is_in_place = step.is_in_place and (name != "Reduce" or step.rank == step.root)
    target = source if is_in_place else step.make_target(step.count)
    root = [step.root] if name == "Reduce" else []
    step.call(name, MPI.IN_PLACE if is_in_place else source, target, step.op, *root)
    is_undefined = (name, step.rank) == ("Exscan", 0) or (root and step.rank != step.root)
    return name, None if is_undefined else target[: step.count]


def run_special_reduction(step):
    if step.rng.random() < 0.5:
        pairs = np.zeros(step.count % 50, np.dtype("d,i", align=True))
        pairs["f0"], pairs["f1"] = step.make_source(len(pairs)) % 3, step.size - step.rank
        op = step.rng.choice([MPI.MINLOC, MPI.MAXLOC])
        step.comm.Allreduce(MPI.IN_PLACE, [pairs, MPI.DOUBLE_INT], op)
        return pairs.tolist()

    def multiply_matrices(left, right, datatype):
        left, right = (np.frombuffer(each, "l").reshape(-1, 2, 2) for each in (left, right))
        right[:] = left @ right

    op, matrix = MPI.Op.Create(multiply_matrices), MPI.LONG.Create_contiguous(4).Commit()
    source, target = step.make_source(12).astype("l"), np.zeros(12, "l")
    getattr(step.comm, step.rng.choice(["Allreduce", "Scan"]))(
        [source, matrix], [target, matrix], op
    )
    op.Free()
    return target


def run_variable_count(step):
    name = step.rng.choice(["Gatherv", "Scatterv", "Allgatherv", "Alltoallv", "Reduce_scatter"])
    counts, datatype = step.draw_counts(), DATATYPES[step.code]
    displacements, length = step.draw_blocks(counts)
    whole, part = step.make_source(length), step.make_source(counts[step.rank])
    vector = [whole, counts, displacements, datatype]
    if name == "Gatherv":
        step.call(name, part, vector if step.rank == step.root else None, step.root)
    elif name == "Scatterv":
        step.call(name, vector if step.rank == step.root else None, part, step.root)
    elif name == "Allgatherv":
        step.call(name, MPI.IN_PLACE if step.is_in_place else part, vector)
    elif name == "Reduce_scatter":
        step.call(name, step.make_source(sum(counts)) % 2, part, counts, step.op)
    else:
        matrix = [step.draw_counts() for _ in range(step.size)]
        sent, received = matrix[step.rank], [row[step.rank] for row in matrix]
        part, whole = step.make_source(sum(sent)), step.make_target(sum(received))
        step.call(name, [part, sent], [whole, (received, None), datatype])
    return name, whole, part


def run_alltoallw(step):
    datatypes = [step.draw_datatype(1) for _ in range(step.size)]
    spans, sizes = zip(*(step.count_elements(each, 1) for each in datatypes), strict=True)
    source, target = step.make_source(sum(spans)), step.make_target(sizes[step.rank] * step.size)
    offsets = [each * source.itemsize for each in accumulate(spans[:-1], initial=0)]
    counts = [sizes[step.rank]] * step.size
    target_offsets = [index * counts[0] * target.itemsize for index in range(step.size)]
    target_spec = [target, counts, target_offsets, [DATATYPES[step.code]] * step.size]
    step.call("Alltoallw", [source, [1] * step.size, offsets, datatypes], target_spec)
    return target


def run_object_collective(step):
    comm, array = step.comm, step.make_source(step.count)
    value = step.rng.choice([array, {"rank": step.rank, "data": [array, None]}, step.rank, "text"])
    items = [(rank, value) for rank in range(step.size)]
    calls = [
        lambda: comm.bcast(value, step.root),
        lambda: comm.gather(value, step.root),
        lambda: comm.scatter(items if step.rank == step.root else None, step.root),
        lambda: comm.allgather(value),
        lambda: comm.alltoall(items),
        lambda: (comm.allreduce(step.rank + 0.5), comm.allreduce([step.rank])),
        lambda: (comm.reduce(array, root=step.root), comm.allreduce(array)),
        lambda: (comm.scan(str(step.rank)), comm.exscan([step.rank], lambda x, y: y + x)),
        lambda: comm.allreduce((int(array.sum()) % 3, step.rank), MPI.MAXLOC),
    ]
    return step.rng.choice(calls)()


def run_derived_exchange(step):
    """Send a derived datatype around a ring, or receive a prefix of one."""
    datatype, count = step.draw_datatype(), step.rng.randint(1, 3)
    span, size = step.count_elements(datatype, count)
    strided, status = step.make_source(span), MPI.Status()
    dense = step.make_source(step.rng.choice([size, step.rng.randint(0, size)]))
    following, preceding = (step.rank + 1) % step.size, (step.rank - 1) % step.size
    specs = [dense, [strided, count, datatype]]
    if len(dense) == size and step.rng.random() < 0.5:
        specs.reverse()
    if step.is_blocking:
        step.comm.Sendrecv(specs[0], following, 5, specs[1], preceding, MPI.ANY_TAG, status)
    else:
        requests = [
            step.comm.Irecv(specs[1], preceding, 5),
            step.comm.Isend(specs[0], following, 5),
        ]
        MPI.Request.Waitall(requests, [status, MPI.Status()])
    counts = status.Get_count(datatype) == count, status.Get_count(DATATYPES[step.code])
    return strided, dense, status.source, status.tag, counts


def run_tagged_messages(step):
    """Every rank sends to the root, which probes, and receives in another order."""
    comm, tags = step.comm, step.rng.sample(range(10, 100), 3)
    sources = [step.make_source(step.count // (index + 1)) for index in range(3)]
    start_send = step.rng.choice([comm.Isend, comm.Issend])
    requests = [start_send(each, step.root, tag) for each, tag in zip(sources, tags, strict=True)]
    requests.append(comm.isend({"data": sources[0]}, step.root, 7))
    received, status = [], MPI.Status()
    for rank in range(step.size if step.rank == step.root else 0):
        for tag in (tags[2], MPI.ANY_TAG, MPI.ANY_TAG):
            message = comm.Mprobe(rank, tag, status) if step.is_blocking else None
            if not message:
                comm.Probe(rank, tag, status)
            target = step.make_target(status.Get_count(DATATYPES[step.code]) + 2)
            message.Recv(target) if message else comm.Recv(target, status.source, status.tag)
            received.append((status.source, status.tag, target))
    for _ in range(step.size if step.rank == step.root else 0):
        received.append((-1, 7, comm.recv(tag=7, status=status), status.source))
    MPI.Request.Waitall(requests)
    comm.Barrier()
    return sorted(received, key=lambda each: each[-1] if each[0] < 0 else -1)


def run_datatype_queries(step):
    datatype = step.draw_datatype(3 if step.count < 10 else 2)
    mixed = MPI.Datatype.Create_struct([1, 3], [0, datatype.true_ub + 8], [datatype, MPI.SHORT])
    source = step.make_source(step.count_elements(datatype, 2)[0])
    items = source[: datatype.extent // source.itemsize]
    packed, target = np.zeros(datatype.size + 3, "B"), step.make_target(len(source))
    position = datatype.Pack(items, packed, 3, step.comm)
    datatype.Unpack(packed, 3, target[: len(items)], step.comm)
    bounds = [(each.size, each.Get_true_extent()) for each in (datatype, mixed)]
    return bounds, datatype.Get_extent(), position, packed, target


def run_window_epochs(step):
    comm, following = step.comm, (step.rank + 1) % step.size
    window = MPI.Win.Allocate(8 * 24, 8, comm=comm)
    memory, source = np.frombuffer(window.tomemory(), "l"), step.make_source(8).astype("l")
    memory[:], fetched = step.make_source(24), np.zeros(8, "l")
    window.Fence()
    window.Put(source, following, 0)
    window.Accumulate(source, step.root, 8, MPI.SUM)
    window.Get(fetched, following, 16)
    window.Fence()
    result = memory.copy(), fetched
    window.Free()
    return result


def run_invalid_call(step):
    comm, array = step.comm, step.make_source(4)
    calls = [
        lambda: comm.Send(array, step.size),
        lambda: comm.Send(array, 0, -5),
        lambda: comm.Recv(bytes(4), 0),
        lambda: comm.Isend(array[::2], 0),
        lambda: comm.Send([array, -1], 0),
        lambda: comm.Send([array[:3].view("B")[:3], MPI.INT], 0),
        lambda: comm.Send([array, "unknown"], 0),
        lambda: comm.Send([1, 2, 3, 4, 5], 0),
        lambda: comm.Send(3.5, 0),
        lambda: comm.Send([array, 1, MPI.BYTE.Create_contiguous(2)], 0),
        lambda: comm.Bcast(array, step.size),
        lambda: comm.Allreduce(array, array[:2].copy()),
        lambda: comm.Allreduce(array.astype("d"), array.astype("d"), MPI.BAND),
        lambda: comm.Get_group().Incl([step.size]),
        MPI.COMM_NULL.Get_rank,
    ]
    try:
        calls[index := step.rng.randrange(len(calls))]()
    except MPI.Exception as error:
        classes = ("RANK", "TAG", "TYPE", "ROOT", "OP", "COMM")
        return index, [name for name in classes if error.error_class == getattr(MPI, f"ERR_{name}")]
    except Exception as error:
        return index, type(error).__name__
    return index, "no error"


def create_comm(step):
    """Return a new communicator, and a description of it."""
    comm, rng = step.comm, step.rng
    group = comm.Get_group().Incl(rng.sample(range(step.size), rng.randint(1, step.size)))
    colors = [rng.choice([0, 0, 0, 3, MPI.UNDEFINED]) for _ in range(step.size)]
    keys = [rng.randint(-1, 1) for _ in range(step.size)]
    dims, periods = MPI.Compute_dims(group.size, 2), [rng.random() < 0.5, rng.random() < 0.5]
    constructors = [
        comm.Dup,
        lambda: comm.Split(colors[step.rank], keys[step.rank]),
        lambda: comm.Split_type(MPI.COMM_TYPE_SHARED, keys[step.rank]),
        lambda: comm.Create(group),
        lambda: comm.Create_group(group) if group.rank != MPI.UNDEFINED else MPI.COMM_NULL,
        lambda: comm.Create_cart(dims, periods),
    ]
    if not (new := rng.choice(constructors)()):
        return new, None
    description = [new.rank, new.Get_group().Translate_ranks(), new.Compare(comm) == MPI.CONGRUENT]
    if isinstance(new, MPI.Cartcomm):
        shifts = [*new.Shift(0, 1), *new.Shift(1, -2)]
        row = new.Sub([periods[0], True])
        description += [new.Get_topo(), [max(rank, -1) for rank in shifts], row.rank, row.dims]
        description.append(new.neighbor_allgather(WORLD.rank) if dims[0] > 2 else None)
        row.Free()
    return new, description


STEPS = [
    run_fixed_count, run_reduction, run_special_reduction, run_variable_count, run_alltoallw,
    run_object_collective, run_derived_exchange, run_tagged_messages, run_datatype_queries,
    run_window_epochs, run_invalid_call, create_comm,
]  # fmt: skip


def describe_value(value):
    if isinstance(value, np.ndarray):
        content = value.tolist() if value.size < 30 else zlib.crc32(value)
        return [value.dtype.name, value.size, content]
    if isinstance(value, dict):
        value = list(value.items())
    return list(map(describe_value, value)) if isinstance(value, list | tuple) else value


def run_program(seed, step_count):
    """Return the name and the description of the result of each step on this rank."""
    rng, comms, results = random.Random(seed), [WORLD], []
    for _ in range(step_count):
        function, step_seed = rng.choice(STEPS), rng.getrandbits(32)
        comm = rng.choice([WORLD, *comms])
        result = function(Step(step_seed, comm)) if comm else None
        if function is create_comm:
            new, result = result or (MPI.COMM_NULL, None)
            comms.append(new)
            if len(comms) > MAX_COMMS and (oldest := comms.pop(1)):
                oldest.Free()
        results.append([function.__name__, step_seed, describe_value(result)])
    return results


if __name__ == "__main__":
    all_results = WORLD.gather(run_program(int(sys.argv[1]), int(sys.argv[2])))
    if WORLD.rank == 0:
        with open(sys.argv[3], "w") as file:
            json.dump({"vendor": MPI.get_vendor()[0], "results": all_results}, file)
