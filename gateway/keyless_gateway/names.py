"""Gives each name that a sandbox asks for a made-up address, which tells where its connections go."""

from ipaddress import IPv4Address, IPv4Network

from keyless_gateway import limits

DEFAULT_POOL = IPv4Network("198.18.0.0/15")
_RESERVED = 2  # the network's own address, and the sidecar's in the default pool


class Names:
    def __init__(self, pool: IPv4Network) -> None:
        self._pool = pool
        self._addresses: dict[str, IPv4Address] = {}
        self._hosts: dict[str, str] = {}
        self.capacity = min(limits.DNS_NAMES, pool.num_addresses - _RESERVED - 1)
        self.overflowed = False

    @property
    def full(self) -> bool:
        return len(self._addresses) >= self.capacity

    def address_of(self, host: str) -> IPv4Address | None:
        return self._addresses.get(host)

    def assign(self, host: str) -> IPv4Address:
        """An address is never given out twice, so a cached answer cannot come to mean another host."""
        address = self._addresses[host] = self._pool[_RESERVED + len(self._addresses)]
        self._hosts[str(address)] = host
        return address

    def host_at(self, address: str) -> str:
        """The name behind an address, or the address itself if the client asked for no name."""
        return self._hosts.get(address, address)
