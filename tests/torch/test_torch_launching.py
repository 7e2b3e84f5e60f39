"""The torch backend under each launcher, and its examples."""

import os
import sys
from importlib.util import find_spec

import pytest
from processes import (
    BIN,
    PROGRAMS,
    ROOT,
    check_command,
    make_launch_command,
    reserve_address,
    run_command,
)

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="torch is not installed")

EXAMPLES = ROOT / "examples" / "torch"


def test_spawned_ranks_reinitialize_and_detect_killed_peer():
    program = PROGRAMS / "torch_spawned_ranks.py"
    result = check_command([sys.executable, program, reserve_address()])
    assert "PE 1 (process" in result.stdout and "Traceback" not in result.stderr


def test_ddp_example_under_torchrun_matches_reference():
    port = reserve_address().rpartition(":")[2]
    torchrun = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    example = [EXAMPLES / "ddp_training.py", "--steps=3", "--width=32"]
    output = check_command([*torchrun, f"--master-port={port}", *example]).stdout
    assert "The weights match" in output and "shmem, 2 ranks" in output


@pytest.mark.slow
def test_generation_example_under_shmemrun_matches_reference():
    if not find_spec("transformers"):
        pytest.skip("transformers is not installed")
    download = (
        "import huggingface_hub as hub;"
        "print(hub.snapshot_download('distilbert/distilgpt2',"
        " allow_patterns=['*.safetensors', '*.txt', 'config.json', 'tok*.json', 'vocab.json']))"
    )
    result = run_command(
        [sys.executable, "-c", download], env=os.environ | {"HF_HUB_ETAG_TIMEOUT": "120"}
    )
    if result.returncode:
        pytest.skip(f"distilgpt2 is unavailable: {result.stderr.splitlines()[-1]}")
    example = [EXAMPLES / "tensor_parallel_generation.py", "--tokens=6"]
    output = check_command(
        make_launch_command(2, *example, "--model", result.stdout.strip())
    ).stdout
    assert "The tokens match" in output and "shmem, 2 ranks" in output


def test_collectives_run_in_exit_handler_without_importing_shmem():
    output = check_command(make_launch_command(2, PROGRAMS / "torch_exit_handler.py")).stdout
    assert output.split() == ["3", "3"]


@pytest.mark.slow
def test_trainer_uses_initialized_group(tmp_path):
    pytest.importorskip("accelerate")
    command = make_launch_command(2, PROGRAMS / "torch_trainer.py", tmp_path)
    assert check_command(command).stdout.count("shmem trained the expected weight") == 2
