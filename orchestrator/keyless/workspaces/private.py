"""The host's files and values that no sandbox or build may see."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import trio

from keyless.spec.command import CHUNK_BYTES
from keyless.spec.errors import UsageError
from keyless.spec.plan import Plan
from keyless.spec.settings import config_file
from keyless_gateway import Redactor
from keyless_policies.model import DotenvSource, FileSource, Policy


def own_files(plan: Plan) -> dict[Path, str]:
    """Each with what it is, and how to move it."""
    return {
        plan.settings.state_dir: "keyless's state folder. Move that with KEYLESS_STATE_DIR",
        config_file(): "the place of keyless's settings. Move that with XDG_CONFIG_HOME",
        **({plan.audit.absolute(): "the audit log. Move that with --audit"} if plan.audit else {}),
    }


def source_files(policy: Policy) -> dict[Path, str]:
    """Each with its secret's name."""
    return {
        secret.source.path: name
        for name, secret in policy.secrets.items()
        if isinstance(secret.source, FileSource | DotenvSource)
    }


def closed_files(plan: Plan, policy: Policy) -> list[Path]:
    return [real(path) for path in (*own_files(plan), *source_files(policy))]


def open_file(path: str | Path) -> IO[bytes]:
    """A sandbox that shares the folder could have put a link or a pipe there since we looked."""
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK))


def values_in(path: str | Path, redactor: Redactor) -> list[str]:
    """The names of the secrets whose real values a file, or a link's own text, holds."""
    with suppress(OSError):
        mode = os.lstat(path).st_mode if redactor.has_values else 0
        if stat.S_ISLNK(mode):
            return redactor.secrets_in([os.readlink(os.fsencode(path))])  # noqa: PTH115
        if stat.S_ISREG(mode):
            with open_file(path) as file:
                return redactor.secrets_in(_chunks_of(file))
    return []


def _chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    while data := file.read(CHUNK_BYTES):
        yield data
        if len(data) == CHUNK_BYTES:
            with suppress(RuntimeError):  # outside a worker thread
                trio.from_thread.check_cancelled()


def kept_from_builds(
    plans: Sequence[tuple[Plan, Redactor]], warn: Callable[[str], None]
) -> Callable[[Path], bool]:
    """Says of each file whether it stays out of a Dockerfile's context."""
    closed = [path for plan, _ in plans for path in closed_files(plan, plan.policy)]

    def is_private(path: Path) -> bool:
        if any(real(path).is_relative_to(each) for each in closed):
            return True
        for name in (name for _, redactor in plans for name in values_in(path, redactor)):
            warn(f"{path} is left out of the build, as it holds the real value of {name}")
            return True
        return False

    return is_private


def refuse_real_values(
    redactor: Redactor, argv: Iterable[str], env: Mapping[str, str], whose: str = "the"
) -> None:
    places = [("the command", word) for word in argv]
    places += [(f"{whose} variable {name}", f"{name}={value}") for name, value in env.items()]
    for place, text in places if redactor.has_values else ():
        for name in redactor.secrets_in([text.encode(errors="surrogateescape")]):
            raise UsageError(
                f"{place} holds the real value of {name}, which must not enter the sandbox. "
                f"Use the sandbox's own ${name}, in single quotes so that your shell leaves it alone"
            )


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))
