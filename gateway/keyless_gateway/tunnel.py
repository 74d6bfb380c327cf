"""A connection that a `tcp` or `tls` rule lets through unread."""

from keyless_gateway import dialler
from keyless_gateway.carrying import carry
from keyless_gateway.dialler import Dialled
from keyless_gateway.errors import AuditError, Broken, Refusal, fault, refusal, ungrouped
from keyless_gateway.passage import Passage
from keyless_gateway.session import Session
from keyless_gateway.streams import ByteStream, Prefixed
from keyless_gateway.tls import read_hello
from keyless_policies.decide import Request
from keyless_policies.hosts import as_address
from keyless_policies.reasons import Reason


class Tunnel:
    def __init__(self, session: Session, client: ByteStream, request: Request) -> None:
        """With `request.tls`, the connection must be TLS for that host."""
        self._client = client
        self._entry = session.entry("tls" if request.tls else "tcp", request.host, request.port)
        self._passage = Passage(session, self._entry, request)

    async def run(self) -> None:
        entry, passage, clean = self._entry, self._passage, False
        try:
            with ungrouped(), passage.open():
                await self._open_and_carry()
                clean = True
        except Refusal as refused:
            entry.stopped(refused.decision, was_sent=bool(passage.sent))
        except (Broken, AuditError) as error:
            entry.set(error=f"It was cut short: {error}.")
        except Exception as error:
            entry.stopped(fault(error), was_sent=bool(passage.sent))
        finally:
            self._client.close(reset=not clean)
            entry.end_if_possible()

    async def _open_and_carry(self) -> None:
        request, received = self._passage.request, b""
        self._entry.decided(self._passage.grant().decision)
        if request.tls:
            name, received = await read_hello(self._client, b"", request.host)
            if (name or "").lower().removesuffix(".") != (
                "" if as_address(request.host) and not name else request.host
            ):
                raise refusal(Reason.HOST_MISMATCH, f"{request} asks for the TLS name {name!r}.")
        upstream, clean = (await self._dial()).stream, False
        try:
            await carry(Prefixed(received, self._client), upstream, self._entry)
            clean = True
        finally:
            upstream.close(reset=not clean)

    async def _dial(self) -> Dialled:
        passage = self._passage
        while True:
            if await passage.wait_for_leave(grant := passage.grant()):
                continue
            passage.commit(grant)
            dialled = await dialler.dial(passage)
            try:
                passage.learn(dialled.at(passage.facts))
                if (grant := passage.grant()).way == dialled.way and passage.may_leave(grant):
                    self._entry.set(address=dialled.address and str(dialled.address))
                    passage.commit(grant)
                    passage.leave(grant)
                    return dialled
            finally:
                if not passage.sent:
                    dialled.stream.close(reset=True)
