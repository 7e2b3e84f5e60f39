"""The listening socket of a job. PEs can connect to it before the coordinator has started."""

import errno
import os
import socket
from typing import NamedTuple

from shmem.bootstrap.address import LOOPBACK, Address
from shmem.system.errors import BootstrapError
from shmem.system.settings import MAX_PES

_BACKLOG = 2 * MAX_PES


class AddressInUseError(BootstrapError):
    """Another socket listens at the job's address."""


class Listener(NamedTuple):
    socket: socket.socket
    address: Address  # as the user wrote it
    resolved: Address


def resolve_address(address: Address) -> Address:
    """Replace a host name by its lowest IP address, IPv4 first, so that all PEs agree."""
    if address.port is None or address.host == LOOPBACK:
        return address
    try:
        results = socket.getaddrinfo(address.host.encode(), None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise BootstrapError(f"cannot resolve the host in {address}: {error.strerror}") from None
    _, host = min((family, str(location[0])) for family, *_, location in results)
    return Address(host, address.port)


def open_listener(address: Address | None = None) -> Listener:
    """Listen at `address`, or else at a free loopback port."""
    resolved = resolve_address(address or Address(LOOPBACK, 0))
    location: str | tuple[str, int] = f"\0{resolved.host}"
    family = socket.AF_UNIX
    if resolved.port is not None:
        location = resolved.host, resolved.port
        family = socket.AF_INET6 if ":" in resolved.host else socket.AF_INET
    try:
        listener = socket.create_server(location, family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise AddressInUseError(
                f"{resolved} is already in use: the port is taken by another program or job"
            ) from None
        raise BootstrapError(
            f"cannot listen at {resolved}: {os.strerror(error.errno or 0)}. "
            "The address must be one of this host's, with a port that this user may bind"
        ) from None
    listener.setblocking(False)
    if address is None:
        address = resolved = Address(*listener.getsockname())
    return Listener(listener, address, resolved)
