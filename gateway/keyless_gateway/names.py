"""Gives each name that a sandbox asks for a made-up address, which tells where its connections go."""

from ipaddress import IPv4Address, IPv4Network

from keyless_gateway import limits
from keyless_policies.hosts import LOCALHOST, is_localhost

# Fetch tools refuse every private and reserved range. This one is public, and no public service is in it.
DEFAULT_POOL = IPv4Network("28.200.0.0/16")
_RESERVED = 2  # the network's own address, and the sidecar's if the pool has that
_LOOPBACK = IPv4Address("127.0.0.1")


class Names:
    def __init__(self, pool: IPv4Network) -> None:
        self.inside: frozenset[str] = frozenset()  # those of the sandbox's services
        self.unanswered: set[tuple[str, str]] = set()  # by name and type of record
        self._pool = pool
        self._addresses: dict[str, IPv4Address] = {}
        self._hosts: dict[str, str] = {}
        self.capacity = min(limits.DNS_NAMES, pool.num_addresses - _RESERVED - 1)
        self.overflowed = False

    @property
    def full(self) -> bool:
        return len(self._addresses) >= self.capacity

    def address_of(self, host: str) -> IPv4Address | None:
        return _LOOPBACK if host in self.inside or is_localhost(host) else self._addresses.get(host)

    def assign(self, host: str) -> IPv4Address:
        """An address is never given out twice, so a cached answer cannot come to mean another host."""
        address = self._addresses[host] = self._pool[_RESERVED + len(self._addresses)]
        self._hosts[str(address)] = host
        return address

    def host_at(self, address: str) -> str:
        """The name behind an address, or the address itself if the client asked for no name."""
        return LOCALHOST if address.startswith("127.") else self._hosts.get(address, address)
