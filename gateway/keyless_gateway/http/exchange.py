"""One request's whole way: check, decide, record, dial, swap, send, and its response back."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import trio
from h2.errors import ErrorCodes

from keyless_gateway import dialler, limits
from keyless_gateway.errors import AuditError, Broken, Refusal, SecretError, fault, refusal, ungrouped
from keyless_gateway.http import requests
from keyless_gateway.http.channel import Channel
from keyless_gateway.http.refusals import refusal_response
from keyless_gateway.http.relay import Relay
from keyless_gateway.http.upstreams import Upstreams
from keyless_gateway.secrets.broker import Carried
from keyless_gateway.session import Session
from keyless_policies.addresses import Address, Scope, scope_of
from keyless_policies.decide import Decision, Request, deny
from keyless_policies.reasons import Reason

_REPEATABLE = {"GET", "HEAD", "OPTIONS"}


class Exchange:
    def __init__(
        self, session: Session, destination: requests.Destination, client: Channel, upstreams: Upstreams
    ) -> None:
        self._session = session
        self._destination = destination
        self._client = client
        self._upstreams = upstreams
        self._upstream: Channel | None = None
        self._scope = trio.CancelScope()
        self._sent = self._stopped = self._scrubbed = False
        self._revoked: Refusal | None = None
        self._first_judge = session.judge
        self._address: Address | None = None
        head = client.request
        method, path = (text.decode(errors="surrogateescape") for text in (head.data.method, head.data.path))
        self._request = Request(destination.host, destination.port, method, path, destination.tls)
        websocket = requests.wants_websocket(head)
        self._entry = session.entry("websocket" if websocket else "http", destination.host, destination.port)
        self._entry.set(method=method[:64], path=path, tls=destination.tls)
        client.on_failure = self._scope.cancel

    async def run(self) -> None:
        client = self._client
        try:
            try:
                await self._attempt()
            finally:
                self._release_upstream()
                if not (client.sent_all or client.switched or self._stopped):
                    self._entry.set(error=f"It was cut short: {client.failure or 'the sandbox stopped'}.")
                self._entry.end_if_possible()
            if client.sent_all and not client.received_all:
                await self._discard_upload()
        finally:
            client.release(ErrorCodes.NO_ERROR if client.sent_all else ErrorCodes.INTERNAL_ERROR)

    def judge_again(self) -> None:
        try:
            self._check_still_allowed()
        except Exception as error:
            self._revoked = error if isinstance(error, Refusal) else Refusal(fault(error))
            self._scope.cancel()

    def _check_still_allowed(self) -> None:
        session = self._session
        request, decision, _ = self._judge()
        dialler.check_still_reachable(self._first_judge, session.judge, request, decision, self._address)
        if self._sent and not self._scrubbed and session.vault.is_bound(request.host):
            raise refusal(Reason.UNSCRUBBABLE, f"A secret was bound to {request.host} after this began.")

    async def _attempt(self) -> None:
        try:
            try:
                with ungrouped(), self._session.admit(self):
                    self._first_judge = self._session.judge
                    request, decision, carried = self._judge()
                    with self._scope:
                        await self._forward(request, decision, carried)
                    if self._revoked:
                        raise self._revoked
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
        carried = session.broker.find(head.headers.fields)
        if carried.unswapped:
            self._entry.set(
                unswapped=[{"secret": name, "header": at[:64]} for name, at in carried.unswapped[:8]]
            )
        for method in reversed(requests.methods_of(head)):
            request = replace(self._request, method=method)
            decision = session.links.decide(session.judge, request)
            try:
                session.broker.check(request, decision, carried)
            except Refusal:
                if carried.swaps:
                    self._entry.set(carried=carried.names)
                raise
        return request, decision, carried

    async def _forward(self, request: Request, decision: Decision, carried: Carried) -> None:
        self._entry.decided(decision)
        self._entry.set(secrets=carried.names)
        self._entry.begin()
        for name in carried.names:
            try:
                await self._session.vault.refresh(name)
            except SecretError as error:
                self._entry.set(detail=str(error))
                raise refusal(Reason.SECRET_UNAVAILABLE, f"The host could not renew {name}.") from None
        if upstream := self._upstreams.reuse(request, decision):
            try:
                return await self._relay(upstream, request, decision, carried)
            except Refusal:
                # A server may close an idle connection just as we use it.
                repeatable = request.method in _REPEATABLE and not self._client.has_body
                if not (repeatable and upstream.failure and not upstream.has_response):
                    raise
                self._release_upstream()
        await self._relay(await self._upstreams.open(request, decision), request, decision, carried)

    async def _relay(self, upstream: Channel, request: Request, decision: Decision, carried: Carried) -> None:
        session, client = self._session, self._client
        self._upstream, self._address = upstream, self._upstreams.address_of(upstream)
        self._entry.set(address=self._address and str(self._address))
        if session.judge is not self._first_judge:  # it changed while we dialled
            self._check_still_allowed()
        fields = session.broker.swap(client.request.headers.fields, carried)
        http2 = upstream.peer.layer.multiplexed
        head = requests.for_upstream(client.request, fields, http2=http2, has_body=client.has_body)
        self._sent, self._scrubbed = True, session.vault.is_bound(request.host)
        relay = Relay(
            client, upstream, self._entry, session.vault.scrubber if self._scrubbed else None, request.host
        )
        if decision.follow:
            private = (
                decision.private and self._address is not None and scope_of(self._address) is Scope.PRIVATE
            )
            relay.watch_links = partial(session.links.watch, request, decision, private=private)
        await relay.run(head)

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
        if self._sent or decision.reason is Reason.UPSTREAM_FAILED:
            # The verdict stands: the request was allowed, and then something failed.
            self._entry.set(error=decision.message, failure=decision.reason)
            if not self._sent:
                self._entry.set(secrets=[])
        else:
            self._entry.decided(decision)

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
