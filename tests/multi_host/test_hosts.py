"""Jobs on several hosts, which scripts/two_hosts.sh creates from network namespaces."""

import importlib.util
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from hosts import MPI_LIBRARIES, TWO_HOSTS, run_in_namespaces, run_on_hosts, run_source_on_hosts
from processes import (
    PROGRAMS,
    ROOT,
    SHMEMRUN,
    assert_success,
    check_command,
    run_shmemrun,
    write_program,
)

import shmem.internode

TESTS = ROOT / "tests"
MULTI_HOST_PROGRAMS = PROGRAMS / "multi_host"


def get_link_bytes(result):
    return int(re.search(r"sent (\d+) bytes", assert_success(result).stderr)[1])


# Only the first host has several PEs, so sums are in rank order, as the marked tests expect.
@pytest.mark.parametrize(
    ("hosts", "minimum_count"),
    [
        ("host0,host1", 113),
        ("host0:2,host1:1", 36),
        pytest.param("host0:3,host1:1,host2:1", 5, marks=pytest.mark.slow),
    ],
)
def test_marked_tests_across_hosts_pass(hosts, minimum_count):
    command = ["-m", "pytest", "-p", "multi_host_plugin", "-p", "no:cacheprovider", "--tb=short"]
    result = run_on_hosts(
        hosts,
        *(*command, "-xq", TESTS / "api", TESTS / "graph", TESTS / "mpi4py" / "test_windows.py"),
        PYTHONPATH=str(TESTS / "support"),
        PYTHONHASHSEED="0",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        MIN_LINK_BYTES="1000000",
    )
    passed_counts = [
        int(count) for count in re.findall(r"(\d+) passed", assert_success(result).stdout)
    ]
    assert min(passed_counts) >= minimum_count


def test_graph_demo_across_hosts_passes(tmp_path):
    demo = [sys.executable, "-c", "import sys, shmem.kernels.demos.cli as c; sys.exit(c.main())"]
    check_command([*demo, "golden", "--pes", "3", "--out", tmp_path])
    assert_success(run_on_hosts("host0:2,host1:1", *demo, "graph", "--golden", tmp_path))


def test_shared_team_with_interleaved_hosts_shares_memory_and_atomics():
    program = MULTI_HOST_PROGRAMS / "interleaved_hosts.py"
    assert_success(
        run_in_namespaces("mpiexec", "-hosts", "host0,host1", "-n", 4, sys.executable, program)
    )


def test_numba_code_with_remote_pe_allows_atomics_and_rejects_ptr():
    assert_success(run_on_hosts("host0,host1", MULTI_HOST_PROGRAMS / "numba_remote_access.py"))


@pytest.mark.parametrize("mpi", MPI_LIBRARIES)
def test_rma_across_hosts_is_correct(mpi):
    assert_success(run_on_hosts("host0:2,host1:2", MULTI_HOST_PROGRAMS / "mpi_rma.py", mpi=mpi))


@pytest.mark.parametrize(
    ("ending", "mpi", "message"),
    [
        ("timeout", "mpich", "PE 0 reached its timeout of 0.2 s in atomic_inc to PE 1"),
        ("interrupt", "openmpi", "KeyboardInterrupt"),
    ],
    ids=["timeout", "interrupt"],
)
def test_atomic_on_stopped_pe_ends_on_timeout_or_interrupt(tmp_path, ending, mpi, message):
    result = run_on_hosts(
        "host0,host1", MULTI_HOST_PROGRAMS / "stopped_target.py", tmp_path, ending, mpi=mpi
    )
    assert result.returncode and message in result.stderr


@pytest.mark.parametrize("hosts", ["host0:1,host1:3", "host1:2"])
def test_shmemrun_with_intel_launcher_honors_slots_and_does_not_pin(tmp_path, hosts):
    launcher_directory = Path(sys.prefix, "mpi", "impi-rt", "bin")
    if not launcher_directory.exists():
        pytest.skip("requires scripts/install_mpi_launchers.sh on x86-64")
    entries = [entry.split(":") for entry in hosts.split(",")]
    expected_hosts = [name for name, count in entries for _ in range(int(count))]
    source = f"""
        assert "I_MPI_HYDRA_UUID" in os.environ
        assert shmem.allgather_object(os.uname().nodename) == {expected_hosts}
        assert os.sched_getaffinity(0) == {os.sched_getaffinity(0)}
    """
    # Use MPICH's library, which implements the same PMI. Intel's requires libfabric.
    assert_success(
        run_source_on_hosts(
            hosts, tmp_path, source, PATH=f"{launcher_directory}:{os.environ['PATH']}"
        )
    )


@pytest.mark.parametrize("mpi", MPI_LIBRARIES)
def test_notifications_of_each_kind_call_window_sync(mpi):
    assert_success(run_on_hosts("host0,host1", MULTI_HOST_PROGRAMS / "window_sync.py", mpi=mpi))


def test_first_allocation_interrupted_in_thread_start_does_not_hang():
    assert_success(run_on_hosts("host0,host1", MULTI_HOST_PROGRAMS / "interrupted_allocation.py"))


@pytest.mark.parametrize("mpi", MPI_LIBRARIES)
def test_shmemrun_on_sigterm_lets_slow_handlers_finish(tmp_path, mpi):
    program = ROOT / "scripts" / "soak_jobs" / "shutdown_program.py"
    command = shlex.join(map(str, [*SHMEMRUN, "--hosts", "host0,host1", program, tmp_path, 1.5]))
    script = f"""
        {command} >{tmp_path}/output &
        until grep -q ready {tmp_path}/output; do sleep 0.05; kill -0 $! || exit 1; done
        kill $! && wait $!
    """
    assert_success(run_in_namespaces("sh", "-c", script, mpi=mpi))
    assert len(list(tmp_path.glob("checkpoint*"))) == 2


def test_broadcast_across_hosts_sends_once_per_host(tmp_path):
    source = """
        data = np.arange(1 << 20) * (pe == 0)
        shmem.broadcast(data, data, 0)
        assert (data == np.arange(1 << 20)).all()
    """
    assert (
        8 << 20
        <= get_link_bytes(run_source_on_hosts("host0:1,host1:3", tmp_path, source))
        < 10 << 20
    )


@pytest.mark.parametrize(
    ("counts", "mpi"), [((2, 2), "openmpi"), ((2, 1, 2), "mpich")], ids=["2 hosts", "3 hosts"]
)
def test_allreduce_across_hosts_reduces_within_each_host_first(counts, mpi):
    hosts = ",".join(f"host{index}:{count}" for index, count in enumerate(counts))
    minimum = 2 * (len(counts) - 1) * (8 << 20)
    assert (
        minimum
        <= get_link_bytes(
            run_on_hosts(hosts, MULTI_HOST_PROGRAMS / "hierarchical_allreduce.py", *counts, mpi=mpi)
        )
        < 1.2 * minimum
    )


def test_collectives_among_leaders_of_three_hosts_are_correct():
    program = MULTI_HOST_PROGRAMS / "hierarchical_collectives.py"
    assert_success(run_on_hosts("host0:2,host1:1,host2:1", program, mpi="openmpi"))


def test_exchange_abandoned_after_timeout_lets_next_job_start(tmp_path):
    source = """
        data = np.full(100_000, pe + 1.0)
        shmem.allreduce(np.empty(1), data[:1])
        shmem.TEAM_WORLD.set_timeout(0.1)
        try:
            shmem.allreduce(data, data) if pe == 0 else shmem.recv(data, 0)
        except shmem.ShmemError as error:
            assert pe or "in allreduce" in str(error) and "for PE 1" in str(error)
        shmem.finalize()
        shmem.init()
        shmem.allreduce(data, data)
        assert (data == 3).all()
    """
    assert_success(run_source_on_hosts("host0,host1", tmp_path, source))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "PeerError: PE 2 failed with ZeroDivisionError"),
        ("sys.exit(0)", "PeerError: PE 2 finalized or exited"),
        ("shmem.allreduce(np.ones(2), np.ones(2))", "MismatchError"),
        ("shmem.alltoall(np.ones(3), np.ones(3))", "barrier() but PE 2 called alltoall"),
        ("shmem.wait_until(flag, 'eq', 1)", "DeadlockError"),
        pytest.param(
            "shmem.set_lock(flag), shmem.set_lock(flag)", "DeadlockError", marks=pytest.mark.slow
        ),
        ("os.kill(os.getpid(), signal.SIGKILL)", "PE 2 on host1 was killed by SIGKILL"),
        ("os._exit(0)", "PE 2 on host1 exited with status 0 before"),
    ],
)
def test_barrier_with_failed_pe_ends_job(tmp_path, fault, message):
    source = f"""
        flag = shmem.zeros(1, int)
        if pe == 2:
            {fault}
        shmem.barrier()
        print("continued")
    """
    result = run_source_on_hosts("host0:2,host1:1", tmp_path, source)
    assert result.returncode and message in result.stdout + result.stderr
    assert "continued" not in result.stdout


def test_send_interrupted_at_start_fails_job():
    result = run_on_hosts("host0,host1", MULTI_HOST_PROGRAMS / "interrupted_send.py")
    assert result.returncode and "PE 0 failed with KeyboardInterrupt" in result.stderr


def test_atomic_domain_lock_is_not_held_while_waiting_for_gil(tmp_path):
    assert_success(
        run_on_hosts("host0:2,host1:1", MULTI_HOST_PROGRAMS / "atomic_while_gil_held.py", tmp_path)
    )
    assert (tmp_path / "passed").exists()


def test_deadlock_detector_with_stale_remote_state_reports_nothing():
    assert_success(run_on_hosts("host0:2,host1:1", MULTI_HOST_PROGRAMS / "stale_blocked_state.py"))


def test_deadlock_detector_with_stalled_link_between_leaders_reports_nothing(tmp_path):
    source = """
        import subprocess
        shmem.barrier()
        time.sleep(0.2)  # for the acknowledgements of earlier messages
        if pe == 1:  # drop the packets to host0 in this namespace, so that TCP must retransmit them
            os.system("ip neighbor replace 10.0.0.1 lladdr 02:00:00:00:00:01 dev v0")
            restore = subprocess.Popen("sleep 1.4; ip neighbor delete 10.0.0.1 dev v0", shell=True)
        for _ in range(3):
            shmem.barrier()
        if pe == 1:
            restore.wait()
    """
    assert_success(run_source_on_hosts("host0,host1,host2", tmp_path, source))


def test_shmemrun_on_failure_ends_computing_pes(tmp_path):
    result = run_source_on_hosts("host0:2,host1:1", tmp_path, "1 / (pe - 2)\ntime.sleep(600)")
    assert result.returncode and "ZeroDivisionError" in result.stderr


@pytest.mark.parametrize(
    ("status", "mpi", "message"),
    [
        (3, "mpich", "PE 1 on host1 exited with status 3"),
        (0, "mpich", "PeerError: PE 1 exited with status 0"),
        (0, "openmpi", "PeerError: PE 1 exited with status 0"),
    ],
)
def test_init_with_peer_exited_before_first_call_fails(tmp_path, status, mpi, message):
    source = f"import shmem\nsys.exit({status}) if os.environ['RANK'] == '1' else shmem.init()"
    program = write_program(tmp_path, source)
    result = run_on_hosts("host0,host1", program, mpi=mpi)
    assert result.returncode == (status or 1) and message in result.stderr


@pytest.mark.parametrize("mpi", MPI_LIBRARIES)
def test_init_with_peer_exited_between_jobs_raises_peer_error(tmp_path, mpi):
    source = """
        shmem.finalize()
        if pe == 1:
            sys.exit(0)
        try:
            shmem.init()
        except shmem.PeerError:
            shmem.init()
    """
    result = run_source_on_hosts("host0,host1", tmp_path, source, mpi=mpi)
    assert result.returncode and result.stderr.count("PeerError: PE 1 has exited") == 2


def test_init_under_mpiexec_with_absent_peer_times_out(tmp_path):
    source = "import shmem\nos.environ['PMI_RANK'] == '1' or shmem.init(timeout=0.5)"
    command = sys.executable, write_program(tmp_path, source)
    result = run_in_namespaces("mpiexec", "-hosts", "host0,host1", "-n", 2, *command)
    assert result.returncode and "BootstrapError: timed out after 0.5 s" in result.stderr


def test_init_across_hosts_without_launcher_suggests_shmemrun(tmp_path):
    source = "import shmem\nshmem.init(int(sys.argv[1]), 2, 'host0:8998')"
    program = write_program(tmp_path, source)
    start = f"{TWO_HOSTS} -x host$pe {sys.executable} {program} $pe 2>{tmp_path}/$pe"
    run_in_namespaces("sh", "-c", f"for pe in 0 1; do {start} & done; wait")
    first, second = ((tmp_path / pe).read_text().splitlines()[-1] for pe in "01")
    assert "BootstrapError" in second and "`shmemrun --hosts A,B -n 2 PROGRAM`" in second
    assert "PE 1" in first  # either the reason or the exit, whichever PE 0 detects first


def test_finalize_with_unresponsive_peer_times_out(tmp_path):
    result = run_on_hosts("host0,host1", MULTI_HOST_PROGRAMS / "finalize_timeout.py", tmp_path)
    assert result.returncode and "PE 0 reached its timeout of 0.2 s in finalize" in result.stderr


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
def test_torch_backend_across_hosts_reduces_and_sends(tmp_path):
    source = """
        import torch, torch.distributed as dist, shmem.torch
        dist.init_process_group("shmem")
        tensor = torch.full((100_000,), dist.get_rank() + 1.0)
        dist.all_reduce(tensor)
        assert (tensor == 3).all()
        dist.send(tensor + 1, 1) if dist.get_rank() == 0 else dist.recv(tensor, 0)
        assert (tensor == 3 + dist.get_rank()).all()
        dist.destroy_process_group()
    """
    assert_success(run_on_hosts("host0,host1", write_program(tmp_path, source)))


def test_job_on_one_host_does_not_import_mpi(tmp_path):
    prefixes = ("mpi4py", shmem.internode.__name__)
    source = f"""
        import shmem
        shmem.TEAM_SHARED.split_strided().sync()
        shmem.atomic_inc(shmem.zeros(1, int), 0)
        assert not [name for name in sys.modules if name.startswith({prefixes})]
    """
    assert_success(run_shmemrun("-n", 2, write_program(tmp_path, source)))


def test_stream_call_across_hosts_while_teams_are_destroyed_is_correct():
    assert_success(run_on_hosts("host0,host1", MULTI_HOST_PROGRAMS / "call_cache_invalidation.py"))
