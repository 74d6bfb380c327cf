"""Reaches an allowed host: resolve once, vet every answer, dial only those, verify the name."""

import os
import re
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import trio

from keyless_gateway import company_proxy, limits
from keyless_gateway.errors import Broken, Refusal, refusal
from keyless_gateway.network import Network, connect_to_any
from keyless_gateway.session import Session
from keyless_gateway.streams import ByteStream
from keyless_gateway.tls import TlsStream, upstream_context
from keyless_policies.addresses import Address
from keyless_policies.decide import Decision, Judge, Request
from keyless_policies.hosts import as_address
from keyless_policies.proxies import Proxy
from keyless_policies.reasons import Reason

_LOCAL_NAME = re.compile(r"[^.]*|.*\.(internal|local|localhost|localdomain)")


class Dialled(NamedTuple):
    stream: ByteStream
    address: Address | None  # None if only the proxy could resolve the name
    forwarder: Proxy | None = None  # the stream leads to this proxy, which takes whole URLs


async def dial(
    session: Session, judge: Judge, request: Request, decision: Decision, *, plain: bool = False
) -> Dialled:
    """`plain` is for HTTP/1 without TLS, which proxies forward and will not tunnel."""
    host, port, network = request.host, request.port, session.network
    with _failures_refused(request):
        addresses: Sequence[Address] = []
        if route := judge.policy.upstream.route(host, port):
            addresses, port = [route[0]], route[1]
        else:
            try:
                addresses = [literal] if (literal := as_address(host)) else await network.resolve(host)
            except OSError:
                if not session.proxies.choose(host, port, (), plain=plain):
                    raise
                if _LOCAL_NAME.fullmatch(host) and not decision.private:
                    raise refusal(
                        Reason.PRIVATE_ADDRESS, f"{host} is a local name: its rule needs `private: true`."
                    ) from None
            for address in addresses:
                if denial := judge.vet(request, decision, address):
                    raise Refusal(denial)
        if not (proxy := session.proxies.choose(host, request.port, addresses, plain=plain)):
            return Dialled(*await connect_to_any(network, addresses, port))
        # Few company networks route IPv6.
        chosen = min(addresses, key=lambda address: address.version, default=None)
        stream = await _reach_proxy(network, judge, proxy)
        if plain and not route:
            return Dialled(stream, chosen, proxy)
        try:
            return Dialled(await company_proxy.tunnel(stream, proxy, str(chosen or host), port), chosen)
        except BaseException:
            stream.close()
            raise


async def _reach_proxy(network: Network, judge: Judge, proxy: Proxy) -> ByteStream:
    place = Request(proxy.host, proxy.port, "", "")
    with _failures_refused(place, "the proxy "):
        addresses = [literal] if (literal := as_address(proxy.host)) else await network.resolve(proxy.host)
        stream, _ = await connect_to_any(network, addresses, proxy.port)
    return await secure(stream, judge, place, ("http/1.1",)) if proxy.tls else stream


def check_still_reachable(
    before: Judge, now: Judge, request: Request, decision: Decision, address: Address | None
) -> None:
    """Raise the refusal, if a new policy would not have made the connection that an old one did."""
    route = now.policy.upstream.route(request.host, request.port)
    if route != before.policy.upstream.route(request.host, request.port):
        raise refusal(Reason.UPSTREAM_FAILED, f"The policy changed the route to {request.host}.")
    if address and not route and (denial := now.vet(request, decision, address)):
        raise Refusal(denial)


async def secure(stream: ByteStream, judge: Judge, request: Request, protocols: tuple[str, ...]) -> TlsStream:
    """Start TLS, verified for the request's host. On failure the stream is closed."""
    try:
        context = await trio.to_thread.run_sync(upstream_context, judge.policy.upstream.ca_pem, protocols)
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
        raise refusal(Reason.UPSTREAM_TLS, f"TLS with {host} failed: {error.reason}.") from None
    except trio.TooSlowError:
        message = f"{host} did not answer within {limits.CONNECT_SECONDS:.0f} seconds."
        raise refusal(Reason.UPSTREAM_FAILED, message) from None
    except (OSError, Broken) as error:
        number = getattr(error, "errno", None) or 0
        why = os.strerror(number) if number > 0 else getattr(error, "strerror", None) or error
        raise refusal(Reason.UPSTREAM_FAILED, f"Cannot reach {host}: {why}.") from None
