"""Small tar archives, which is how files get into a container and out."""

import io
import tarfile
import time
from collections.abc import Mapping

from keyless.engines.engine import Engine
from keyless.errors import EngineError

_SMALL_FILE_BYTES = 16 * 1024**2


def pack(files: Mapping[str, bytes], folders: Mapping[str, tuple[int, int]] | None = None) -> bytes:
    """Files that root owns and all may read, and folders with their owner and group."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, (uid, gid) in (folders or {}).items():
            entry = _entry(path, 0o755)
            entry.type, entry.uid, entry.gid = tarfile.DIRTYPE, uid, gid
            archive.addfile(entry)
        for path, content in files.items():
            entry = _entry(path, 0o644)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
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


def _entry(path: str, mode: int) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(path.lstrip("/"))
    entry.mode, entry.mtime = mode, int(time.time())
    return entry
