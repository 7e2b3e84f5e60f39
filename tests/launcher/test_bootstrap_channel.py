"""Peer credentials and size limits of the coordinator's socket."""

import contextlib
import os
import socket

import pytest
from processes import TIMEOUT

from shmem.bootstrap import protocol
from shmem.bootstrap.address import Address
from shmem.bootstrap.client import BootstrapClient
from shmem.bootstrap.environment import RankInfo
from shmem.bootstrap.listener import open_listener
from shmem.bootstrap.server import Coordinator

OTHER_UID = 65534


@pytest.fixture
def address():
    address = Address(f"shmem-test-{os.urandom(8).hex()}", None)
    with contextlib.closing(Coordinator(2, "", open_listener(address))):
        yield address


def connect(address):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(TIMEOUT)
    client.connect(f"\0{address.host}")
    return client


def send_join_request(client, address, **fields):
    """Return the coordinator's reply."""
    bootstrap_client = BootstrapClient(
        RankInfo(1, 2, address), 4096, 8192, None, TIMEOUT, lambda _: None
    )
    data = protocol.encode_message(bootstrap_client._join_request._replace(**fields))
    with client, client.makefile("rb") as replies:
        assert isinstance(read_message(replies), protocol.Ready)
        for chunk in (len(data).to_bytes(4), data[:9], data[9:]):
            client.sendall(chunk)
        return read_message(replies)


def read_message(replies):
    return protocol.decode_message(replies.read(int.from_bytes(replies.read(4))))


def test_coordinator_unix_socket_ignores_stated_uid(address):
    assert isinstance(send_join_request(connect(address), address, uid=OTHER_UID), protocol.JoinAck)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs the right to change the effective uid")
@pytest.mark.parametrize("fields", [{}, {"host_id": "another host"}])
def test_coordinator_other_users_connection_is_rejected(address, fields):
    os.seteuid(OTHER_UID)
    try:
        client = connect(address)
    finally:
        os.seteuid(0)
    assert "another user" in send_join_request(client, address, **fields).reason
    assert isinstance(send_join_request(connect(address), address), protocol.JoinAck)


def test_coordinator_oversized_message_closes_only_its_connection(address):
    with connect(address) as client, pytest.raises(ConnectionError):
        client.sendall((1 << 30).to_bytes(4))
        for _ in range(1024):
            client.sendall(bytes(1 << 20))
    assert isinstance(send_join_request(connect(address), address), protocol.JoinAck)


def test_coordinator_accepts_repeated_request_of_same_process(address):
    for seconds_left in (50.0, 40.0):
        reply = send_join_request(connect(address), address, seconds_left=seconds_left)
        assert isinstance(reply, protocol.JoinAck)
    assert "two processes" in send_join_request(connect(address), address, pid=1).reason
