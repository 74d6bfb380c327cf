"""The host's files and values that no sandbox or build may see."""

import math
import os
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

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


def values_in(path: Path, redactor: Redactor, most_bytes: float = math.inf) -> list[str]:
    """The names of the secrets whose real values a file holds."""
    with suppress(OSError):
        if (
            redactor.has_values
            and stat.S_ISREG((status := path.lstat()).st_mode)
            and status.st_size <= most_bytes
        ):
            with path.open("rb") as file:
                return redactor.secrets_in(iter(partial(file.read, CHUNK_BYTES), b""))
    return []


def kept_from_builds(
    plans: Sequence[tuple[Plan, Redactor]], warn: Callable[[str], None]
) -> Callable[[Path], bool]:
    """Says of each file whether it stays out of a Dockerfile's context."""
    closed = [real(path) for plan, _ in plans for path in (*own_files(plan), *source_files(plan.policy))]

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
