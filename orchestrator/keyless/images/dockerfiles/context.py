"""The files beside a Dockerfile that its build may have. It blocks."""

import hashlib
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from keyless.backends.seam import ImageStore
from keyless.spec.errors import BuildError


class Context:
    def __init__(
        self, dockerfile: Path, folder: Path | None, store: ImageStore, is_private: Callable[[Path], bool]
    ) -> None:
        self._folder = folder or dockerfile.absolute().parent
        if is_private(dockerfile.resolve()):
            raise BuildError(f"{dockerfile} holds a real value, or is private to keyless, so it is not built")
        ignores = [dockerfile.with_name(f"{dockerfile.name}.dockerignore"), self._folder / ".dockerignore"]
        lines = next(
            (each.read_text("utf-8-sig", "replace") for each in ignores if each.is_file()), ""
        ).splitlines()
        kept = store.context_of(
            self._folder, [line.strip() for line in lines if line.strip() and line[0] != "#"]
        )
        self._names = [name for name in kept if not is_private(self._folder / name)]
        self.digest = self._digest()

    def pack(self, file: IO[bytes]) -> None:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name in self._names:
                archive.add(self._folder / name, name, recursive=False, filter=_as_roots)
                archive.inodes.clear()  # type: ignore[attr-defined]

    def _digest(self) -> str:
        digest = hashlib.sha256()
        for name in self._names:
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


def _as_roots(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)
