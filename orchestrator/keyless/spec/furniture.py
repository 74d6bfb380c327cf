"""The user, files and variables that make any image ready to be a sandbox."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

UID = 10001
HOME = "/home/sandbox"
HOSTNAME = "sandbox"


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
    home_files: Mapping[str, bytes]  # by their path from the home folder

    def owned(self) -> dict[str, bytes | None]:
        """The user's folders, as None, and then files."""
        parents = {f"{HOME}/{each}" for path in self.home_files for each in PurePosixPath(path).parents[:-1]}
        files = {f"{HOME}/{path}": content for path, content in self.home_files.items()}
        return {**dict.fromkeys([*self.folders, *sorted(parents)]), **files}
