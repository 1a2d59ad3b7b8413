"""Choose the network interface on which the nodes of a job can reach each other."""

import ipaddress
import os
import socket
from typing import Any

import psutil

from hybrid3d.parallel_state.environment import Place


def _routable_address(host: str) -> str:
    """Return the address that `host` has here, or "" if it is unknown or a loopback address."""
    try:
        address = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address


def _interface_towards(address: str) -> str | None:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # This only looks up the route, and sends nothing.
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if own in (a.address for a in found)), None)


def choose_gloo_interface(place: Place, master: str, store: Any) -> None:
    """Keep gloo from using the loopback interface in a multi-node job. Every rank must call this.

    gloo listens on the address of the host's own name, which Debian and Ubuntu set to 127.0.1.1. On
    such a host, GLOO_SOCKET_IFNAME is set to the interface that routes to the master's address, as
    resolved by the first node that gets a non-loopback address for it.
    """
    if place.local_rank == 0:
        store.set(f"master/{place.rank // place.local_size}", _routable_address(master))
    if "GLOO_SOCKET_IFNAME" in os.environ or _routable_address(socket.gethostname()):
        return
    seen = (store.get(f"master/{node}").decode() for node in range(place.size // place.local_size))
    if (address := next(filter(None, seen), None)) and (name := _interface_towards(address)):
        os.environ["GLOO_SOCKET_IFNAME"] = name
