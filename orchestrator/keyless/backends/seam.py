"""What a backend does: start a guest on a network with only loopback, keep volumes, and keep images."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Protocol

from keyless.backends.buildlog import BuildLog
from keyless.guest.container import Container
from keyless.host.progress import Progress
from keyless.spec.command import Command
from keyless.spec.furniture import Furniture
from keyless.spec.plan import Plan
from keyless.spec.service import Check
from keyless_gateway import SessionHandle
from keyless_policies.options import Mount

DEFAULT_DISK_BYTES = 20 * 1024**3


@dataclass(frozen=True)
class Image:
    name: str
    id: str
    env: Mapping[str, str] = field(default_factory=dict)
    user: str = ""
    workdir: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    entrypoint: Sequence[str] = ()
    cmd: Sequence[str] = ()
    has_triggers: bool = False  # ONBUILD
    volumes: Sequence[str] = ()
    tags: Sequence[str] = ()
    size: int = 0
    created: int = 0
    ports: Collection[int] = ()  # those that it exposes, for TCP
    check: Check | None = None


@dataclass(frozen=True)
class Storage:
    """What a container has beside its image."""

    mounts: Sequence[Mount] = ()
    volumes: Mapping[str, str] = field(default_factory=dict)  # by where each is mounted
    # Volumes that end with the sandbox. Its containers share those of one name.
    passing: Mapping[str, str] = field(default_factory=dict)
    tmpfs: Sequence[str] = ()


@dataclass(frozen=True)
class Launch:
    run_id: str
    plan: Plan
    image: Image
    sidecar: str  # our own image, which holds the guest
    furniture: Furniture
    storage: Storage
    user: str = ""  # as an image would name it, in place of the furniture's
    services: Mapping[str, "Launch"] = field(default_factory=dict)  # further containers on its network


class Workbench(Protocol):
    """A container that becomes an image."""

    async def run(self, command: Command, log: BuildLog) -> int:
        """It takes a /bin/sh. Nothing of the command's environment stays."""

    async def is_folder(self, path: str, *, by_a_link: bool = True) -> bool: ...

    async def read(self, path: str) -> bytes:
        """A small file, or nothing."""

    async def get(self, path: str, file: IO[bytes]) -> bool:
        """Writes its archive, if it exists."""

    async def put(self, archive: IO[bytes], folder: str = "/") -> None: ...

    async def commit(self, reference: str) -> str:
        """The new image's id."""


class ImageStore(Protocol):
    machine: str  # its architecture, as uname gives it

    async def find(self, name: str) -> Image | None: ...

    async def all(self) -> list[Image]: ...

    async def in_use(self) -> set[str]:
        """Their ids."""

    async def tag(self, image: str, name: str) -> None: ...

    async def remove(self, name: str) -> bool: ...

    async def pull(self, reference: str, progress: Progress) -> str:
        """Its id."""

    async def load(self, archive: IO[bytes], name: str) -> None: ...

    async def has_moved(self, reference: str, used: str, *, may_pull: bool, was_pulled: bool) -> str | None:
        """Where the tag now means another image than this one: "here" or "in its registry"."""

    def network(
        self, session: SessionHandle, image: str, *, is_sidecar: bool
    ) -> AbstractAsyncContextManager[tuple[str, dict[str, str]]]:
        """One whose only way out is the session: its name, and the variables that its commands need."""

    def workbench(
        self, image: Image, network: str = "", memory: int = 0, volumes: Mapping[str, str] = {}
    ) -> AbstractAsyncContextManager[Workbench]:
        """What it commits has this image's settings. A volume with no name is thrown away."""

    async def remove_caches(self) -> None: ...

    def context_of(self, folder: Path, ignored: list[str]) -> list[str]:
        """The paths that its .dockerignore leaves. It blocks."""


class Backend(Protocol):
    shows_inodes: bool  # a mount's are the host's own, with no virtual machine between

    @property
    def images(self) -> ImageStore: ...

    async def start(self, stack: AsyncExitStack, launch: Launch, session: SessionHandle) -> Container:
        """Its network's only way out is the session. All of it ends when the stack does."""

    async def output_of(self, image: str, script: str) -> bytes | None:
        """With no network. None if the script fails."""

    async def has_volume(self, name: str) -> bool:
        """It also removes the containers that use it, so hold its lock."""

    async def create_volume(self, name: str) -> None: ...

    async def remove_volume(self, name: str) -> None:
        """And those whose names start with it."""

    def reading(self, storage: Storage, sidecar: str) -> AbstractAsyncContextManager[Container]:
        """One that can read all of it, with no network and none of a sandbox's programs."""

    async def remove_sandbox(self, run_id: str) -> None:
        """If its owner has left it behind."""

    async def remove_orphans(self) -> list[str]:
        """The names of the containers whose owners had died."""

    def describe(self) -> tuple[str, int]:
        """What it is, and its machine's memory."""
