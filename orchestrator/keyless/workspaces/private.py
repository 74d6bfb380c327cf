"""The host's files that no sandbox may see."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from keyless.sandbox.plan import Plan
from keyless.settings import config_file
from keyless_gateway.secrets.vault import Vault
from keyless_policies.model import DotenvSource, FileSource, Policy

_SEARCHED_FILE_BYTES = 1024**2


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


def values_in(path: Path, vault: Vault) -> list[str]:
    """The names of the secrets whose real values a small file holds."""
    with suppress(OSError):
        if vault.redactor.needles and stat.S_ISREG((status := path.lstat()).st_mode):
            return vault.found_in(path.read_bytes()) if status.st_size <= _SEARCHED_FILE_BYTES else []
    return []


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))
