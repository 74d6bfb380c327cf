"""Reads a Dockerfile and its folder, and has the engine build them."""

import hashlib
import io
import re
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import trio

from keyless.backends.seam import Build, ImageStore
from keyless.images import hostnet
from keyless.spec.errors import BuildError

BASE_ARGUMENT = "KEYLESS_BASE"

_REWRITTEN = ".keyless.Dockerfile"
_FROM = re.compile(r"(\s*FROM\s+(?:--\S+\s+)*)(\S+)(?:\s+AS\s+(\S+))?", re.IGNORECASE)
_SHELL_RUN = re.compile(r"\s*RUN\s+(?!\[\s*\"|--|<<|\s)", re.IGNORECASE)
_ARGUMENT = re.compile(r"""\s*ARG\s+(\w+)=["']?([^\s"']*)""", re.IGNORECASE)


@dataclass
class Dockerfile:
    """Reading it blocks."""

    store: ImageStore
    path: Path
    is_private: Callable[[Path], bool]

    def __post_init__(self) -> None:
        self._folder = self.path.absolute().parent
        self._instructions = list(_instructions(_read(self.path)))
        if not any(map(_FROM.match, self._instructions)):
            raise BuildError(f"{self.path} has no FROM line, so it is not a Dockerfile")
        if self.is_private(self.path.resolve()):
            raise BuildError(f"{self.path} holds a real value, or is private to keyless, so it is not built")
        ignores = [self.path.with_name(f"{self.path.name}.dockerignore"), self._folder / ".dockerignore"]
        lines = next((_read(each) for each in ignores if each.exists()), "").splitlines()
        patterns = [line.strip() for line in lines if line.strip() and not line.startswith("#")]
        kept = self.store.context_of(self.path, patterns)
        self._files = [name for name in kept if not self.is_private(self._folder / name)]
        self.digest = self._digest()

    @property
    def wants_default(self) -> bool:
        return any(BASE_ARGUMENT in instruction for instruction in self._instructions)

    def bases(self) -> dict[int, str]:
        """The images that it starts from, by the position of their instruction."""
        arguments: dict[str, str] = {}
        stages, found = {"scratch"}, {}
        for position, instruction in enumerate(self._instructions):
            if (
                (match := _ARGUMENT.match(instruction))
                and match[1] != BASE_ARGUMENT
                and stages == {"scratch"}
            ):
                arguments[match[1]] = match[2]
            elif match := _FROM.match(instruction):
                image = re.sub(r"\$\{(\w+)\}|\$(\w+)", lambda m: arguments.get(m[1] or m[2], "$"), match[2])
                if "$" not in image and image.lower() not in stages:
                    found[position] = image
                stages.add((match[3] or "").lower())
        return found

    async def build(self, build: Build, pins: Mapping[int, str], *, fresh: bool) -> None:
        with tempfile.TemporaryFile() as context:
            await trio.to_thread.run_sync(self._pack, context, pins)
            await self.store.build(build, context, _REWRITTEN, fresh=fresh)

    def _digest(self) -> str:
        digest = hashlib.sha256("".join(self._instructions).encode())
        for name in self._files:
            path = self._folder / name
            try:
                digest.update(
                    repr((name, path.lstat().st_mode, path.is_symlink() and path.readlink())).encode()
                )
                if path.is_file() and not path.is_symlink():
                    with path.open("rb") as file:
                        digest.update(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise BuildError(f"cannot read {path}: {error.strerror}. Add it to .dockerignore") from None
        return digest.hexdigest()

    def _pack(self, file: IO[bytes], pins: Mapping[int, str]) -> None:
        lines = []
        for position, instruction in enumerate(self._instructions):
            if position in pins and (match := _FROM.match(instruction)):
                instruction = match[1] + pins[position] + instruction[match.end(2) :]
            elif match := _SHELL_RUN.match(instruction):
                instruction = match[0] + hostnet.RUN_PREFIX + instruction[match.end() :]
            lines.append(instruction)
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name in self._files:
                if name != ".dockerignore":
                    archive.add(self._folder / name, name, recursive=False)
            # The engine drops from the context what this file names, once it has read the two.
            for name, text in (
                (_REWRITTEN, "".join(lines)),
                (".dockerignore", f"{_REWRITTEN}\n.dockerignore\n"),
            ):
                entry = tarfile.TarInfo(name)
                entry.size = len(content := text.encode())
                archive.addfile(entry, io.BytesIO(content))
        file.seek(0)


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BuildError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def _instructions(text: str) -> Iterator[str]:
    """Each with its continuation lines. Nothing is dropped, so line numbers stay true."""
    pending = ""
    for line in text.splitlines(keepends=True):
        is_filler = not line.strip() or line.lstrip().startswith("#")
        goes_on = bool(pending) if is_filler else line.rstrip().endswith("\\")
        pending += line
        if not goes_on:
            yield pending
            pending = ""
    yield pending
