"""Runs the commands of one image's build. What they need for the gateway is lent in memory, so no image keeps it."""

import re
import shlex
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from keyless.backends.buildlog import BuildLog
from keyless.backends.seam import Image, ImageStore, Workbench
from keyless.images.dockerfiles import trees
from keyless.images.dockerfiles.copying import Copy
from keyless.images.network import Network
from keyless.spec.command import Command
from keyless.spec.errors import BuildError
from keyless.spec.recipe import BuildStep
from keyless_certs.trust import BUNDLE_VARIABLES, java_store
from keyless_gateway import read_rows
from keyless_policies.reasons import Reason

LENT = "/dev/shm"

_CA = f"{LENT}/ca.pem"
_SETTINGS = {
    f"{LENT}/apt.conf": f'Acquire::https::CAInfo "{_CA}"; Acquire::Retries "2";\n'.encode(),
    f"{LENT}/wgetrc": f"ca_certificate = {_CA}\n".encode(),
}
_TRUST = {
    **dict.fromkeys((*BUNDLE_VARIABLES, "NODE_EXTRA_CA_CERTS", "CARGO_HTTP_CAINFO", "CONDA_SSL_VERIFY"), _CA),
    "APT_CONFIG": f"{LENT}/apt.conf",
    "WGETRC": f"{LENT}/wgetrc",
    "NPM_CONFIG_AUDIT": "false",
}
_HAD_NO_OOM = (
    "! grep -qs '^oom_kill [1-9]' /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control"
)


@dataclass
class Build:
    store: ImageStore
    reference: str
    labels: Mapping[str, str]
    memory: int
    log: BuildLog
    connect: Callable[..., Awaitable[Network]]  # called once, if a step needs it
    _network: Network | None = None

    @asynccontextmanager
    async def workbench(
        self, image: Image, volumes: Mapping[str, str] = {}, *, is_online: bool
    ) -> AsyncIterator[Workbench]:
        if is_online and not self._network:
            self._network = await self.connect()
        network = self._network.name if self._network and is_online else ""
        async with self.store.workbench(image, network, self.memory, volumes) as bench:
            yield bench

    async def run(
        self,
        bench: Workbench,
        title: str,
        command: Command,
        files: Mapping[str, bytes] = {},
        before: str = "",
        after: str = "",
    ) -> None:
        """The scripts `before` and `after` run as root."""

        async def as_root(script: str) -> int:
            return await bench.run(Command(["/bin/sh", "-ec", script]), self.log) if script else 0

        if network := self._network:
            pem = network.authority_pem
            files = {**files, **_SETTINGS, _CA: pem, f"{LENT}/ca.p12": java_store(pem)}
            java = (
                f"{command.env.get('JAVA_TOOL_OPTIONS', '')} -Djavax.net.ssl.trustStore={LENT}/ca.p12".strip()
            )
            command = replace(
                command, env={**network.variables, **command.env, **_TRUST, "JAVA_TOOL_OPTIONS": java}
            )
        lending = "".join(
            f"printf '{_escaped(content)}' >{shlex.quote(path)}\n" for path, content in files.items()
        )
        if (
            code := await as_root(lending + before)
            or await bench.run(command, self.log)
            or await as_root(after)
        ):
            failure = self.log.failure(title, code, oom=await as_root(_HAD_NO_OOM) == 1)
            raise BuildError(f"{failure}{self._refusals()}")

    def _refusals(self) -> str:
        rows = read_rows(self._network.log) if self._network else ()
        refused = {f"{row['host']} ({row['reason']})": None for row in rows if row["verdict"] == "deny"}
        if not (self._network and refused):
            return ""
        said = (
            f"\nThe gateway refused {', '.join(list(refused)[:5])}: see `keyless log {self._network.run_id}`"
        )
        advice = ". A build reaches a private host only if the policy's `upstream.connect_to` names it"
        return said + advice * (Reason.PRIVATE_ADDRESS in said)


async def run_step(build: Build, step: BuildStep, parent: Image, lender: Image) -> None:
    """`lender` has the step's borrowed folder."""
    async with build.workbench(
        replace(parent, labels={**parent.labels, **build.labels}), is_online=step.is_online
    ) as bench:
        for folder, files in step.files.items():
            await Copy([trees.of_text(*each) for each in files.items()], f"{folder}/").apply(bench)
        if step.borrowed:
            with tempfile.TemporaryFile() as file:
                async with build.store.workbench(lender) as source:
                    await source.get(step.borrowed, file)
                await bench.put(file, step.borrowed.rpartition("/")[0])
        await build.run(
            bench,
            step.title,
            Command(["/bin/sh", "-ec", step.script], env={"DEBIAN_FRONTEND": "noninteractive"}),
        )
        await bench.commit(build.reference)


def _escaped(content: bytes) -> str:
    """For printf, which even the smallest image's shell has."""
    return re.sub(rb"[^\w\n +/=.,]", lambda found: b"\\%03o" % found[0][0], content).decode()
