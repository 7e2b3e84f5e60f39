"""Check eager allgather on each length in the golden directory."""

import argparse
from functools import partial

import numpy as np

import shmem
from shmem.kernels.demos.arguments import add_job_arguments, join_job
from shmem.kernels.demos.verification import print_success, report_case, run_on_all_pes
from shmem.kernels.golden import AllgatherFiles

add_arguments = add_job_arguments


def run_demo(args: argparse.Namespace) -> None:
    dtype, loops = join_job(args)
    for files in run_on_all_pes(partial(AllgatherFiles.find, args.golden, shmem.n_pes())):
        local_input, golden = run_on_all_pes(partial(files.read, shmem.my_pe(), dtype))
        with report_case(files.length) as checker:
            source, target = shmem.array(local_input), shmem.empty(golden.size, golden.dtype)
            for loop in range(loops):
                np.invert(golden.view(np.uint8), out=target.view(np.uint8))  # poison every bit
                shmem.allgather(target, source)
                checker.check_bits(f"loop {loop}", target, golden)
            shmem.free(source)
            shmem.free(target)
    print_success()
