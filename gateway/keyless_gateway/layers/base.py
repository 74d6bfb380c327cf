"""What the driver needs from a layer, beyond mitmproxy's `handle_event`."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Protocol, cast

from mitmproxy.connection import Client, Connection, ConnectionState
from mitmproxy.options import Options
from mitmproxy.proxy.commands import Command
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.events import Event
from mitmproxy.proxy.layer import CommandGenerator

from keyless_policies.decide import Decision

# The only options that these layers read. A real Options object is slow to ask, and holds global state.
_OPTIONS = SimpleNamespace(
    validate_inbound_headers=True, normalize_outbound_headers=True, http2_ping_keepalive=0
)


def new_context() -> Context:
    client = Client(peername=("sandbox", 0), sockname=("gateway", 0), state=ConnectionState.OPEN)
    context = Context(client, cast(Options, _OPTIONS))
    context.server.state = ConnectionState.OPEN
    return context


@dataclass
class Malformed(Command):
    """The sandbox sent something that cannot be read as a request."""

    decision: Decision


class ConnectionLayer(Protocol):
    """Turns one connection's bytes into HTTP events, and back."""

    conn: Connection
    multiplexed: bool

    def handle_event(self, event: Event) -> CommandGenerator[None]: ...

    def unparsed_bytes(self) -> int: ...

    def has_room(self) -> bool:
        """Whether a new request could start on this connection now."""

    def is_backlogged(self, stream_id: int) -> bool:
        """Whether the stream has data waiting for the peer's flow control."""

    def acknowledge(self, stream_id: int, count: int) -> bytes:
        """Let the peer send that much more. Returns the bytes that tell it so."""

    def forget(self, stream_id: int, *, reset_code: int | None) -> bytes:
        """Drop what is kept about a stream, after resetting it if a code is given. Returns bytes to send."""
