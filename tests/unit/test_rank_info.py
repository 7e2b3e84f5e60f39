import os
import subprocess
import sys

import pytest

from shmem.bootstrap.address import Address
from shmem.bootstrap.environment import RankInfo, make_pe_environment, resolve_rank_info

ADDRESS = Address("127.0.0.1", 8998)
BATCH = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_JOB_ID": "7"}
STEP = {**BATCH, "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_ID": "0"}


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


def test_rank_info_slurm_batch_script_is_single_pe(environment):
    environment.update(BATCH)
    assert resolve_rank_info() == RankInfo(0, 1, None)


def test_rank_info_explicit_address_is_not_held_by_launcher(environment):
    environment.update(make_pe_environment(1, 3, ADDRESS, "job"))
    assert resolve_rank_info() == RankInfo(1, 3, ADDRESS, "job", True)
    assert not resolve_rank_info(address="127.0.0.1:9").launcher_holds_address


def test_rank_info_srun_steps_use_distinct_addresses_or_mpi(environment):
    environment.update(STEP)
    first = resolve_rank_info()
    assert (first.pe, first.n_pes) == (1, 2)
    environment["SLURM_PROCID"] = "0"
    assert resolve_rank_info().address == first.address
    environment["SLURM_STEP_ID"] = "1"
    assert resolve_rank_info().address != first.address
    environment["SLURM_STEP_NUM_NODES"] = "2"
    assert resolve_rank_info() == RankInfo(0, 2, None, spans_hosts=True)


def test_rank_info_subprocess_of_pe_raises(environment):
    environment.update(make_pe_environment(1, 3, ADDRESS, "job"))
    resolve_rank_info()
    code = "from shmem.bootstrap.environment import resolve_rank_info; resolve_rank_info()"
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=30
    )
    assert result.returncode == 1 and "BootstrapError" in result.stderr


@pytest.mark.parametrize("arguments", [(2, 2, ADDRESS), (0, 257, ADDRESS), (0, 2, None), (1, None)])
def test_rank_info_invalid_arguments_raise(environment, arguments):
    with pytest.raises(ValueError, match=r"PE"):
        resolve_rank_info(*arguments)
