"""Tar archives, which is how files get into a container and out."""

import io
import tarfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from keyless.spec.command import CHUNK_BYTES
from keyless.spec.errors import EngineError

if TYPE_CHECKING:
    from keyless.backends.docker.engine import Engine

_SMALL_FILE_BYTES = 16 * 1024**2


def pack(
    files: Mapping[str, bytes],
    owned: Mapping[str, bytes | None] | None = None,
    owner: tuple[int, int] = (0, 0),
) -> bytes:
    """Files that root owns, then files and folders (None) of the owner's. All may read them, and run the scripts."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for entries, ids in ((files, (0, 0)), (owned or {}, owner)):
            for path, content in entries.items():
                entry = tarfile.TarInfo(path.lstrip("/"))
                entry.type, entry.mode = (
                    (tarfile.DIRTYPE, 0o755)
                    if content is None
                    else (tarfile.REGTYPE, 0o755 if content[:2] == b"#!" else 0o644)
                )
                entry.size, entry.mtime, (entry.uid, entry.gid) = len(content or b""), int(time.time()), ids
                archive.addfile(entry, io.BytesIO(content or b""))
        end = archive.offset + 2 * tarfile.BLOCKSIZE
    return buffer.getvalue()[:end]  # Podman can fail on the padding after that


def url(engine: "Engine", container: str) -> str:
    return f"{engine.api.base_url}/v{engine.api.api_version}/containers/{container}/archive"


@contextmanager
def reading(engine: "Engine", container: str, path: str) -> Iterator[Iterator[bytes]]:
    """A path's archive. It blocks. The engine locks the container until this is closed, which the SDK never does."""
    api = engine.api
    with api.get(
        url(engine, container),
        params={"path": path},
        headers={"Accept-Encoding": "identity"},
        stream=True,
    ) as response:
        api._raise_for_status(response)
        yield response.iter_content(CHUNK_BYTES)


async def read_small_file(engine: "Engine", container: str, path: str) -> bytes:
    """A regular file's content, or nothing if there is no such file."""

    def read() -> bytes:
        packed = b""
        with reading(engine, container, path) as chunks:
            for chunk in chunks:
                if len(packed := packed + chunk) > _SMALL_FILE_BYTES:
                    raise EngineError(f"the image's {path} is not a small file")
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            entry = archive.getmembers()[0]
            file = archive.extractfile(entry) if entry.isfile() else None
            return file.read() if file else b""

    return await engine.find(read) or b""
