"""The wrapper that mpiexec starts for each PE, with the test in the role of mpiexec."""

import os
import signal
import socket
import sys

import pytest
from processes import TIMEOUT, run_command, start_process, wait_for_result, write_program

WRAPPER = [sys.executable, "-m", "shmem.launcher.mpi_wrapper", "3", "1"]


@pytest.mark.parametrize("signum", [signal.SIGUSR1, signal.SIGUSR2])
def test_user_signal_to_process_group_is_handled_by_pe(tmp_path, signum):
    source = f"""
        signal.pthread_sigmask(signal.SIG_BLOCK, [{signum}])
        print("ready")
        print(signal.sigtimedwait([{signum}], {TIMEOUT}).si_signo)
        """
    with start_process([*WRAPPER, sys.executable, write_program(tmp_path, source)]) as wrapper:
        assert wrapper.stdout.readline() == "ready\n"
        os.killpg(wrapper.pid, signum)
        result = wait_for_result(wrapper)
    assert (result.returncode, result.stdout) == (0, f"{signum}\n")


@pytest.mark.parametrize(("exists", "status"), [(False, 127), (True, 126)])
def test_program_that_cannot_start_aborts_job(tmp_path, exists, status):
    program = tmp_path / "program"
    if exists:
        program.touch()
    pmi_server, pmi_client = socket.socketpair()
    with pmi_server:
        with pmi_client:
            environment = os.environ | {"PMI_FD": str(pmi_client.fileno())}
            fds = [pmi_client.fileno()]
            result = run_command([*WRAPPER, program], env=environment, pass_fds=fds)
        assert pmi_server.recv(256) == f"cmd=abort exitcode={status}\n".encode()
    assert result.returncode == status
    assert f"PE 3 on {os.uname().nodename} cannot start {program}: " in result.stderr
