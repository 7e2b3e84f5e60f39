"""shmem under external launchers, and torch.distributed under shmemrun."""

import importlib.util
import sys

import pytest
from processes import (
    TIMEOUT,
    make_mpiexec_prefix,
    make_mpirun_prefix,
    run_shmemrun,
    start_process,
    write_program,
)

from shmem.bootstrap.address import parse_address
from shmem.bootstrap.session import reserve_address

GATHER = """
    import numpy as np
    import shmem
    everyone = np.zeros(shmem.n_pes(), "int64")
    shmem.allgather(everyone, np.array([shmem.my_pe() + int(sys.argv[1])], "int64"))
    os.write(1, f"{shmem.my_pe()} {everyone.tolist()}\\n".encode())
"""

needs_torch = pytest.mark.skipif(
    not importlib.util.find_spec("torch"), reason="torch is not installed"
)


def make_torchrun_prefix():
    port = parse_address(reserve_address()).port
    options = ["--master-addr=127.0.0.1", f"--master-port={port}", "--nproc-per-node=2"]
    return [sys.executable, "-m", "torch.distributed.run", *options, "--no-python"]


@pytest.mark.parametrize(
    "launcher",
    [
        make_mpirun_prefix,
        make_mpiexec_prefix,
        pytest.param(make_torchrun_prefix, marks=needs_torch),
    ],
)
def test_concurrent_jobs_under_external_launcher_stay_separate(tmp_path, launcher):
    program = [sys.executable, write_program(tmp_path, GATHER)]
    with (
        start_process([*launcher(), *program, 10]) as first,
        start_process([*launcher(), *program, 20]) as second,
    ):
        for job, base in ((first, 10), (second, 20)):
            output, errors = job.communicate(timeout=2 * TIMEOUT)
            assert job.returncode == 0, errors
            expected = [f"{pe} {[base, base + 1]}" for pe in range(2)]
            assert sorted(output.splitlines()) == expected


@needs_torch
def test_torch_distributed_starts_under_shmemrun(tmp_path):
    source = """
        import torch
        import torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor([dist.get_rank() + 1])
        dist.all_reduce(total)
        print(total.item())
        dist.destroy_process_group()
    """
    result = run_shmemrun("-n", 2, "-x", "GLOO_SOCKET_IFNAME=lo", write_program(tmp_path, source))
    assert (result.returncode, result.stdout) == (0, "3\n3\n"), result.stderr
