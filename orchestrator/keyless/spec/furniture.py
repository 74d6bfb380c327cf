"""The user, files and variables that make any image ready to be a sandbox."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

UID = 10001
HOME = "/home/sandbox"
HOSTNAME = "sandbox"
GIT_CONFIG = "/etc/keyless/gitconfig"


@dataclass(frozen=True)
class User:
    uid: int = UID
    gid: int = UID

    def __str__(self) -> str:
        return f"{self.uid}:{self.gid}"


ROOT = User(0, 0)


@dataclass(frozen=True)
class Furniture:
    user: User
    env: Mapping[str, str]
    folders: Sequence[str]  # made, and given to the user
    system_files: Mapping[str, bytes]
