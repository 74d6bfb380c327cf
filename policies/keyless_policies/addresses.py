"""Which IP addresses a sandbox may be connected to."""

from enum import IntEnum
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_network

type Address = IPv4Address | IPv6Address


class Scope(IntEnum):
    PUBLIC = 0
    PRIVATE = 1
    FORBIDDEN = 2


_FORBIDDEN = [
    ip_network(network)
    for network in (
        "169.254.0.0/16",  # link-local, where most clouds serve instance metadata
        "fe80::/10",
        "fd00:ec2::/32",  # AWS
        "fd20:ce::254/128",  # Google Cloud
        "168.63.129.16/32",  # Azure
        "100.100.100.200/32",  # Alibaba Cloud
        "192.0.0.192/32",  # Oracle Cloud
        "224.0.0.0/4",  # multicast
        "ff00::/8",
    )
]
# Early releases of Python 3.12 call some of these global.
_PRIVATE = [ip_network(network) for network in ("192.0.0.0/24", "64:ff9b:1::/48", "fec0::/10")]
_ENDS_IN_IPV4 = [
    ip_network(network)
    for network in ("::ffff:0:0/96", "::ffff:0:0:0/96", "::/96", "64:ff9b::/96", "64:ff9b:1::/48")
]


def destinations(address: Address) -> list[Address]:
    """The address, then any IPv4 addresses that it carries inside."""
    if isinstance(address, IPv4Address):
        return [address]
    inner = [address.sixtofour, *(address.teredo or ())]
    if any(address in network for network in _ENDS_IN_IPV4):
        inner.append(IPv4Address(address.packed[-4:]))
    return [address, *filter(None, inner)]


@lru_cache(maxsize=1024)
def scope_of(address: Address) -> Scope:
    return max(map(_own_scope, destinations(address)))


def _own_scope(address: Address) -> Scope:
    if any(address in network for network in _FORBIDDEN):
        return Scope.FORBIDDEN
    if not address.is_global or any(address in network for network in _PRIVATE):
        return Scope.PRIVATE
    return Scope.PUBLIC
