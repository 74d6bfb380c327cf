"""Throwaway containers that act on a sandbox from outside it, with limits and capabilities of their own."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

from keyless.engines import seccomp
from keyless.engines.attach import STDOUT
from keyless.engines.engine import Engine

_OUTPUT_BYTES = 64 * 1024


@dataclass(frozen=True)
class Helper:
    engine: Engine
    image: str

    async def run(
        self,
        argv: Sequence[str],
        capabilities: Sequence[str],
        *,
        beside: str | None = None,
        mounts: Sequence[Mapping[str, object]] = (),
    ) -> tuple[int, bytes]:
        """The exit code and the end of the output. It shares the process namespace of `beside`."""
        engine, output = self.engine, b""
        config = {
            "Image": self.image,
            "Entrypoint": list(argv),
            "User": "0:0",
            "HostConfig": {
                "NetworkMode": "none",
                **({"PidMode": f"container:{beside}"} if beside else {}),
                "CapDrop": ["ALL"],
                "CapAdd": list(capabilities),
                "SecurityOpt": [*seccomp.security_options(), "label=disable"],
                "ReadonlyRootfs": True,
                "IpcMode": "none",
                "Mounts": list(mounts),
            },
        }
        async with engine.container("helper", config) as helper:
            with closing(await engine.attach(helper, stdin=False)) as streams:
                await engine.call(engine.api.start, helper)
                while frame := await streams.receive():
                    output = (output + frame[1])[-_OUTPUT_BYTES:] if frame[0] == STDOUT else output
            return (await engine.call(engine.api.wait, helper))["StatusCode"], output

    async def hand_over(self, mount: Mapping[str, object], owner: str, since: float = 0) -> None:
        """Give what root has written in a mount to its owner. That also clears any set-user-id bit."""
        find = ["find", "/files", "-xdev", "-user", "0", "-newerct", f"@{since:.0f}"]
        await self.run(
            [*find, "-execdir", "chown", "-h", owner, "{}", "+"],
            ["CHOWN", "DAC_OVERRIDE", "FOWNER"],
            mounts=[{**mount, "Target": "/files"}],
        )
