"""A repository in a sandbox. Its git is the sandbox's, so nothing that it prints is trusted."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from keyless.guest.container import Container
from keyless.guest.process import GuestProcess
from keyless.spec.command import Capture, Command, Sink
from keyless.workspaces.git.side import FLAGS, SCRATCH_INDEX, UNWATCHED, VARIABLES, Side

_SECONDS = 3600
_INDEX_BYTES = 512 * 1024**2
_PATH = "/usr/bin:/bin:/usr/local/bin:/opt/homebrew/bin"  # and none that the sandbox's user can write to


@dataclass
class Inside(Side):
    container: Container
    git_dir: str

    def __str__(self) -> str:
        return f"the sandbox's {self.git_dir}"

    async def run(
        self, words: Iterable[str], stdin: AsyncIterable[bytes], stdout: Sink, env: Mapping[str, str]
    ) -> str | None:
        argv = ["git", f"--git-dir={self.container.guest.locate(self.git_dir)}", *FLAGS, *words]
        env, complaint = (
            {**VARIABLES, "PATH": _PATH, "HOME": "/nonexistent", **env},
            Capture(1000, keep_end=True),
        )
        process = GuestProcess(self.container, Command(argv, None, "/", env, _SECONDS))
        return complaint.text if (await process.run(stdin, stdout, complaint)).code else None

    async def files(self) -> dict[str, str]:
        listing = await self.container.guest.list_tree(self.git_dir, pruned_names=UNWATCHED)
        return {name: stamp for name, stamp in listing.items() if name and not name.startswith(SCRATCH_INDEX)}

    async def read(self, name: str) -> bytes:
        """Nothing, if there is no such file."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return await self.container.guest.read(f"{self.git_dir}/{name}", _INDEX_BYTES)
        return b""

    async def give_back(self) -> None:
        """What a reader's git wrote would be closed to the next sandbox."""
        if self.container.is_reader:
            argv = ["chown", "-hR", "--from=0", f"--reference={self.git_dir}", self.git_dir]
            await GuestProcess(self.container, Command(argv, env={"PATH": _PATH})).run(
                None, Capture(0), Capture(0)
            )

    @asynccontextmanager
    async def index_copy(self) -> AsyncIterator[str]:
        guest, content = self.container.guest, await self.read("index")
        path = f"{self.git_dir}/{SCRATCH_INDEX}"
        await guest.remove(f"{path}.lock")  # left by a sandbox that was killed
        await guest.write(path, content) if content else await guest.remove(path)
        yield guest.locate(path)
