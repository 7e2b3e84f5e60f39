"""The address of a job's bootstrap."""

import ipaddress
import re
from dataclasses import dataclass
lazy import socket

LOOPBACK = "127.0.0.1"

_ADDRESS = re.compile(
    r"(?:tcp://)?(?:\[(?P<ipv6>[0-9a-f:.]{2,45})\]|(?P<host>[\w.-]{1,253})):(?P<port>\d{1,5})/?",
    re.ASCII,
)
_HOST_NAME = re.compile(r"(?:\w[\w-]{0,62}\.)*\w[\w-]{0,62}\.?")


@dataclass(frozen=True)
class Address:
    """A TCP address or, with no port, the name of an abstract Unix socket on this host."""

    host: str
    port: int | None

    def __str__(self) -> str:
        if self.port is None:
            return f"ipc://@{self.host}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port}"


def parse_address(text: str) -> Address:
    """Parse `tcp://host:port` or `host:port`, where the host is a name, IPv4 or [IPv6]."""
    if not isinstance(text, str):
        raise TypeError(f"an address is a string like 'tcp://{LOOPBACK}:8998', got {text!r}")
    match = _ADDRESS.fullmatch(text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not an address; write it like tcp://{LOOPBACK}:8998")
    port = int(match["port"])
    if not 1 <= port <= 65535:
        raise ValueError(f"the port in {text!r} must be from 1 to 65535")
    try:
        ipv6 = match["ipv6"]
        host = str(ipaddress.IPv6Address(ipv6)) if ipv6 else _normalize_host(match["host"])
    except ValueError as error:
        raise ValueError(f"{text!r} has a bad host: {error}") from None
    return Address(host, port)


def reserve_free_port() -> tuple[Address, int]:
    """Return a loopback address, and a descriptor that keeps the kernel from reusing its port.

    The socket never listens, so a server with SO_REUSEADDR can still bind it, from any process.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        return Address(*holder.getsockname()), holder.detach()


def _normalize_host(text: str) -> str:
    if text.replace(".", "").isdigit():
        return str(ipaddress.IPv4Address(text))
    if not _HOST_NAME.fullmatch(text):
        raise ValueError(f"{text!r} is not a host name")
    return text
