"""The gateway: a sandbox's only way out. It decides, records, swaps and scrubs, and knows no containers.

This is its one public module. `open_session` gives a running gateway, and `admit` a verdict without one.
A name is imported when it is first used, as reading a log needs neither trio nor mitmproxy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from keyless_gateway.admission.advice import advised as advised
    from keyless_gateway.admission.facts import (
        SENT as SENT,
        Facts as Facts,
        Fetch as Fetch,
        ModelCall as ModelCall,
        Sighting as Sighting,
    )
    from keyless_gateway.admission.grants import Grant as Grant
    from keyless_gateway.admission.heads import could_be_a_key as could_be_a_key
    from keyless_gateway.admission.snapshot import Snapshot as Snapshot
    from keyless_gateway.admission.verdict import admit as admit
    from keyless_gateway.audit.chain import (
        public_pem as public_pem,
        read_public_key as read_public_key,
        signing_key as signing_key,
    )
    from keyless_gateway.audit.files import is_live as is_live
    from keyless_gateway.audit.filters import Filter as Filter, names_in as names_in
    from keyless_gateway.audit.following import follow as follow
    from keyless_gateway.audit.reader import Reader as Reader, read_rows as read_rows
    from keyless_gateway.audit.records import FIELDS as FIELDS, Record as Record, Row as Row
    from keyless_gateway.audit.summary import Summary as Summary
    from keyless_gateway.audit.verify import Verdict as Verdict, verify as verify
    from keyless_gateway.audit.writer import now as now
    from keyless_gateway.errors import (
        AuditError as AuditError,
        Broken as Broken,
        Refusal as Refusal,
        SecretError as SecretError,
        fault as fault,
        ungrouped as ungrouped,
    )
    from keyless_gateway.exports.flows import write_flows as write_flows, write_har as write_har
    from keyless_gateway.exports.ocsf import write_ocsf as write_ocsf
    from keyless_gateway.exports.source import Source as Source
    from keyless_gateway.handle import (
        LogStatus as LogStatus,
        Recording as Recording,
        SessionHandle as SessionHandle,
        open_session as open_session,
        read_redactor as read_redactor,
    )
    from keyless_gateway.limits import LOG_BYTES as LOG_BYTES
    from keyless_gateway.names import DEFAULT_POOL as DEFAULT_POOL
    from keyless_gateway.own_ports import (
        claim_port as claim_port,
        is_own_port as is_own_port,
        private_folder as private_folder,
    )
    from keyless_gateway.programs import Socket as Socket
    from keyless_gateway.secrets.placeholders import (
        make_placeholder as make_placeholder,
        well_known_prefix as well_known_prefix,
    )
    from keyless_gateway.secrets.redactor import Redactor as Redactor
    from keyless_gateway.server import (
        Incoming as Incoming,
        Query as Query,
        Wire as Wire,
        load_protocols as load_protocols,
    )
    from keyless_gateway.streams import ByteStream as ByteStream, SocketStream as SocketStream
    from keyless_gateway.tls import TlsStream as TlsStream
else:
    _PUBLIC = {
        "admission.advice": "advised",
        "admission.facts": "SENT Facts Fetch ModelCall Sighting",
        "admission.grants": "Grant",
        "admission.heads": "could_be_a_key",
        "admission.snapshot": "Snapshot",
        "admission.verdict": "admit",
        "audit.chain": "public_pem read_public_key signing_key",
        "audit.files": "is_live",
        "audit.filters": "Filter names_in",
        "audit.following": "follow",
        "audit.reader": "Reader read_rows",
        "audit.records": "FIELDS Record Row",
        "audit.summary": "Summary",
        "audit.verify": "Verdict verify",
        "audit.writer": "now",
        "errors": "AuditError Broken Refusal SecretError fault ungrouped",
        "exports.flows": "write_flows write_har",
        "exports.ocsf": "write_ocsf",
        "exports.source": "Source",
        "handle": "LogStatus Recording SessionHandle open_session read_redactor",
        "limits": "LOG_BYTES",
        "names": "DEFAULT_POOL",
        "own_ports": "claim_port is_own_port private_folder",
        "programs": "Socket",
        "secrets.placeholders": "make_placeholder well_known_prefix",
        "secrets.redactor": "Redactor",
        "server": "Incoming Query Wire load_protocols",
        "streams": "ByteStream SocketStream",
        "tls": "TlsStream",
    }

    def __getattr__(name):
        for module, names in _PUBLIC.items():
            if name in names.split():
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
