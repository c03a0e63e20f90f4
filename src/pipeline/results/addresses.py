"""The address at which a rank listens for the others."""

import socket

import psutil

from pipeline.failures import PointError

_LOOPBACK = "127.0.0.1"


def own_address(nodes: int, interface: str | None) -> str:
    if nodes == 1:
        return _LOOPBACK
    if interface is None:
        return socket.gethostbyname(socket.gethostname())
    addresses = [a.address for a in psutil.net_if_addrs().get(interface, []) if a.family == socket.AF_INET]
    if not addresses:
        raise PointError(f"{socket.gethostname()} has no IPv4 address on cluster.interface={interface}.")
    return addresses[0]
