"""A connection that a `tcp` or `tls` rule lets through unread."""

import trio

from keyless_gateway import dialler
from keyless_gateway.errors import AuditError, Broken, Refusal, fault, refusal, ungrouped
from keyless_gateway.session import Session, Traffic
from keyless_gateway.streams import ByteStream
from keyless_gateway.tls import read_hello
from keyless_policies.addresses import Address
from keyless_policies.decide import Decision, Request
from keyless_policies.hosts import as_address
from keyless_policies.reasons import Reason


class Tunnel(Traffic):
    def __init__(
        self, session: Session, client: ByteStream, host: str, port: int, decision: Decision
    ) -> None:
        super().__init__()
        self._session = session
        self._client = client
        self._request = Request(host, port, "", "")
        self._decision = decision
        self._first_judge = session.judge
        self._entry = session.entry("tls" if decision.protocol == "tls" else "tcp", host, port)
        self._address: Address | None = None

    async def run(self) -> None:
        entry, clean = self._entry, False
        try:
            with ungrouped(), self._session.admit(self), self.scope:
                await self._open_and_carry()
                clean = True
            if self.revoked:
                raise self.revoked
        except Refusal as refused:
            entry.stopped(refused.decision, was_sent=self._address is not None)
        except (Broken, AuditError) as error:
            entry.set(error=f"It was cut short: {error}.")
        except Exception as error:
            entry.stopped(fault(error), was_sent=self._address is not None)
        finally:
            self._client.close(reset=not clean)
            entry.end_if_possible()

    def check_still_allowed(self) -> None:
        request, judge = self._request, self._session.judge
        decision = judge.decide_tunnel(request.host, request.port)
        if decision and not decision.allowed:
            raise Refusal(decision)
        if not decision or decision.protocol not in ("tcp", self._decision.protocol):
            raise refusal(Reason.NOT_ALLOWED, f"{request} is no longer allowed.")
        dialler.check_still_reachable(self._first_judge, judge, request, decision, self._address)

    async def _open_and_carry(self) -> None:
        session, request, decision, received = self._session, self._request, self._decision, b""
        self._entry.decided(decision)
        if not decision.allowed:
            raise Refusal(decision)
        if decision.protocol == "tls":
            name, received = await read_hello(self._client, b"", request.host)
            if (name or "").lower().removesuffix(".") != (
                "" if as_address(request.host) and not name else request.host
            ):
                raise refusal(Reason.HOST_MISMATCH, f"{request} asks for the TLS name {name!r}.")
        session.quotas.charge(decision)
        self._entry.begin()
        upstream, self._address, _ = await dialler.dial(session, self._first_judge, request, decision)
        clean = False
        try:
            self._entry.set(address=self._address and str(self._address))
            self.check_still_allowed()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._carry, self._client, upstream, received)
                await self._carry(upstream, self._client, b"")
            clean = True
        finally:
            upstream.close(reset=not clean)

    async def _carry(self, source: ByteStream, sink: ByteStream, data: bytes) -> None:
        while data := data or await source.receive():
            await sink.send(data)
            if source is self._client:
                self._entry.sent += len(data)
            else:
                self._entry.received += len(data)
            data = b""
        await sink.send_eof()
