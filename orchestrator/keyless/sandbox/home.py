"""The files in a sandbox's home folder: the agent's, the user's own for it, and those of trust."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

import trio

from keyless.agents import documents
from keyless.agents.personal import personal_files
from keyless.guest.client import Guest
from keyless.spec.errors import FileError
from keyless.spec.furniture import HOME
from keyless.spec.plan import Plan
from keyless.spec.templates import fill
from keyless.workspaces import masks, private
from keyless.workspaces.masks import Masker
from keyless_gateway import SessionHandle

_WRITTEN = f"{HOME}/.keyless-files.json"
_MOST_BYTES = 32 * 1024**2


async def agent_files(plan: Plan, session: SessionHandle, warn: Callable[[str], None]) -> dict[str, bytes]:
    if not (agent := plan.agent):
        return {}
    known, closed = (
        {**plan.settings.env, **session.variables},
        [*map(private.real, private.source_files(plan.policy))],
    )

    def is_private(path: Path) -> bool:
        return private.real(path) in closed or any(
            masks.is_credential_file(str(each)) for each in (path, private.real(path))
        )

    def read() -> dict[str, bytes]:
        assert agent
        found = personal_files(agent, Path(plan.host_variables.get("HOME") or Path.home()), is_private, warn)
        masker = Masker(list(session.placeholders.values()))
        clean = {name: session.redactor.content(content) for name, content in found.items()}
        return {name: masker.mask_keys(content) for name, content in clean.items()}

    files = await trio.to_thread.run_sync(read) if plan.settings.personal else {}
    for path, template in agent.files.items():
        text = fill(template, known)
        files[path] = (
            documents.overlaid(path, files.get(path, b"").decode(errors="replace"), text) or text
        ).encode()
    return files


async def furnish_home(
    guest: Guest, files: Mapping[str, bytes], warn: Callable[[str], None], *, lasts: bool
) -> None:
    """In a home that lasts, only what is new to it is written, and what the sandbox made of a file is kept."""
    written = (
        documents.read(_WRITTEN, (await _read(guest, _WRITTEN) or b"").decode(errors="replace"))
        if lasts
        else None
    ) or {}
    digests = {name: _digest(content) for name, content in files.items()}
    try:
        for name, content in files.items():
            there = await _read(guest, path := f"{HOME}/{name}")
            if there is not None and written.get(name) == digests[name]:
                continue
            if there and _digest(there) not in (digests[name], written.get(name)):
                if merged := documents.overlaid(
                    name, there.decode(errors="replace"), content.decode(errors="replace")
                ):
                    content = merged.encode()
                elif lasts:
                    warn(
                        f"{path} changed on both sides. The sandbox's is kept as {await _set_aside(guest, path, there)}"
                    )
            await guest.write(path, content, is_program=content.startswith(b"#!"))
        for name in written.keys() - files.keys():
            if (there := await _read(guest, f"{HOME}/{name}")) is not None and _digest(there) == written[
                name
            ]:
                await guest.remove(f"{HOME}/{name}")
        if lasts and digests != written:
            await guest.write(_WRITTEN, json.dumps(digests).encode())
    except FileError as error:
        warn(f"{error.filename} could not be set up: {error.strerror}")


async def _set_aside(guest: Guest, path: str, content: bytes) -> str:
    folder, _, name = path.rpartition("/")
    taken = await guest.names(folder)
    names = (f"{name}.from-sandbox" + f".{number}" * (number > 1) for number in count(1))
    await guest.write(f"{folder}/{(free := next(each for each in names if each not in taken))}", content)
    return free


async def _read(guest: Guest, path: str) -> bytes | None:
    with suppress(FileError):
        return await guest.read(path, _MOST_BYTES)
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
