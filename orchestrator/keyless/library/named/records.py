"""What the state folder keeps about a named sandbox."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError, model_validator

from keyless.host.files import write_whole, writing
from keyless.spec.errors import WorkspaceError
from keyless.spec.settings import Settings

FORMAT = 1


class Record(BaseModel):
    format: int = FORMAT
    name: str  # for showing; the folder's name is what identifies it
    volume: str
    backend: str = "docker"
    started: bool = False
    root: bool = False
    placeholders: dict[str, str] = {}
    salt: str = ""
    uid: int | None = None  # of its last sandbox, and that one's image
    image: str = ""
    options: dict[str, Any] = {}  # as it was last started
    forgotten: list[str] = []  # those that could not be kept
    unnamed: bool = False  # a plain run's, which lasts only until it has been copied out

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        if isinstance(stored, dict) and stored.get("copy_out"):
            return {**stored, "options": {"copy_out": stored["copy_out"]}}
        return stored


@dataclass(frozen=True)
class Place:
    folder: Path

    @classmethod
    def of(cls, settings: Settings, name: str) -> "Place":
        """Any text is a safe name, and no two share a place, even where file names ignore case."""
        digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:24]
        readable = re.sub(r"[^a-z0-9]+", "-", name[:24].lower()).strip("-") or "id"
        return cls(settings.state_folder("sandboxes") / f"{readable}-{digest}")

    @classmethod
    def all(cls, settings: Settings) -> list["Place"]:
        return [cls(path.parent) for path in sorted(settings.state_dir.glob("sandboxes/*/record.json"))]

    @property
    def lock(self) -> Path:
        """Held by the owner for as long as the sandbox runs."""
        return self.folder.with_suffix(".lock")

    @property
    def socket(self) -> Path:
        """Its number goes up whenever what is said over it changes."""
        return self.folder / "socket-3"

    def sockets(self) -> list[Path]:
        return list(self.folder.glob("socket*"))

    @property
    def messages(self) -> Path:
        """What a detached owner has had to say."""
        return self.folder / "messages"

    @property
    def owed(self) -> Path:
        """It exists while the workspace has yet to be copied out. Deleting a file needs no room."""
        return self.folder / "copy-out.json"

    @property
    def workspace(self) -> Path:
        """For unsafe-local, in place of a volume."""
        return self.folder / "workspace"

    def read(self) -> Record | None:
        path = self.folder / "record.json"
        try:
            record = Record.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValidationError):
            raise WorkspaceError(
                f"{path} is damaged. Its workspace is still there: see `docker volume ls`"
            ) from None
        if record.format > FORMAT:
            raise WorkspaceError(f"{path} has format {record.format}: upgrade keyless to use it")
        return record

    def new_record(self, name: str, backend: str) -> Record:
        shown = name[:128].encode(errors="backslashreplace").decode()
        return Record(
            name=shown, backend=backend, volume=f"keyless-{self.folder.name[:-24]}{os.urandom(8).hex()}"
        )

    def write(self, record: Record) -> None:
        with writing(self.folder):
            self.folder.mkdir(mode=0o700, exist_ok=True)
        write_whole(self.folder / "record.json", record.model_dump_json(indent=1).encode())
