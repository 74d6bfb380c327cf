"""Throwaway containers that act on a sandbox's files from outside it, with capabilities of their own."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing

from keyless.backends import names
from keyless.backends.docker import seccomp
from keyless.backends.docker.attach import Attachment
from keyless.backends.docker.engine import ROLE_LABEL, Engine
from keyless.backends.seam import Storage
from keyless.guest import runtime
from keyless.spec.errors import EngineError
from keyless.spec.furniture import HOME

type Mounts = Sequence[Mapping[str, object]]

ATTACHED = {"OpenStdin": True, "StdinOnce": True, "AttachStdin": True}

_OUTPUT_BYTES = 64 * 1024
# The rename is atomic, so no one ever sees half a runtime, however many fill the volume at once.
_FILL = f"""copy=$(mktemp -d -p /volume) && cp -a {runtime.FOLDER}/. "$copy" &&
    {{ mv -T "$copy" /volume/runtime || {{ rm -r "$copy" && [ -d /volume/runtime ]; }}; }}"""
# A file that was copied from an image is older than its copy, and one that was written here is not.
_RENEW_HOME = rf"""cd /kept && find . ! -type d -printf '%C@ %T@ %p\n' |
    awk '$1 - $2 < 0.1 {{ sub(/^[^ ]+ [^ ]+ /, ""); print }}' |
    tar -C {HOME} -cf - --no-wildcards --anchored -X /dev/stdin . | tar -xpf - --no-overwrite-dir"""


def mounts_of(storage: Storage) -> list[Mapping[str, object]]:
    volumes = [
        {"Type": "volume", "Source": name, "Target": target} for target, name in storage.volumes.items()
    ]
    binds = [
        {
            "Type": "bind",
            "Source": str(mount.source),
            "Target": mount.target,
            "ReadOnly": mount.read_only,
            # A read-only mount would leave the mounts below it writable.
            "BindOptions": {"NonRecursive": True} if mount.read_only else {},
        }
        for mount in storage.mounts
    ]
    return [*volumes, *binds, *({"Type": "tmpfs", "Target": target} for target in storage.tmpfs)]


@asynccontextmanager
async def started(
    engine: Engine,
    image: str,
    argv: Sequence[str],
    capabilities: Sequence[str] = (),
    mounts: Mounts = (),
    beside: str | None = None,
) -> AsyncIterator[tuple[str, Attachment]]:
    """Its id and its streams. It shares the process namespace of `beside`."""
    config = {
        "Image": image,
        "Entrypoint": list(argv),
        "User": "0:0",
        **ATTACHED,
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
        with closing(await engine.attach(helper)) as stream:
            await engine.call(engine.api.start, helper)
            yield helper, stream


async def output_of(
    engine: Engine,
    image: str,
    argv: Sequence[str],
    capabilities: Sequence[str] = (),
    mounts: Mounts = (),
    beside: str | None = None,
) -> bytes | None:
    """The end of it, or None if it fails."""
    output = b""
    async with started(engine, image, argv, capabilities, mounts, beside) as (helper, stream):
        while data := await stream.receive():
            output = (output + data)[-_OUTPUT_BYTES:]
        return None if (await engine.call(engine.api.wait, helper))["StatusCode"] else output


async def give_to(
    engine: Engine, image: str, mount: Mapping[str, object], owner: str, since: float = 0, earlier: int = 0
) -> None:
    """Give what an earlier user has written in a mount to its owner. That also clears any set-user-id bit."""
    find = ["find", "/files", "-xdev", "-user", str(earlier), "-newerct", f"@{since:.0f}"]
    argv, capabilities = (
        [*find, "-execdir", "chown", "-h", owner, "{}", "+"],
        ["CHOWN", "DAC_OVERRIDE", "FOWNER"],
    )
    await output_of(engine, image, argv, capabilities, [{**mount, "Target": "/files"}])


async def renew_home(engine: Engine, image: str, volume: str) -> None:
    """Gives a lasting home what a new image has there, but keeps each file that was written in place."""
    mount = {"Type": "volume", "Source": volume, "Target": "/kept", "VolumeOptions": {"NoCopy": True}}
    await output_of(
        engine, image, ["/bin/sh", "-c", _RENEW_HOME], ["CHOWN", "DAC_OVERRIDE", "FOWNER"], [mount]
    )


async def guest_mount(engine: Engine, sidecar: str) -> Mapping[str, object]:
    """The guest's runtime, in a volume that is named for it. A second, empty one says that it is whole."""
    name, api, labels = names.guest_volume(sidecar), engine.api, {ROLE_LABEL: "guest"}
    if not (
        await engine.find(api.inspect_volume, f"{name}-whole") and await engine.find(api.inspect_volume, name)
    ):
        await engine.find(api.remove_volume, f"{name}-whole")
        await engine.ensure_volume(name, labels)
        volume = {"Type": "volume", "Source": name, "Target": "/volume"}
        if await output_of(engine, sidecar, ["sh", "-c", _FILL], mounts=[volume]) is None:
            raise EngineError(f"the guest could not be put in the volume {name}: is the engine's disk full?")
        await engine.ensure_volume(f"{name}-whole", labels)
    place = {"Source": name, "Target": runtime.VOLUME_FOLDER}
    return {"Type": "volume", **place, "ReadOnly": True, "VolumeOptions": {"NoCopy": True}}
