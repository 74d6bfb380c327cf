"""The user's own instructions and settings for an agent. It blocks."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from keyless.agents import documents
from keyless.spec.agent import Agent

_MOST_FILES, _MOST_BYTES, _MOST_FOLDERS = 2000, 32 * 1024**2, 5000
_NOT_WRITTEN_BY_HAND = {".git", "node_modules", "__pycache__", ".venv"}


def personal_files(
    agent: Agent, home: Path, is_private: Callable[[Path], bool], warn: Callable[[str], None]
) -> dict[str, bytes]:
    """By their paths from the home folder. Only what the definition names is read, so never a stored login."""
    files, room = dict[str, bytes](), _MOST_BYTES
    for place, keys in agent.personal.items():
        for path in _files_at(home / place):
            name = str(path.relative_to(home))
            try:
                if is_private(path):
                    continue
                if (room := room - path.stat().st_size) < 0 or len(files) == _MOST_FILES:
                    warn(
                        f"{path} and the files after it are not copied in: yours come to over {_MOST_FILES} files or 32 MiB"
                    )
                    return files
                content = path.read_bytes()
            except OSError as error:
                warn(f"{path} is not copied in: {error.strerror}")
                continue
            if keys is None:
                files[name] = content
            elif (data := documents.read(name, content.decode("utf-8-sig", "replace"))) is None:
                warn(f"{path} is not copied in: it is not plain {path.suffix[1:].upper()}")
            else:
                files[name] = documents.write(name, {key: data[key] for key in keys if key in data}).encode()
    return files


def _files_at(top: Path) -> Iterator[Path]:
    """Links are followed, as that is how dotfiles are kept."""
    if os.path.isfile(top):  # noqa: PTH113 - Path's raises where we may not look
        yield top
    for _, (folder, below, names) in zip(range(_MOST_FOLDERS), top.walk(follow_symlinks=True), strict=False):
        real = folder.resolve()
        below[:] = sorted(
            name
            for name in below
            if name not in _NOT_WRITTEN_BY_HAND and not real.is_relative_to((folder / name).resolve())
        )
        yield from (folder / name for name in sorted(names) if os.path.isfile(folder / name))  # noqa: PTH113
