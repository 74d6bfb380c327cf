"""The user, files and variables that make any image ready to be a sandbox."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePosixPath

from keyless.engines import archives
from keyless.registries import NPM_CONFIG, Resolved
from keyless_certs import trust
from keyless_policies.model import Policy, Rule

UID = 10001
HOME = "/home/sandbox"

GIT_CONFIG = "/etc/keyless/gitconfig"
USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class User:
    uid: int = UID
    gid: int = UID

    def __str__(self) -> str:
        return f"{self.uid}:{self.gid}"


ROOT = User(0, 0)


NETWORK_VARIABLES = {**trust.VARIABLES, "GIT_CONFIG_SYSTEM": GIT_CONFIG}


def variables(image_env: Mapping[str, str]) -> dict[str, str]:
    return {
        **NETWORK_VARIABLES,
        "HOME": HOME,
        "PATH": f"{HOME}/.local/bin:{image_env.get('PATH', USUAL_PATH)}",
        "LANG": image_env.get("LANG", "C.UTF-8"),
        "NPM_CONFIG_PREFIX": f"{HOME}/.local",
        "PIP_BREAK_SYSTEM_PACKAGES": "1",
    }


@dataclass(frozen=True)
class Furniture:
    user: User
    env: Mapping[str, str]
    folders: Sequence[str]  # made, and given to the user
    system_files: Mapping[str, bytes]
    home_files: Mapping[str, bytes]  # by their path from the home folder

    def archive(self, more: Mapping[str, bytes]) -> bytes:
        parents = {
            f"{HOME}/{parent}" for path in self.home_files for parent in PurePosixPath(path).parents[:-1]
        }
        own = {f"{HOME}/{path}": content for path, content in self.home_files.items()}
        owned = {**dict.fromkeys([*self.folders, *sorted(parents)]), **own}
        return archives.pack({**self.system_files, **more}, owned, (self.user.uid, self.user.gid))


def accounts(user: User, passwd: bytes, group: bytes) -> dict[str, bytes]:
    """The image's two tables, with the user in them.

    A mount's owner joins the usual user's group, and so can use what was installed in the home folder.
    """
    users, groups = ([line.split(b":") for line in table.splitlines()] for table in (passwd, group))
    row = _row(users, user.uid, f"sandbox:x:{user.uid}:{user.gid}::{HOME}:/bin/sh")
    _row(groups, user.gid, f"sandbox:x:{user.gid}:")
    row[3:4] = [b"%d" % user.gid]
    if user.uid not in (ROOT.uid, UID):
        shared = _row(groups, UID, f"sandbox-home:x:{UID}:")
        shared[3:] = [b",".join(filter(None, [*shared[3:], row[0]]))]
    return {
        path: b"".join(b":".join(row) + b"\n" for row in rows)
        for path, rows in (("/etc/passwd", users), ("/etc/group", groups))
    }


def policy_files(resolved: Resolved) -> dict[str, bytes]:
    return {GIT_CONFIG: git_config(resolved.policy).encode(), NPM_CONFIG: resolved.npm_config.encode()}


def git_config(policy: Policy) -> str:
    """Git reads no token from the environment, so a helper offers each secret's placeholder to its hosts."""
    lines = [
        "[user]\n\tname = keyless sandbox\n\temail = sandbox@keyless.invalid",
        "[safe]\n\tdirectory = *",
        "[include]\n\tpath = /etc/gitconfig",
    ]
    offers = {
        (url, name): None
        for name, secret in policy.secrets.items()
        if secret.variables == (name,)
        for rule in secret.to
        for url in _urls(rule)
    }
    for url, name in sorted(offers, key=lambda offer: -offer[0].count("/")):
        helper = f'!f() {{ printf "username=x-access-token\\npassword=%s\\n" "${name}"; }}; f'
        lines.append(f"[credential {json.dumps(url)}]\n\thelper = {json.dumps(helper)}")
    return "\n".join(lines) + "\n"


def _urls(rule: Rule) -> list[str]:
    """The URL prefixes, as git matches them, of the repositories that a rule can cover."""
    pattern = rule.host
    if pattern.network and pattern.network.num_addresses > 1:
        return []
    host = pattern.name or pattern.text.rsplit(":", 1)[0]
    # In git, a star stands for one label.
    hosts = ["*." * depth + host for depth in (1, 2, 3)] if pattern.below else [host]
    ports = sorted((pattern.ports or {443}) - {80})
    folders = {_repository_prefix(path.text) for path in rule.paths or ()} or {""}
    return [
        f"https://{host}:{port}{folder}" for host in hosts for port in ports for folder in sorted(folders)
    ]


def _repository_prefix(pattern: str) -> str:
    fixed = takewhile(lambda part: part and "*" not in part and part != "info", pattern.split("/")[1:3])
    return "".join(f"/{part}" for part in fixed)


def _row(rows: list[list[bytes]], number: int, line: str) -> list[bytes]:
    """The one with that id. If there is none, the line is added, in place of any with its name."""
    for row in rows:
        if row[2:3] == [b"%d" % number]:
            return row
    added = line.encode().split(b":")
    rows[:] = [*(row for row in rows if row[0] != added[0]), added]
    return added
