"""A sandbox's running container, as its commands need it."""

import inspect
from contextlib import suppress
from dataclasses import dataclass

from keyless.engines import seccomp
from keyless.engines.engine import Engine
from keyless.errors import EngineError, SandboxLost
from keyless.sandbox import signal_program
from keyless.sandbox.keeper import Keeper

# Linux's numbers, whatever the host is.
_SIGNALS = {
    "SIGHUP": 1,
    "SIGINT": 2,
    "SIGQUIT": 3,
    "SIGUSR1": 10,
    "SIGUSR2": 12,
    "SIGPIPE": 13,
    "SIGTERM": 15,
}
_SIGNAL_SECONDS = 20


@dataclass(frozen=True)
class Container:
    engine: Engine
    id: str
    keeper: Keeper
    helper_image: str

    def check_alive(self) -> None:
        if self.keeper.gone.is_set():
            raise SandboxLost("the sandbox's container is gone: it was stopped or removed, or its engine was")

    async def signal(self, leader: int, name: str) -> None:
        await self._run_helper(leader, str(_SIGNALS[name]))

    async def end(self, leader: int) -> None:
        """End a command and all that it started. If that cannot be done, the whole sandbox goes."""
        if not await self._run_helper(leader, "end"):
            await self.engine.remove(self.id)

    async def _run_helper(self, leader: int, action: str) -> bool:
        engine = self.engine
        config = {
            "Image": self.helper_image,
            "Entrypoint": [
                "python3",
                "-I",
                "-S",
                "-c",
                inspect.getsource(signal_program),
                str(leader),
                action,
            ],
            "User": "0:0",
            "HostConfig": {
                "NetworkMode": "none",
                "PidMode": f"container:{self.id}",
                "CapDrop": ["ALL"],
                "CapAdd": ["KILL"],
                "SecurityOpt": seccomp.security_options(),
                "ReadonlyRootfs": True,
                "IpcMode": "none",
            },
        }
        with suppress(EngineError):
            async with engine.container("signal", config) as helper:
                await engine.call(engine.api.start, helper)
                return bool(
                    (await engine.call(engine.api.wait, helper, timeout=_SIGNAL_SECONDS))["StatusCode"] == 0
                )
        return False
