"""The `shmem-demo` command."""

import argparse
import signal
from collections.abc import Sequence

import shmem
from shmem.kernels.demos import add, allgather, generate, graph, prepared, scatter_reduce
from shmem.kernels.demos.arguments import UsageError
from shmem.kernels.demos.verification import DemoError, print_line

# A demo is a module with a one-line docstring, `add_arguments(parser)` and `run_demo(args)`.
# Importing it must not load Numba.
DEMOS = {
    "golden": generate,
    "graph": graph,
    "allgather": allgather,
    "add": add,
    "scatter-reduce": scatter_reduce,
    "prepared": prepared,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="shmem-demo", description="Example programs that check their own results."
    )
    commands = parser.add_subparsers(dest="demo", required=True)
    for name, demo in DEMOS.items():
        demo.add_arguments(commands.add_parser(name, help=demo.__doc__, description=demo.__doc__))
    args, unknown_arguments = parser.parse_known_args(argv)
    try:
        if unknown_arguments:
            raise UsageError(f"unrecognized arguments: {' '.join(unknown_arguments)}")
        DEMOS[args.demo].run_demo(args)
    except UsageError as error:
        commands.choices[args.demo].error(str(error))
    except DemoError:
        return 1
    except (shmem.ShmemError, OSError) as error:
        print_line(f"[ERROR] {type(error).__name__}: {error}", error=True)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
