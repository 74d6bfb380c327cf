"""One request's whole way: check, decide, record, dial, swap, send, and its response back."""

from contextlib import suppress
from dataclasses import replace

import trio
from h2.errors import ErrorCodes

from keyless_gateway import limits, programs
from keyless_gateway.admission.facts import Facts
from keyless_gateway.admission.grants import Grant
from keyless_gateway.admission.heads import read_head
from keyless_gateway.admission.verdict import counts
from keyless_gateway.capturing import Tap
from keyless_gateway.errors import AuditError, Broken, Refusal, fault, ungrouped
from keyless_gateway.http import requests
from keyless_gateway.http.channel import Channel
from keyless_gateway.http.outgoing import Outgoing
from keyless_gateway.http.refusals import as_git_report, refusal_response
from keyless_gateway.http.relay import Relay
from keyless_gateway.http.upstreams import Upstreams
from keyless_gateway.inspectors import push, tools
from keyless_gateway.passage import Passage
from keyless_gateway.session import Session
from keyless_policies.decide import Decision, Request, deny
from keyless_policies.reasons import Reason

_REPEATABLE = {"GET", "HEAD", "OPTIONS"}
_CAPTURING_SECONDS = 1


class Exchange:
    def __init__(
        self, session: Session, destination: requests.Destination, client: Channel, upstreams: Upstreams
    ) -> None:
        self._session = session
        self._destination = destination
        self._client = client
        self._upstreams = upstreams
        self._upstream: Channel | None = None
        self._stopped = self._is_reused = False
        head = client.request
        method, path = (text.decode(errors="surrogateescape") for text in (head.data.method, head.data.path))
        self._is_upgrade = requests.wants_websocket(head)
        self._entry = session.entry(
            "websocket" if self._is_upgrade else "http", destination.host, destination.port
        )
        self._entry.set(method=method[:64], path=path, tls=destination.tls)
        request = Request(destination.host, destination.port, method.upper(), path, destination.tls)
        self._passage = Passage(session, self._entry, request)
        self._outgoing = Outgoing(self._passage, client)
        client.on_failure = self._passage.scope.cancel
        client.tap = Tap(session.captures, head) if session.captures else None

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
                if tap := client.tap:
                    client.tap = None
                    self._entry.set(capture=tap.keep(client.received_all, client.sent_all))
                self._entry.end_if_possible()
            if client.sent_all and not client.received_all:
                await self._discard_upload()
        finally:
            client.release(ErrorCodes.NO_ERROR if client.sent_all else ErrorCodes.INTERNAL_ERROR)

    async def _attempt(self) -> None:
        try:
            try:
                self._passage.learn(self._facts())
                with ungrouped(), self._passage.open():
                    await self._forward()
            except AuditError:
                message = "The audit log cannot be written, so nothing may leave. Its disk is full, or it is at its limit."
                await self._refuse(
                    replace(deny(Reason.AUDIT_FAILED, message), lasts=self._session.log.is_full)
                )
            except Refusal as refused:
                await self._refuse(refused.decision)
        except Broken:
            pass  # the sandbox's side: the relay turns an upstream's failure into a refusal
        except Exception as error:
            self._record(fault(error))
            self._client.peer.abort()

    def _facts(self) -> Facts:
        session, client, head = self._session, self._client, self._client.request
        requests.check_request(head, self._destination)
        sightings, fields = read_head(head.headers.fields, head.data.path, session.vault.placeholders_in)
        if plain_text := [each for each in sightings if not counts(session.snapshot, each)][:8]:
            self._entry.set(
                unswapped=[
                    {"secret": name, "header": header[:64] or f"({place})"}
                    for name, place, header in plain_text
                ]
            )
        has_body = client.has_body and head.headers.get("content-length") != "0"
        return Facts(
            sightings,
            fields,
            requests.overrides_of(head),
            has_body,
            self._is_upgrade,
            head.headers.get("content-type", "").lower() if has_body else "",
            session.links.to(self._passage.request),
            is_mcp=has_body and any(name in head.headers for name in tools.HEADERS),
        )

    async def _forward(self) -> None:
        upstream, grant = await self._prepare(may_reuse=True)
        try:
            return await self._relay(upstream, grant)
        except Refusal:
            # A server may close an idle connection just as we use it.
            repeatable = grant.request.method in _REPEATABLE and not self._client.has_body
            if not (self._is_reused and repeatable and upstream.failure and not upstream.has_response):
                raise
        await self._relay(*await self._prepare(may_reuse=False))

    async def _prepare(self, *, may_reuse: bool) -> tuple[Channel, Grant]:
        """Each wait leads back to the start, until a connection is there and the grant needs nothing more."""
        passage, upstreams = self._passage, self._upstreams
        while True:
            self._release_upstream()
            if (grant := passage.grant()).unread:
                self._entry.decided(grant.decision)
                await self._outgoing.inspect(grant)
                continue
            if await passage.wait_for_leave(grant):
                continue
            passage.commit(grant)
            if due := passage.due(grant):
                await passage.renew(due[0])
                continue
            self._upstream = upstreams.reuse(passage) if may_reuse else None
            self._is_reused = self._upstream is not None
            self._upstream = upstream = self._upstream or await upstreams.open(passage)
            dialled = upstreams.dialled(upstream)
            passage.learn(dialled.at(passage.facts))
            if (grant := passage.grant()).way == dialled.way and passage.may_leave(grant):
                return upstream, grant

    async def _relay(self, upstream: Channel, grant: Grant) -> None:
        """Nothing here waits before the real values have been handed to the connection."""
        dialled = self._upstreams.dialled(upstream)
        self._entry.set(address=dialled.address and str(dialled.address))
        self._passage.commit(grant)
        head = self._outgoing.head(grant, http2=upstream.peer.layer.multiplexed)
        if dialled.forwarder:
            requests.to_proxy_form(head, grant.request, dialled.forwarder)
        self._passage.leave(grant)
        relay = Relay(
            self._client,
            upstream,
            self._outgoing,
            self._session,
            self._entry,
            grant,
            dialled,
            self._passage.meter,
        )
        try:
            await relay.run(head)
        finally:
            self._session.quotas.hold(relay, 0)

    async def _refuse(self, decision: Decision) -> None:
        client = self._client
        self._record(decision)
        self._release_upstream()
        if client.sent_head:
            # A clean close would pass for the body's end.
            if client.ends_by_closing and not (client.sent_all or client.switched):
                client.peer.abort()
            return
        facts = self._passage.facts
        await programs.give_time()
        if client.tap and "expect" not in client.request.headers:  # what it tried to send is worth keeping
            with trio.move_on_after(_CAPTURING_SECONDS):
                while not client.tap.is_cut(from_client=True) and await client.read():
                    pass
        if report := decision.reason.status == 403 and push.report(facts, f"keyless: {decision.message}"):
            while await client.read():  # git reads no answer until its whole pack has gone
                pass
        await client.writable()
        http1 = not client.peer.layer.multiplexed
        response = refusal_response(decision, close=http1 and not client.received_all, rpc_id=facts.rpc_id)
        response = as_git_report(response, report) if report else response
        body = b"" if client.request.method == "HEAD" else response.raw_content or b""
        self._entry.status = response.status_code
        client.send_head(response, has_body=bool(body))
        await client.write(body)
        client.finish()

    def _record(self, decision: Decision) -> None:
        self._stopped = True
        self._entry.stopped(decision, was_sent=bool(self._passage.sent))

    async def _discard_upload(self) -> None:
        """Many clients read no answer until they have sent their whole body."""
        with trio.move_on_after(limits.DISCARD_SECONDS), suppress(Broken):
            while await self._client.read():
                pass

    def _release_upstream(self) -> None:
        if upstream := self._upstream:
            self._upstream = None
            if self._passage.revoked and not upstream.peer.layer.multiplexed:
                upstream.peer.abort()  # with whatever it has not yet sent
            elif not (upstream.complete or upstream.peer.layer.multiplexed):
                upstream.peer.scope.relative_deadline = limits.LINGER_SECONDS
            upstream.release(ErrorCodes.CANCEL)
            self._upstreams.prune()
