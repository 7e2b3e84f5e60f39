"""Times one operation at one size, on one kind of memory. `args` has the command's options."""

from argparse import Namespace
from contextlib import ExitStack

import numpy as np

import shmem

from .library import ShmemGroup, bind_workload, capture_workloads, open_allocator
from .operations import OPERATIONS, ProblemSize
from .options import AVERAGES
from .report import Result
from .timing import Case, time_calls, time_own_calls
from .workload import Workload


def measure_call(
    args: Namespace, group: ShmemGroup, count: int, dtype: np.dtype, op: str, root: int, memory: str
) -> Result:
    operation = OPERATIONS[args.operation]
    shape = ProblemSize(group.pe, group.n_pes, count, root)
    with open_allocator(memory) as allocate, open_allocator("heap") as heap, ExitStack() as cleanup:
        workload = Workload(operation, shape, dtype, allocate, op, allocate_remote=heap)
        bound_call = bind_workload(workload)
        batch = [workload] * (args.iters if args.graph else 1)
        if args.graph:
            bound_call = capture_workloads(batch, cleanup), ()
        nbytes = count * dtype.itemsize
        case = Case(*bound_call, nbytes, workload.write_input, workload.count_errors, len(batch))
        if args.warmup_iters:
            time_calls(group, case, 1 if args.graph else args.warmup_iters)
        times = shmem.allgather_object(time_own_calls(group, case, args.graph or args.iters))
        error_count = 0
        # One-sided calls do not synchronize. A collective must be correct without barriers.
        synchronize = group.barrier if operation.remote else lambda: None
        for check in range(args.check):
            workload.reset(seed=check + 1)
            synchronize()
            case.call(*case.args)
            synchronize()
            error_count += case.count_errors()
    seconds = AVERAGES[args.average](times)
    size = nbytes * operation.count_blocks(group.n_pes)
    algbw = size / seconds / 1e9
    return Result(
        operation=operation.name,
        n_pes=group.n_pes,
        memory=memory,
        size=size,
        count=count,
        type=dtype.name,
        redop=op if operation.reduces else None,
        root=root if operation.rooted else None,
        time_us=seconds * 1e6,
        algbw=algbw,
        busbw=algbw * operation.get_bus_factor(group.n_pes),
        wrong=group.reduce_sum(error_count) if args.check else None,
    )
