"""Copies between the host and one sandbox, with the paths that `cp -r` takes."""

import posixpath
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from keyless.errors import EngineError, WorkspaceError
from keyless.sandbox.backend import Machine
from keyless.sandbox.files import Files
from keyless.sandbox.furnishing import User
from keyless.sandbox.plan import Plan
from keyless.workspaces import acceptance, private
from keyless.workspaces.packing import Packer
from keyless.workspaces.unpacking import Unpacker
from keyless_gateway.session import Session

_FOLDER_OR_PARENT = 'if [ -d "$1" ]; then echo folder; else mkdir -p "${1%/*}/"; fi'
_MUST_EXIST = 'ls -dL "$1" >/dev/null && if [ -d "$1" ]; then cd "$1" && pwd -P; else readlink -f "$1"; fi'


class Copier:
    def __init__(self, plan: Plan, session: Session, machine: Machine, files: Files, user: User) -> None:
        self._plan = plan
        self._session = session
        self._machine = machine
        self._files = files
        self._user = user
        self._closed = [private.real(path) for path in private.own_files(plan)]
        self._sent: dict[Path, str] = {}
        self._sent_bytes = 0
        self._started_ns = time.time_ns()

    async def copy_in(self, source: str, destination: str) -> None:
        top = private.real(Path(source))
        if not top.exists():
            raise WorkspaceError(f"cannot copy {source}: there is no such file or folder")
        if any(top.is_relative_to(closed) for closed in self._closed):
            raise WorkspaceError(f"cannot copy {source}: it is part of keyless's own state, settings or log")
        if _means_content(source):
            destination += "/"
        if await self._files.run(_FOLDER_OR_PARENT, destination) or destination.endswith("/"):
            folder, name = destination, "" if _means_content(source) else Path(source).name
        else:
            folder, name = posixpath.split(destination)
        packer = Packer(self._session.vault, self._user, self._closed, self._sources(), sent=self._sent)
        with self._lost_told():
            await self._machine.put_archive(folder, packer.pack(top, name))
        self._sent_bytes += packer.total

    async def copy_out(self, source: str, destination: str) -> list[str]:
        settings, machine, target = self._plan.settings, self._machine, private.real(Path(destination))
        is_last = settings.copy_out and target == private.real(settings.copy_out) and _means_content(source)
        # The last copy runs no command, as the sandbox may have no process to spare.
        place = (
            source[:-2]
            if is_last
            else (await self._files.run(_MUST_EXIST, source)).decode(errors="replace")[:-1]
        )
        folder, name = target, None if _means_content(source) else posixpath.basename(source.rstrip("/"))
        if name and not (target.is_dir() or destination.endswith("/")):
            folder, name = target.parent, target.name
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise WorkspaceError(f"cannot create {folder}: {error.strerror}") from None
        unpacker = Unpacker(
            folder,
            machine.disk_budget + self._sent_bytes if machine.disk_budget else sys.maxsize,
            self._session.vault.redactor,
            self._closed,
            self._sources(),
            self._sent if is_last else {},
            self._started_ns if is_last else None,
            lambda path: acceptance.expose(settings, [path]),
        )
        with self._lost_told():
            await machine.get_archive(place, partial(unpacker.unpack, name=name))
        return unpacker.notes

    def _sources(self) -> list[Path]:
        return [private.real(path) for path in private.source_files(self._session.judge.policy)]

    @contextmanager
    def _lost_told(self) -> Iterator[None]:
        try:
            yield
        except EngineError:
            self._machine.check_alive()
            raise


def _means_content(path: str) -> bool:
    return posixpath.basename(path.rstrip("/")) in (".", "..", "")
