"""One request's whole way: check, decide, record, dial, swap, send, and its response back."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import trio
from h2.errors import ErrorCodes

from keyless_gateway import dialler, limits
from keyless_gateway.errors import AuditError, Broken, Refusal, fault, refusal, ungrouped
from keyless_gateway.http import requests
from keyless_gateway.http.channel import Channel
from keyless_gateway.http.outgoing import Outgoing
from keyless_gateway.http.refusals import refusal_response
from keyless_gateway.http.relay import Relay
from keyless_gateway.http.tokens import capture_for
from keyless_gateway.http.upstreams import Upstreams
from keyless_gateway.secrets.broker import Carried
from keyless_gateway.session import Session, Traffic
from keyless_policies.addresses import Address, Scope, scope_of
from keyless_policies.decide import Decision, Request, deny
from keyless_policies.model import Rule
from keyless_policies.reasons import Reason

_REPEATABLE = {"GET", "HEAD", "OPTIONS"}


class Exchange(Traffic):
    def __init__(
        self, session: Session, destination: requests.Destination, client: Channel, upstreams: Upstreams
    ) -> None:
        super().__init__()
        self._session = session
        self._destination = destination
        self._client = client
        self._upstreams = upstreams
        self._upstream: Channel | None = None
        self._sent = self._stopped = self._scrubbed = False
        self._outgoing: Outgoing | None = None
        self._first_judge = session.judge
        self._address: Address | None = None
        head = client.request
        method, path = (text.decode(errors="surrogateescape") for text in (head.data.method, head.data.path))
        self._request = Request(destination.host, destination.port, method, path, destination.tls)
        websocket = requests.wants_websocket(head)
        self._entry = session.entry("websocket" if websocket else "http", destination.host, destination.port)
        self._entry.set(method=method[:64], path=path, tls=destination.tls)
        client.on_failure = self.scope.cancel

    async def run(self) -> None:
        client = self._client
        try:
            try:
                await self._attempt()
            finally:
                self._release_upstream()
                self._session.quotas.hold(self._outgoing, 0)
                if not (client.sent_all or client.switched or self._stopped):
                    self._entry.set(error=f"It was cut short: {client.failure or 'the sandbox stopped'}.")
                self._entry.end_if_possible()
            if client.sent_all and not client.received_all:
                await self._discard_upload()
        finally:
            client.release(ErrorCodes.NO_ERROR if client.sent_all else ErrorCodes.INTERNAL_ERROR)

    def check_still_allowed(self) -> None:
        session = self._session
        request, decision, _ = self._judge()
        if self._outgoing:
            self._outgoing.decision = decision
        dialler.check_still_reachable(self._first_judge, session.judge, request, decision, self._address)
        if self._sent and not self._scrubbed and session.vault.is_bound(request.host):
            raise refusal(Reason.UNSCRUBBABLE, f"A secret was bound to {request.host} after this began.")

    async def _attempt(self) -> None:
        try:
            try:
                with ungrouped(), self._session.admit(self):
                    self._first_judge = self._session.judge
                    request, decision, carried = self._judge()
                    self._outgoing = Outgoing(self._session, self._client, self._entry, decision, carried)
                    with self.scope:
                        await self._forward(request, self._outgoing)
                    if self.revoked:
                        raise self.revoked
            except AuditError:
                message = "The audit log cannot be written, so nothing may leave. Its disk is full, or it is at its limit."
                await self._refuse(deny(Reason.AUDIT_FAILED, message))
            except Refusal as refused:
                await self._refuse(refused.decision)
        except Broken:
            pass  # the sandbox's side: the relay turns an upstream's failure into a refusal
        except Exception as error:
            self._record(fault(error))
            self._client.peer.abort()

    def _judge(self) -> tuple[Request, Decision, Carried]:
        session, head = self._session, self._client.request
        requests.check_request(head, self._destination)
        carried = session.broker.find(head.headers.fields, head.data.path)
        if self._outgoing:
            carried.elsewhere |= self._outgoing.carried.elsewhere
        if carried.unswapped:
            self._entry.set(
                unswapped=[{"secret": name, "header": at[:64]} for name, at in carried.unswapped[:8]]
            )
        limited: frozenset[tuple[Rule, str | None]] = frozenset()
        for method in reversed(requests.methods_of(head)):
            request = (
                self._request if method == self._request.method else replace(self._request, method=method)
            )
            decision = session.links.decide(session.judge, request)
            try:
                session.broker.check(request, decision, carried)
            except Refusal:
                if carried.names:
                    self._entry.set(carried=carried.names)
                raise
            limited |= decision.limited
        return request, replace(decision, limited=limited) if limited else decision, carried

    async def _forward(self, request: Request, outgoing: Outgoing) -> None:
        session, decision = self._session, outgoing.decision
        self._entry.decided(decision)
        await outgoing.examine()
        names = outgoing.carried.names
        session.quotas.charge(decision, names)
        self._entry.set(secrets=names)
        self._entry.begin()
        await session.refresh(names, self._entry)
        if upstream := self._upstreams.reuse(request, decision):
            try:
                return await self._relay(upstream, request, outgoing)
            except Refusal:
                # A server may close an idle connection just as we use it.
                repeatable = request.method in _REPEATABLE and not self._client.has_body
                if not (repeatable and upstream.failure and not upstream.has_response):
                    raise
                self._release_upstream()
        await self._relay(await self._upstreams.open(request, decision), request, outgoing)

    async def _relay(self, upstream: Channel, request: Request, outgoing: Outgoing) -> None:
        session, decision = self._session, outgoing.decision
        self._upstream = upstream
        _, self._address, forwarder = self._upstreams.way_of(upstream)
        self._entry.set(address=self._address and str(self._address))
        if session.judge is not self._first_judge:  # it changed while we dialled
            self.check_still_allowed()
        head = outgoing.head(http2=upstream.peer.layer.multiplexed)
        if forwarder:
            requests.to_proxy_form(head, request, forwarder)
        self._sent, self._scrubbed = True, session.vault.is_bound(request.host)
        scrubber = session.vault.scrubber if self._scrubbed else None
        capture = capture_for(session, request, decision, outgoing.carried.names)
        relay = Relay(
            self._client,
            upstream,
            outgoing,
            self._entry,
            session.quotas,
            request.host,
            scrubber,
            capture,
            forwarder,
        )
        if decision.follow:
            private = (
                decision.private and self._address is not None and scope_of(self._address) is Scope.PRIVATE
            )
            relay.watch_links = partial(session.links.watch, request, decision, private=private)
        try:
            await relay.run(head)
        finally:
            session.quotas.hold(relay, 0)

    async def _refuse(self, decision: Decision) -> None:
        client = self._client
        self._record(decision)
        self._release_upstream()
        if client.sent_head:
            if client.ends_by_closing and not client.sent_all:  # a clean close would pass for the body's end
                client.peer.abort()
            return
        await client.writable()
        http1 = not client.peer.layer.multiplexed
        response = refusal_response(decision, close=http1 and not client.received_all)
        body = b"" if client.request.method == "HEAD" else response.raw_content or b""
        self._entry.status = response.status_code
        client.send_head(response, has_body=bool(body))
        await client.write(body)
        client.finish()

    def _record(self, decision: Decision) -> None:
        self._stopped = True
        self._entry.stopped(decision, was_sent=self._sent)

    async def _discard_upload(self) -> None:
        """Many clients read no answer until they have sent their whole body."""
        with trio.move_on_after(limits.DISCARD_SECONDS), suppress(Broken):
            while await self._client.read():
                pass

    def _release_upstream(self) -> None:
        if upstream := self._upstream:
            self._upstream = None
            if not (upstream.complete or upstream.peer.layer.multiplexed):
                upstream.peer.scope.relative_deadline = limits.LINGER_SECONDS
            upstream.release(ErrorCodes.CANCEL)
            self._upstreams.prune()
