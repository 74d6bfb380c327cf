"""Reaches an allowed host: resolve once, vet every answer, dial only those, verify the name."""

import os
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import trio

from keyless_gateway import limits
from keyless_gateway.errors import Broken, Refusal, refusal
from keyless_gateway.network import Network, connect_to_any
from keyless_gateway.streams import ByteStream
from keyless_gateway.tls import TlsStream, upstream_context
from keyless_policies.addresses import Address
from keyless_policies.decide import Decision, Judge, Request
from keyless_policies.hosts import as_address
from keyless_policies.reasons import Reason


async def dial(
    network: Network, judge: Judge, request: Request, decision: Decision
) -> tuple[ByteStream, Address]:
    with _failures_refused(request):
        if route := judge.policy.upstream.route(request.host, request.port):
            return await network.connect(*route), route[0]
        literal = as_address(request.host)
        addresses: Sequence[Address] = [literal] if literal else await network.resolve(request.host)
        for address in addresses:
            if denial := judge.vet(request, decision, address):
                raise Refusal(denial)
        return await connect_to_any(network, addresses, request.port)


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
def _failures_refused(request: Request) -> Iterator[None]:
    host = request.authority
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
