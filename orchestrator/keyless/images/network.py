"""A build's only way out: a gateway with no secrets, to public hosts and the user's own package registries."""

import os
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from keyless.backends.seam import ImageStore
from keyless.host import registries, runs
from keyless.host.registry_clients import client_variables
from keyless.spec.settings import Settings
from keyless_certs.trust import BUNDLE_VARIABLES
from keyless_gateway import open_session
from keyless_policies.model import Policy

PHASE = "build"

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


@dataclass(frozen=True)
class Network:
    name: str  # by which a workbench joins it
    run_id: str
    log: Path
    authority_pem: bytes
    variables: Mapping[str, str]


@dataclass(frozen=True)
class Way:
    """What a build's network is made from."""

    users: Policy  # only its `deny` and `upstream` count
    host_variables: Mapping[str, str]
    defaults: Iterable[str]  # the URLs that our own images' package clients use
    image: str  # the sidecar, or the base that it is about to be built from
    is_sidecar: bool


@asynccontextmanager
async def open_network(store: ImageStore, settings: Settings, way: Way, title: str) -> AsyncIterator[Network]:
    host, upstream = way.host_variables, way.users.upstream
    policy = Policy(
        "public",
        "a build",
        allow=tuple(registries.rules_for_builds(host, way.defaults)),
        deny=way.users.deny,
        upstream=replace(
            upstream, ca_pem="\n".join(filter(None, [upstream.ca_pem, *_roots_of_tools(host)])) or None
        ),
    )
    session = await open_session(
        policy, {}, host_variables=host, phase=PHASE, address_pool=settings.address_pool
    )
    run_id = runs.new_run_id()
    session.start_log(runs.recording(settings, run_id, None, run_id, {"command": [PHASE, title]}))
    with closing(session):
        async with store.network(session, way.image, is_sidecar=way.is_sidecar) as (name, variables):
            clients = client_variables("pip", host) | client_variables("npm", host)
            yield Network(name, run_id, session.log.path, session.authority_pem, {**clients, **variables})


def _roots_of_tools(host: Mapping[str, str]) -> list[str]:
    """A company's authority is often known only to the clients that were told of it."""
    found = []
    for path in {host.get(name) or os.devnull for name in (*BUNDLE_VARIABLES, "NODE_EXTRA_CA_CERTS")}:
        with suppress(OSError):
            found += _CERTIFICATE.findall(Path(path).read_text(errors="replace"))
    return list(dict.fromkeys(found))
