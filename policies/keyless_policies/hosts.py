"""One spelling for each host, and the patterns that rules match hosts with."""

import re
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Self

import idna
from publicsuffixlist import PublicSuffixList

from keyless_policies.addresses import Address

MAX_NAME_LENGTH = 253
WEB_PORTS = frozenset({80, 443})
LOCALHOST = "localhost"

_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_HOST_AND_PORT = re.compile(r"(\[[^\]]*\]|[^:]*)(?::([^:]*))?")


def canonical_host(text: str) -> str:
    """The form used to match, bind, dial and log. Raises ValueError for what is not a host."""
    if len(text) > MAX_NAME_LENGTH + 1:
        raise ValueError(f"a host name has at most {MAX_NAME_LENGTH} characters")
    return _canonical_host(text)


@lru_cache(maxsize=4096)
def _canonical_host(text: str) -> str:
    try:
        if ":" in text and "%" not in text:
            address = IPv6Address(text[1:-1] if text[0] + text[-1] == "[]" else text)
            return str(address.ipv4_mapped or address)
        name = (text if text.isascii() else idna.encode(text, uts46=True).decode()).lower().removesuffix(".")
        if len(name) > MAX_NAME_LENGTH or not _NAME.fullmatch(name):
            raise ValueError
        # Resolvers read 2130706433 and 0x7f.1 as 127.0.0.1.
        return socket.inet_ntoa(socket.inet_aton(name)) if _NUMBER.fullmatch(name.split(".")[-1]) else name
    except (ValueError, OSError):
        raise ValueError(f"{text!r} is not a host name or an IP address") from None


@lru_cache(maxsize=4096)
def as_address(host: str) -> Address | None:
    """The address that a canonical host spells, if it is not a name."""
    with suppress(ValueError):
        return ip_address(host)
    return None


def is_localhost(host: str) -> bool:
    """Whether a canonical host means the machine of whoever says it."""
    address = as_address(host)
    return address.is_loopback if address else host == LOCALHOST or host.endswith(f".{LOCALHOST}")


def parse_authority(text: str) -> tuple[str, int | None]:
    """`host[:port]` as a canonical host and a port."""
    host, port = _split_port(text)
    return canonical_host(host), _parse_port(port) if port else None


def format_authority(host: str, port: int) -> str:
    """The shortest pattern that covers a host and port."""
    return host if port in WEB_PORTS else f"{format_host(host)}:{port}"


def format_host(host: str) -> str:
    """As it is written before a port."""
    return f"[{host}]" if ":" in host else host


def _split_port(text: str) -> tuple[str, str | None]:
    match = _HOST_AND_PORT.fullmatch(text)
    return (match[1], match[2]) if match else (text, None)


def _parse_port(text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) < 65536):
        raise ValueError(f"{text!r} is not a port: use a number from 1 to 65535")
    return int(text)


@cache
def _icann_suffixes() -> PublicSuffixList:
    return PublicSuffixList(only_icann=True, accept_unknown=False)


@cache
def _all_suffixes() -> PublicSuffixList:
    return PublicSuffixList(accept_unknown=False)


def is_public_suffix(host: str) -> bool:
    """Whether anyone can have a name below it, as with github.io."""
    return bool(_all_suffixes().is_public(host) or _all_suffixes().is_public(f"any.{host}"))


@dataclass(frozen=True)
class HostPattern:
    """A name, every name below one, or a range of addresses; with the ports it applies to."""

    name: str | None
    below: bool
    network: IPv4Network | IPv6Network | None
    ports: frozenset[int] | None  # None: every port
    text: str = field(compare=False)

    @classmethod
    def parse(cls, text: str, default_ports: frozenset[int] | None = WEB_PORTS) -> Self:
        text = text.strip()
        if "://" in text:
            host = text.split("://", 1)[1].split("/")[0].split("@")[-1]
            raise ValueError(
                f"a URL stands where a host belongs: write {host!r}, and put any path under `paths`"
            )
        host, port = _split_port(text)
        ports = default_ports if port is None else None if port == "*" else frozenset({_parse_port(port)})
        if host == "*":
            raise ValueError("'*' is not a host: use `mode: public` to allow every public host")
        if "/" in host:
            return cls(None, False, _parse_network(host), ports, text)
        below = host.startswith("*.")
        if "*" in host.removeprefix("*."):
            raise ValueError(f"{host!r}: a wildcard may only be the whole first label, as in '*.example.com'")
        name = canonical_host(host.removeprefix("*."))
        if as_address(name) is None:
            return cls(name, below, None, ports, text)
        if below:
            raise ValueError(f"{host!r}: write a range of addresses as in '10.0.0.0/8'")
        return cls(None, False, ip_network(name), ports, text)

    def on_ports_of(self, other: "HostPattern") -> "HostPattern":
        host, port = _split_port(self.text)[0], _split_port(other.text)[1]
        return self.parse(host if port is None else f"{format_host(host.strip('[]'))}:{port}")

    def spans_public_suffix(self) -> bool:
        return self.below and bool(_icann_suffixes().is_public(self.name or ""))

    def matches_host(self, host: str) -> bool:
        if self.network is not None:
            address = as_address(host)
            return address is not None and address in self.network
        return host.endswith(f".{self.name}") if self.below else host == self.name

    def matches_port(self, port: int) -> bool:
        return self.ports is None or port in self.ports

    def matches(self, host: str, port: int) -> bool:
        return self.matches_port(port) and self.matches_host(host)

    def covers_hosts_of(self, other: "HostPattern") -> bool:
        if self.network is not None and other.network is not None:
            return other.network[0] in self.network and other.network[-1] in self.network
        if other.name is None or (other.below and not self.below):
            return False
        return self.matches_host(f"x.{other.name}" if other.below else other.name)


def _parse_network(text: str) -> IPv4Network | IPv6Network:
    try:
        return ip_network(text.strip("[]"))
    except ValueError:
        raise ValueError(
            f"{text!r} is neither a host nor a range such as '10.0.0.0/8': a path belongs under `paths`"
        ) from None
