"""Which company proxy, if any, a connection goes through."""

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_network
from typing import Self
from urllib.parse import unquote_to_bytes, urlsplit

from keyless_policies.addresses import Address
from keyless_policies.errors import PolicyError
from keyless_policies.hosts import is_localhost, parse_authority
from keyless_policies.model import Upstream


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    tls: bool
    credentials: bytes = field(repr=False)  # in base64, or empty

    @classmethod
    def parse(cls, url: str) -> Self:
        """No error quotes the URL, which may hold a password."""
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            user, _, authority = parts.netloc.rpartition("@")
            host, port = parse_authority(authority)
            if (
                parts.scheme not in ("http", "https")
                or parts.path.strip("/")
                or parts.query
                or parts.fragment
            ):
                raise ValueError
        except ValueError:
            raise ValueError(
                "write a proxy as http://[USER:PASSWORD@]HOST:PORT, percent-encoding the password"
            ) from None
        tls = parts.scheme == "https"
        pair = unquote_to_bytes(user if ":" in user or not user else f"{user}:")
        return cls(host, port or (443 if tls else 80), tls, base64.b64encode(pair))

    @property
    def is_loopback(self) -> bool:
        return is_localhost(self.host)


@dataclass(frozen=True)
class Proxies:
    plain: Proxy | None = None
    other: Proxy | None = None
    exceptions: tuple[str, ...] = ()

    @classmethod
    def of(cls, upstream: Upstream, environ: Mapping[str, str]) -> Self:
        def variable(name: str) -> str:
            return environ.get(name) or environ.get(name.upper()) or ""

        def proxy(name: str) -> Proxy | None:
            name = name if variable(name) else "all_proxy"
            try:
                return Proxy.parse(variable(name)) if variable(name) else None
            except ValueError as error:
                raise PolicyError(
                    f"{name.upper()}: {error}. To go direct, set `upstream: {{proxy: none}}`"
                ) from None

        if upstream.proxy:
            chosen = None if upstream.proxy == "none" else Proxy.parse(upstream.proxy)
            return cls(chosen, chosen, upstream.no_proxy or ())
        exceptions = (
            variable("no_proxy").replace(",", " ").split() if upstream.no_proxy is None else upstream.no_proxy
        )
        return cls(proxy("http_proxy"), proxy("https_proxy"), tuple(exceptions))

    def choose(self, host: str, port: int, addresses: Sequence[Address], *, plain: bool) -> Proxy | None:
        proxy = self.plain if plain else self.other
        if not proxy or any(_excepts(entry.lower(), host, port, addresses) for entry in self.exceptions):
            return None
        # Another machine's loopback is not the one that the policy means.
        return None if addresses and addresses[0].is_loopback and not proxy.is_loopback else proxy


def _excepts(entry: str, host: str, port: int, addresses: Sequence[Address]) -> bool:
    with suppress(ValueError):
        network = ip_network(entry.strip("[]"), strict=False)
        return bool(addresses) and all(address in network for address in addresses)
    name = entry.removesuffix(f":{port}").lstrip("*").strip(".")
    return entry == "*" or host == name or host.endswith(f".{name}")
