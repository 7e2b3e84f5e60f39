"""Write the golden files that the other demos read."""

import argparse
from pathlib import Path

from shmem.kernels.demos.arguments import make_int_parser, parse_data_type
from shmem.kernels.golden import DEFAULT_DIRECTORY, GRAPH_LENGTHS, generate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, make_int_parser(1)
    add("--pes", type=positive, required=True, help="the number of PEs")
    add("--dtype", type=parse_data_type, default="int32", help="default: int32")
    add("--out", type=Path, default=DEFAULT_DIRECTORY, metavar="DIR", help="default: ./golden")
    add(
        "--lengths",
        type=lambda text: [positive(length) for length in text.split(",")],
        nargs="+",
        default=[GRAPH_LENGTHS],
        metavar="LENGTH",
        help="elements per PE (default: the graph demo's two lengths)",
    )
    add("--seed", type=make_int_parser(0), help="default: a new one at every run")


def run_demo(args: argparse.Namespace) -> None:
    lengths = [length for group in args.lengths for length in group]
    generate(args.out, args.pes, args.dtype, lengths, args.seed)
    print(f"Wrote {args.dtype.name} golden files for {args.pes} PEs to {args.out}")
