import contextlib
import os
import signal
import socket
import subprocess
import sys

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import PROGRAMS, read_line, reserve_address

from shmem.bootstrap import protocol
from shmem.bootstrap.address import parse_address
from shmem.bootstrap.environment import make_pe_environment
from shmem.bootstrap.listener import open_listener
from shmem.bootstrap.server import Coordinator, divide_cores


@pytest.fixture
def address():
    return reserve_address()


@pytest.fixture
def start_pe(address):
    processes = []

    def start_pe(pe, n_pes, size=4096, timeout=20, rounds=1, env=(), prefix=()):
        arguments = map(str, (address, pe, n_pes, size, timeout, rounds))
        command, env = (
            [*prefix, sys.executable, PROGRAMS / "bootstrap_pe.py", *arguments],
            {**os.environ, **dict(env)},
        )
        processes.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
        return processes[-1]

    yield start_pe
    for process in processes:
        process.kill()
        process.communicate()


def get_outcome(process):
    return process.communicate(timeout=30)[0].splitlines()[-1]


def wait_for_join_ack(*processes):
    assert all(process.stdout.readline() == "acknowledged\n" for process in processes)
    return processes


def test_bootstrap_repeated_with_rotating_ranks_succeeds(start_pe):
    assert [get_outcome(p) for p in [start_pe(pe, 3, rounds=20) for pe in (2, 1, 0)]] == [
        "joined"
    ] * 3


@pytest.mark.parametrize(
    ("conflicting", "cause"),
    [
        ((1, 3), "claim to be PE 1"),
        ((0, 3), "claim to be PE 0"),
        ((2, 4), "PE counts differ"),
        ((2, 3, 8192), "heap sizes differ"),
    ],
)
def test_bootstrap_with_conflicting_pe_fails_all_pes(start_pe, conflicting, cause):
    for process in [*wait_for_join_ack(start_pe(0, 3), start_pe(1, 3)), start_pe(*conflicting)]:
        outcome = get_outcome(process)
        assert outcome.startswith("BootstrapError") and cause in outcome


def test_bootstrap_with_pe_in_other_pid_namespace_fails(start_pe):
    prefix = ("unshare", "--pid", "--kill-child")
    if subprocess.run([*prefix, "true"], capture_output=True, timeout=30).returncode:
        pytest.skip("requires permission to create a pid namespace")
    for process in [start_pe(0, 2), start_pe(1, 2, prefix=prefix)]:
        assert "PE 1 is in another pid namespace" in get_outcome(process)


def test_bootstrap_with_port_in_use_fails(start_pe, address):
    with socket.create_server(("127.0.0.1", parse_address(address).port)):
        for process in [start_pe(0, 2), start_pe(1, 2)]:
            assert "port is taken" in get_outcome(process)


def test_bootstrap_timeout_lists_missing_pes(start_pe):
    (first,) = wait_for_join_ack(start_pe(0, 4))
    for process in [start_pe(2, 4, timeout=1), first]:
        assert get_outcome(process).endswith("missing: PE 1, PE 3")


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_bootstrap_with_exited_pe_raises_peer_error(start_pe, victim, signal_number):
    processes = wait_for_join_ack(start_pe(0, 3, timeout=600), start_pe(1, 3, timeout=600))
    processes[victim].send_signal(signal_number)
    # The bootstrap's timeout is longer than read_line's, so it cannot be what ends the wait.
    assert read_line(processes[1 - victim]).startswith(f"PeerError PE {victim}")


def test_bootstrap_ignores_unrelated_connections(start_pe, address):
    (first,) = wait_for_join_ack(start_pe(0, 2))
    with socket.create_connection(("127.0.0.1", parse_address(address).port)) as raw:
        raw.sendall(b"GET / HTTP/1.0\r\n\r\n" + bytes(range(256)))
    with socket.create_connection(("127.0.0.1", parse_address(address).port)) as stray:
        for data in (b"\xc1", b"", protocol.encode_message(protocol.MapAck())):
            stray.sendall(len(data).to_bytes(4) + data)
    assert "another job" in get_outcome(start_pe(1, 2, env={"SHMEM_JOB_ID": "other"}))
    assert [get_outcome(start_pe(1, 2)), get_outcome(first)] == ["joined"] * 2


def test_bootstrap_with_coordinator_in_launcher_succeeds(start_pe, address):
    env = make_pe_environment(0, 2, address, "job")
    listener = open_listener(parse_address(address))
    with contextlib.closing(Coordinator(2, "job", listener)) as coordinator:
        assert [get_outcome(p) for p in [start_pe(i, 2, rounds=3, env=env) for i in (0, 1)]] == [
            "joined"
        ] * 2
        (waiting,) = wait_for_join_ack(start_pe(0, 2, env=env))
        coordinator.notify_pe_exit(1, "exited with 3")
        for process in [waiting, start_pe(0, 2, env=env)]:
            assert get_outcome(process).startswith("PeerError PE 1 exited with 3")
    assert get_outcome(start_pe(0, 2, env=env)).startswith("PeerError the launcher")


def test_divide_cores_returns_share_of_each_pe():
    assert divide_cores([[0, 1, 2, 3, 4, 5]] * 3, 99) == (6, [2, 2, 2])
    assert divide_cores([[0], [1, 2, 3]], 99) == (4, [1, 3])
    assert divide_cores([list(range(64))] * 2, 4) == (4, [2, 2])


VALUES = st.none() | st.integers(-9, 9) | st.text(max_size=3) | st.lists(st.integers(0, 9))
BODIES = st.tuples(
    st.just("shmem"),
    st.sampled_from(["SegmentInfo", "StartJob", "MapAck", "JoinRequest"]) | VALUES,
    st.dictionaries(st.sampled_from(["path", *protocol.StartJob._fields]), VALUES) | VALUES,
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.binary() | BODIES.map(msgpack.packb))
def test_decode_message_with_any_bytes_ignores_or_round_trips(data):
    message = protocol.decode_message(data)
    assert message is None or protocol.decode_message(protocol.encode_message(message)) == message
