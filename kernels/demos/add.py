"""Add two files with the add kernel, and check the output file against the golden one."""

import argparse
from pathlib import Path

import shmem
from shmem import kernels
from shmem.kernels.demos.arguments import parse_data_type
from shmem.kernels.demos.verification import print_success, report_case, run_on_all_pes
from shmem.kernels.golden import ADD_BLOCKS, AddFiles, read_file, write_file

OUTPUT_PATH = Path("output/output.bin")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = (
        "the directory that has add/, or CANN's input/ and output/ (default: ./golden, or else .)"
    )
    parser.add_argument("--golden", type=Path, metavar="DIR", help=text)
    parser.add_argument("--dtype", type=parse_data_type, default="float32", help="default: float32")


def run_demo(args: argparse.Namespace) -> None:
    pe, n_pes = shmem.my_pe(), shmem.n_pes()
    x, y, golden = run_on_all_pes(lambda: AddFiles.find(args.golden).read(args.dtype))
    with report_case(golden.size) as checker:
        start, stop = golden.size * pe // n_pes, golden.size * (pe + 1) // n_pes
        partial_sum = kernels.add(x[start:stop], y[start:stop], blocks=ADD_BLOCKS)
        # Each of these steps ends on all PEs before the next one starts.
        run_on_all_pes(lambda: OUTPUT_PATH.unlink(missing_ok=True))
        run_on_all_pes(lambda: write_file(OUTPUT_PATH, partial_sum, start * partial_sum.itemsize))
        output = run_on_all_pes(lambda: read_file(OUTPUT_PATH, golden.dtype, golden.size))
        checker.check_values(str(OUTPUT_PATH), output, golden)
    print_success()
