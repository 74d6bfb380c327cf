"""The user's own instructions and settings for an agent. It blocks."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from keyless.agents import documents
from keyless.spec.agent import Agent

_MOST_FILES, _MOST_BYTES = 2000, 32 * 1024**2
_NOT_WRITTEN_BY_HAND = {".git", "node_modules", "__pycache__", ".venv"}


def personal_files(
    agent: Agent, home: Path, is_private: Callable[[Path], bool], warn: Callable[[str], None]
) -> dict[str, bytes]:
    """By their paths from the home folder. Only what the definition names is read, so never a stored login."""
    files, room = dict[str, bytes](), _MOST_BYTES
    for place, keys in agent.personal.items():
        for path in (each for top in sorted(home.glob(place)) for each in _files_at(top)):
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
    """The user's own links are followed, as that is how dotfiles are kept. One inside a skill may be a stranger's."""
    for item in sorted(top.iterdir()) if os.path.isdir(top) else [top]:  # noqa: PTH112 - Path's raises where we may not look
        real = Path(os.path.realpath(item))
        if os.path.isfile(real):  # noqa: PTH113
            yield item
        if item.name in _NOT_WRITTEN_BY_HAND or top.resolve().is_relative_to(real):
            continue
        for folder, below, names in real.walk():
            below[:] = sorted(set(below) - _NOT_WRITTEN_BY_HAND)
            for path in (folder / name for name in sorted(names)):
                if os.path.isfile(path) and path.resolve().is_relative_to(real):  # noqa: PTH113
                    yield item / path.relative_to(real)
