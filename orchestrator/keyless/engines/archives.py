"""Small tar archives, which is how files get into a container and out."""

import io
import tarfile
import time
from collections.abc import Mapping

from keyless.engines.engine import Engine
from keyless.errors import EngineError

_SMALL_FILE_BYTES = 16 * 1024**2


def pack(
    files: Mapping[str, bytes],
    owned: Mapping[str, bytes | None] | None = None,
    owner: tuple[int, int] = (0, 0),
) -> bytes:
    """Files that root owns, then files and folders (None) of the owner's. All may read them."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for entries, ids in ((files, (0, 0)), (owned or {}, owner)):
            for path, content in entries.items():
                entry = tarfile.TarInfo(path.lstrip("/"))
                entry.type, entry.mode = (
                    (tarfile.DIRTYPE, 0o755) if content is None else (tarfile.REGTYPE, 0o644)
                )
                entry.size, entry.mtime, (entry.uid, entry.gid) = len(content or b""), int(time.time()), ids
                archive.addfile(entry, io.BytesIO(content or b""))
    return buffer.getvalue()


async def read_small_file(engine: Engine, container: str, path: str) -> bytes:
    """A regular file's content, or nothing if there is no such file."""

    def read() -> bytes:
        chunks, about = engine.api.get_archive(container, path)
        if about["size"] > _SMALL_FILE_BYTES or about["mode"] >> 31:
            raise EngineError(f"the image's {path} is not a small file")
        with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
            entry = archive.getmembers()[0]
            file = archive.extractfile(entry) if entry.isfile() else None
            return file.read() if file else b""

    return await engine.find(read) or b""
