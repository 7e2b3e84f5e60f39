"""Command-line arguments that several demos share."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

import shmem
from shmem.kernels.golden import DEFAULT_DIRECTORY, parse_dtype

DEFAULT_LOOPS = 10


def make_int_parser(minimum: int) -> Callable[[str], int]:
    """Return an argparse type for the integers from `minimum` up."""

    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"expected an integer from {minimum} up, got {text!r}")
        return int(text)

    return parse


def make_argument_type[T](parse: Callable[[str], T]) -> Callable[[str], T]:
    """Return `parse` as an argparse type that shows the message of its `ValueError`."""

    def parse_argument(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_argument


parse_data_type = make_argument_type(parse_dtype)


class UsageError(Exception):
    """The arguments are individually valid, but inconsistent."""


_RANK_ARGUMENTS: list[tuple[str, Callable[[str], object], str]] = [
    ("n_pes", make_int_parser(1), "the number of PEs"),
    ("pe_id", make_int_parser(0), "this PE, from 0"),
    ("ipport", str, "the bootstrap address, such as tcp://127.0.0.1:8766"),
    ("g_npus", make_int_parser(1), "the number of CPUs that this host's PEs share"),
    ("f_pe", make_int_parser(0), "the first PE on this host"),
    ("f_npu", make_int_parser(0), "the first CPU, counted among those that the process may use"),
    ("data_type", parse_data_type, "int, int32_t, float, float16_t, bfloat16_t or a NumPy name"),
    ("loop_times", make_int_parser(1), "how often to run each case"),
]
_RANK_METAVARS = " ".join(name.upper() for name, _, _ in _RANK_ARGUMENTS)


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the eight arguments of a manually started PE, and the options for shmemrun."""
    parser.usage = f"%(prog)s [{_RANK_METAVARS}] [options]"
    manual = parser.add_argument_group("a manually started PE (all eight, or none)")
    for name, parse, text in _RANK_ARGUMENTS:
        manual.add_argument(name, type=parse, nargs="?", metavar=name.upper(), help=text)
    launched = parser.add_argument_group("a PE started by shmemrun")
    launched.add_argument("--dtype", type=parse_data_type, help="as DATA_TYPE (default: int32)")
    launched.add_argument(
        "--loops", type=make_int_parser(1), help=f"as LOOP_TIMES (default: {DEFAULT_LOOPS})"
    )
    text = "the directory of golden files (default: ./golden)"
    parser.add_argument("--golden", type=Path, default=DEFAULT_DIRECTORY, metavar="DIR", help=text)


def join_job(args: argparse.Namespace) -> tuple[np.dtype, int]:
    """Join the job that the arguments describe; return the data type and the loop count."""
    if args.n_pes is None:
        shmem.init()
        return np.dtype(np.int32) if args.dtype is None else args.dtype, args.loops or DEFAULT_LOOPS
    if args.loop_times is None:
        raise UsageError(f"pass all of {_RANK_METAVARS}, or none")
    if args.dtype is not None or args.loops is not None:
        raise UsageError("--dtype and --loops conflict with DATA_TYPE and LOOP_TIMES")
    if args.pe_id >= args.n_pes:
        raise UsageError(f"PE_ID must be less than N_PES ({args.n_pes}), got {args.pe_id}")
    if args.f_pe > args.pe_id:
        raise UsageError(
            f"F_PE is the first PE on this host, so it cannot exceed PE_ID ({args.pe_id}), "
            f"got {args.f_pe}"
        )
    cpus = sorted(os.sched_getaffinity(0))
    device = args.pe_id % args.g_npus + args.f_npu
    os.sched_setaffinity(0, [cpus[device % len(cpus)]])
    try:
        shmem.init(args.pe_id, args.n_pes, args.ipport)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return args.data_type, args.loop_times
