"""The `shmem-bench` command."""

import argparse
import signal
import sys
from collections.abc import Sequence

import shmem

from . import report
from .block_profile import profile_blocks
from .library import MEMORY_KINDS, ShmemGroup
from .operations import OPERATIONS
from .options import get_sizes, make_parser
from .sweep import measure_call


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    try:
        sizes = get_sizes(args)
        group = ShmemGroup()
        if (args.root or 0) >= group.n_pes:
            raise ValueError(f"-r must be less than the {group.n_pes} PEs, got {args.root}")
        if args.prof_csv and not OPERATIONS[args.operation].remote:
            raise ValueError(f"--prof-csv requires put or get, not {args.operation}")
        results = _run_sweep(args, sizes, group)
        if args.prof_csv:
            profile_blocks(args.operation, sizes, args.blocks, args.iters, args.prof_csv)
        errors = sum(result.wrong or 0 for result in results)
        if group.pe == 0:
            if args.check:
                print(f"# Wrong elements: {errors} {'FAILED' if errors else 'OK'}", flush=True)
            report.write_files(results, args.json, args.csv, args.plot)
        group.barrier()  # a PE that exits with an error must not truncate PE 0's report
    except (TypeError, ValueError) as error:  # includes a dtype that the operator does not support
        parser.error(str(error))
    except (shmem.ShmemError, MemoryError, OSError) as error:
        print(f"shmem-bench: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 1 if errors else 0


def _run_sweep(
    args: argparse.Namespace, sizes: Sequence[int], group: ShmemGroup
) -> list[report.Result]:
    operation = OPERATIONS[args.operation]
    memories = list(MEMORY_KINDS) if args.memory == "both" else [args.memory]
    sizes = [size // operation.count_blocks(group.n_pes) for size in sizes]
    has_data = operation.name != "barrier"
    roots = range(group.n_pes) if args.root is None else [args.root]
    calls = [
        (count, dtype, op, root)
        for dtype in args.datatype
        for op in (args.op if operation.reduces else ["sum"])
        for root in (roots if operation.rooted else [0])
        for count in sorted({max(1, size // dtype.itemsize) if has_data else 0 for size in sizes})
    ]
    rows = ([measure_call(args, group, *call, memory) for memory in memories] for call in calls)
    if group.pe != 0:
        return [result for row in rows for result in row]

    mode = f"{args.graph} replays of a graph of " if args.graph else ""
    title = f"# {operation.name} on {group.n_pes} PEs, {mode}{args.iters} calls per size"
    header = f"{title}\n{report.format_header(memories)}"
    results = []
    with report.show_table(header, len(calls), group.n_pes) as add_row:
        for row in rows:
            results += row
            add_row(report.format_row(row))
    return results
