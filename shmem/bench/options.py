"""The options of `shmem-bench`, which follow nccl-tests."""

import argparse
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path
from statistics import fmean

import numpy as np

from shmem.kernels.demos.arguments import make_argument_type, make_int_parser, parse_data_type
from shmem.system.settings import parse_size

from .library import MEMORY_KINDS
from .operations import OPERATIONS
from .workload import REDUCTIONS

MAX_SIZES = 100_000
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
AVERAGES: list[Callable[[list[float]], float]] = [itemgetter(0), fmean, min, max]  # by -a

# The expansions of `all`, as in nccl-tests.
_ALL_TYPES = "int8,uint8,int32,uint32,int64,uint64,float16,float32,float64,bfloat16"
_ALL_OPS = "sum,prod,max,min,avg"

parse_byte_size = make_argument_type(parse_size)


def _parse_name(text: str) -> str:
    """Accept nccl-tests' names too, such as `all_reduce`, `reduce` and `all_gather_perf`."""
    letters = text.lower().replace("-", "").replace("_", "").removesuffix("perf")
    names = {name.replace("_", ""): name for name in OPERATIONS} | {"reduce": "reduce_to"}
    return names.get(letters, text)


def _parse_root(text: str) -> int | None:
    return None if text.strip().lower() == "all" else make_int_parser(0)(text)


def _parse_one(text: str) -> int:
    if text.strip() != "1":
        raise argparse.ArgumentTypeError(f"must be 1, got {text!r}: set the PEs with shmemrun -n")
    return 1


def _parse_list(text: str, all_values: str) -> list[str]:
    text = text.lower().replace(" ", "")
    return (all_values if text == "all" else text).split(",")


def _parse_types(text: str) -> list[np.dtype]:
    return [parse_data_type(name) for name in _parse_list(text, _ALL_TYPES)]


def _parse_ops(text: str) -> list[str]:
    ops = _parse_list(text, _ALL_OPS)
    if not REDUCTIONS.keys() >= set(ops):
        raise argparse.ArgumentTypeError(f"expected all or {', '.join(REDUCTIONS)}, got {text!r}")
    return ops


def _parse_output_path(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file name in an existing directory")
    return path


def _parse_plot_path(text: str) -> Path:
    if Path(text).suffix.lower() not in PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text} must end in one of {', '.join(PLOT_SUFFIXES)}")
    if find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("plots need matplotlib: pip install matplotlib")
    return _parse_output_path(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shmem-bench",
        description="Time an operation over a range of sizes, and check its results.",
        epilog="example: shmemrun -n 4 shmem-bench allreduce -b 8 -e 16M -f 4",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    non_negative, positive = make_int_parser(0), make_int_parser(1)
    add("operation", type=_parse_name, choices=OPERATIONS, metavar="OPERATION", help="%(choices)s")
    add("-b", "--minbytes", type=parse_byte_size, help="first size; None: 8, or -e if that is less")
    add(
        "-e", "--maxbytes", type=parse_byte_size, help="last size; None: 16M, or -b if that is more"
    )
    step = parser.add_mutually_exclusive_group().add_argument
    step("-f", "--stepfactor", type=make_int_parser(2), default=2, help="ratio between sizes")
    step("-i", "--stepbytes", type=parse_byte_size, help="difference between sizes")
    add("-n", "--iters", type=positive, default=20, help="timed calls per size")
    add("-w", "--warmup_iters", type=non_negative, default=5, help="untimed calls before them")
    add("-d", "--datatype", type=_parse_types, default="float32", help="types, with commas, or all")
    add("-o", "--op", type=_parse_ops, default="sum", help="operators, with commas, or all")
    add("-r", "--root", type=_parse_root, default=0, help="root of a rooted collective, or all")
    help_text = "the time to report: 0 for PE 0's, 1 the mean, 2 the minimum, 3 the maximum"
    add("-a", "--average", type=int, choices=range(len(AVERAGES)), default=3, help=help_text)
    add("-g", "--ngpus", "-t", "--nthreads", type=_parse_one, default=1, help="ranks per process")
    add("-c", "--check", type=non_negative, default=1, help="checked calls, each on new data")
    help_text = "capture the timed calls as one graph, and replay it this many times"
    add("-G", "--graph", type=non_negative, default=0, help=help_text)
    add("--memory", choices=[*MEMORY_KINDS, "both"], default="both", help="where the arrays are")
    add("--json", type=_parse_output_path, metavar="FILE", help="also write the results as JSON")
    add("--csv", type=_parse_output_path, metavar="FILE", help="also write the results as CSV")
    add("--plot", type=_parse_plot_path, metavar="FILE", help="also plot time and bandwidth")
    add("--prof-csv", type=Path, metavar="FILE", help="put, get: also profile them per block")
    add("--blocks", type=positive, default=1, help="blocks of the profiled kernel")
    return parser


def get_sizes(args: argparse.Namespace) -> Sequence[int]:
    """Return the sizes that -b, -e and -f or -i ask for, or raise `ValueError`."""
    first, last = args.minbytes, args.maxbytes
    if last is None:
        last = max(16 * 2**20, first or 0)
    if first is None:
        first = min(8, last)
    if first > last:
        raise ValueError(f"-b ({first}) must not exceed -e ({last})")
    if args.stepbytes is None:
        sizes = [first]
        while (size := max(1, sizes[-1] * args.stepfactor)) <= last:
            sizes.append(size)
        return sizes
    if args.stepbytes == 0 or (last - first) // args.stepbytes >= MAX_SIZES:
        raise ValueError(f"-i {args.stepbytes} gives more than {MAX_SIZES} sizes")
    return range(first, last + 1, args.stepbytes)
