"""Reaches an allowed host: resolve once, vet every answer, dial only those, verify the name."""

import os
import re
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from ipaddress import ip_address
from typing import NamedTuple

import trio

from keyless_gateway import company_proxy, limits
from keyless_gateway.admission.facts import Facts
from keyless_gateway.admission.snapshot import Way
from keyless_gateway.errors import Broken, refusal
from keyless_gateway.network import Network, connect_to_any
from keyless_gateway.own_ports import is_own_port
from keyless_gateway.passage import Passage
from keyless_gateway.streams import ByteStream
from keyless_gateway.tls import TlsStream, explain, upstream_context
from keyless_policies.addresses import Address, destinations
from keyless_policies.decide import Request
from keyless_policies.hosts import LOCALHOST, as_address
from keyless_policies.proxies import Proxy
from keyless_policies.reasons import Reason

_LOCAL_NAME = re.compile(r"[^.]*|.*\.(internal|local|localhost|localdomain)")


class Dialled(NamedTuple):
    stream: ByteStream
    way: Way
    address: Address | None  # None if only the proxy could resolve the name
    forwarder: Proxy | None = None  # the stream leads to this proxy, which takes whole URLs
    is_local: bool = False  # its name is one of a private network's

    def at(self, facts: Facts) -> Facts:
        """The facts of a request that takes this connection. A route is the user's own word, and is not vetted."""
        addresses = (self.address,) if self.address and not self.way.route else ()
        if (addresses, self.is_local) == (facts.addresses, facts.is_private):
            return facts
        return replace(facts, addresses=addresses, is_private=self.is_local)


async def dial(passage: Passage, *, plain: bool = False) -> Dialled:
    """`plain` is for HTTP/1 without TLS, which proxies forward and will not tunnel."""
    request, network, way = passage.request, passage.session.network, passage.grant().way
    host, port, is_local = request.host, request.port, False
    with _failures_refused(request):
        addresses: Sequence[Address] = []
        if route := way.route:
            addresses, port = [route[0]], route[1]
        else:
            try:
                addresses = await _addresses_of(network, host)
            except OSError:
                if not way.proxies.choose(host, port, (), plain=plain):
                    raise
            is_local = not addresses and bool(_LOCAL_NAME.fullmatch(host))
            passage.learn(replace(passage.facts, addresses=tuple(addresses), is_private=is_local))
            if passage.grant().way != way:  # what was vetted is no longer where it goes
                return await dial(passage, plain=plain)
        if host == LOCALHOST or not (proxy := way.proxies.choose(host, request.port, addresses, plain=plain)):
            stream, address = await connect_to_any(network, addresses, port)
            # Asked only now, as a listener of ours may have come while we dialled.
            if any(each.is_loopback or each.is_unspecified for each in destinations(address)) and is_own_port(
                port
            ):
                stream.close()
                raise refusal(
                    Reason.PRIVATE_ADDRESS, f"Port {port} on the host is keyless's own, and never opens."
                )
            return Dialled(stream, way, address)
        # Few company networks route IPv6.
        chosen = min(addresses, key=lambda address: address.version, default=None)
        stream = await _reach_proxy(network, way, proxy)
        if plain and not route:
            return Dialled(stream, way, chosen, proxy, is_local)
        try:
            return Dialled(
                await company_proxy.tunnel(stream, proxy, str(chosen or host), port),
                way,
                chosen,
                None,
                is_local,
            )
        except BaseException:
            stream.close()
            raise


async def _addresses_of(network: Network, host: str) -> Sequence[Address]:
    if host == LOCALHOST:  # a server there may have taken either
        return [ip_address("127.0.0.1"), ip_address("::1")]
    return [literal] if (literal := as_address(host)) else await network.resolve(host)


async def _reach_proxy(network: Network, way: Way, proxy: Proxy) -> ByteStream:
    place = Request(proxy.host, proxy.port, "", "")
    with _failures_refused(place, "the proxy "):
        stream, _ = await connect_to_any(network, await _addresses_of(network, proxy.host), proxy.port)
    return await secure(stream, way, place, ("http/1.1",)) if proxy.tls else stream


async def secure(stream: ByteStream, way: Way, request: Request, protocols: tuple[str, ...]) -> TlsStream:
    """Start TLS, verified for the request's host. On failure the stream is closed."""
    try:
        context = await trio.to_thread.run_sync(upstream_context, way.ca_pem, protocols)
        with _failures_refused(request):
            secured = TlsStream(stream, context, server_name=request.host)
            await secured.handshake()
    except BaseException:
        stream.close()
        raise
    return secured


@contextmanager
def _failures_refused(request: Request, role: str = "") -> Iterator[None]:
    host = role + request.authority
    try:
        with trio.fail_after(limits.CONNECT_SECONDS):
            yield
    except ssl.SSLCertVerificationError as error:
        message = (
            f"The certificate of {host} was not accepted: {error.verify_message.rstrip('.')}. "
            "If a private authority issued it, name that under `upstream.ca`."
        )
        raise refusal(Reason.UPSTREAM_TLS, message) from None
    except ssl.SSLError as error:
        raise refusal(Reason.UPSTREAM_TLS, f"TLS with {host} failed: {explain(error)}.") from None
    except trio.TooSlowError:
        message = f"{host} did not answer within {limits.CONNECT_SECONDS:.0f} seconds."
        raise refusal(Reason.UPSTREAM_FAILED, message) from None
    except (OSError, Broken) as error:
        number = getattr(error, "errno", None) or 0
        why = os.strerror(number) if number > 0 else getattr(error, "strerror", None) or error
        raise refusal(Reason.UPSTREAM_FAILED, f"Cannot reach {host}: {why}.") from None
