"""What a backend does: start a guest on a network with only loopback, keep volumes, and keep images."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Protocol

from keyless.backends.buildlog import BuildLog
from keyless.guest.container import Container
from keyless.host.progress import Progress
from keyless.spec.furniture import Furniture
from keyless.spec.plan import Plan
from keyless.spec.recipe import BuildStep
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
    tags: Sequence[str] = ()
    size: int = 0
    created: int = 0


@dataclass(frozen=True)
class Storage:
    """What a container has beside its image."""

    mounts: Sequence[Mount] = ()
    volumes: Mapping[str, str] = field(default_factory=dict)  # by where each is mounted


@dataclass(frozen=True)
class Launch:
    run_id: str
    plan: Plan
    image: Image
    sidecar: str  # our own image, which holds the guest
    furniture: Furniture
    storage: Storage


@dataclass(frozen=True)
class Build:
    reference: str
    labels: Mapping[str, str]
    variables: Mapping[str, str]  # none stays in the image
    needs_loopback: bool  # the host's
    memory: int
    log: BuildLog


class ImageStore(Protocol):
    async def find(self, name: str) -> Image | None: ...

    async def all(self) -> list[Image]: ...

    async def in_use(self) -> set[str]:
        """Their ids."""

    async def tag(self, image: str, name: str) -> None: ...

    async def remove(self, name: str) -> bool: ...

    async def pull(self, reference: str, progress: Progress) -> str: ...

    async def load(self, archive: IO[bytes], name: str) -> None: ...

    async def has_moved(self, reference: str, used: str, *, may_pull: bool) -> str | None:
        """Where the tag now means another image than this one: "here" or "in its registry"."""

    async def run_step(
        self, build: Build, step: BuildStep, parent: str, lender: str | None, lent: Mapping[str, bytes]
    ) -> None:
        """`lender` has the step's borrowed folder. The `lent` files are there only while it runs."""

    async def build(self, build: Build, context: IO[bytes], dockerfile: str, *, fresh: bool) -> None: ...

    def context_of(self, dockerfile: Path, ignored: list[str]) -> list[str]:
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

    async def remove_volume(self, name: str) -> None: ...

    def reading(self, storage: Storage, sidecar: str) -> AbstractAsyncContextManager[Container]:
        """One that can read all of it, with no network and none of a sandbox's programs."""

    async def remove_sandbox(self, run_id: str) -> None:
        """If its owner has left it behind."""

    async def remove_orphans(self) -> list[str]:
        """The names of the containers whose owners had died."""

    def describe(self) -> tuple[str, int]:
        """What it is, and its machine's memory."""
