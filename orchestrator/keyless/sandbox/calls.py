"""What can be done with a sandbox, whether this process owns it, another does, or it is a fake."""

from collections.abc import Mapping
from typing import Any, Protocol

from keyless.spec.command import Command, Process
from keyless_gateway import Row
from keyless_policies.model import Policy


class SandboxCalls(Protocol):
    def process(self, command: Command) -> Process: ...

    async def read_file(self, path: str, user: str | None, limit: int) -> bytes: ...

    async def write_file(self, path: str, content: bytes, user: str | None) -> None: ...

    async def list_dir(self, path: str, user: str | None) -> list[str]: ...

    async def copy_in(self, source: str, destination: str) -> None: ...

    async def copy_out(self, source: str, destination: str) -> list[str]:
        """Returns a note on each file that was left out or set aside."""

    async def set_policy(self, policy: Policy, phase: str | None) -> None: ...

    async def agent_command(
        self, prompt: str | None, choices: Mapping[str, Any]
    ) -> tuple[list[str], str]: ...

    async def publish(self, port: int, host_port: int | None) -> int: ...

    async def egress(self) -> list[Row]: ...
