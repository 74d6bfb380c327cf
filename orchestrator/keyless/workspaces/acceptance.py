"""Keeps a sandbox from changing, unseen, a policy that a later run will use.

The state folder remembers each place that a sandbox could write to, and since when. A policy's input in
such a place must be as it was accepted, or be older than that time.
"""

import difflib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from keyless.host.files import is_within, steps_to, write_whole, writing
from keyless.spec.errors import NotAccepted
from keyless.spec.settings import Settings
from keyless_policies.model import CommandSource, Input, Policy
from keyless_policies.yamlfile import MAX_BYTES


@dataclass(frozen=True)
class Change:
    path: Path
    accepted: bytes | None
    current: bytes

    def difference(self) -> Iterator[str]:
        sides = [
            (content or b"").decode(errors="replace").split("\n") for content in (self.accepted, self.current)
        ]
        before = "as accepted" if self.accepted is not None else "never accepted"
        return difflib.unified_diff(sides[0], sides[1], before, str(self.path), lineterm="")


def enforceable(
    policy: Policy, settings: Settings, writable: Sequence[Path], warn: Callable[[str], None]
) -> Policy:
    """The policy to enforce in a sandbox with these mounts. Call it before any secret's command runs."""
    for change in changes(policy, settings):
        raise NotAccepted(
            f"{change.path} has changed, and a sandbox could have changed it. "
            f"See the difference with `keyless policy accept {policy.path or os.devnull}`, with any --use or --agent"
        )
    soon_exposed = [*writable, *filter(None, [settings.copy_out])]
    for each in inputs_of(policy):
        if _exposed_since(settings, each.path) or any(is_within(each.path, to) for to in soon_exposed):
            content = _read(each.path)
            if _digest(content) == each.digest:
                accept(settings, each.path, content)
    secrets = dict(policy.secrets)
    for name, secret in policy.secrets.items():
        source = secret.source
        if isinstance(source, CommandSource) and source.ttl:
            places = [source.folder, *_command_files(source)]
            if any(is_within(place, folder) for place in places for folder in writable):
                warn(f"{name} will not be renewed, because the sandbox can change what its command runs")
                secrets[name] = replace(secret, source=replace(source, ttl=None))
    return replace(policy, secrets=secrets)


def refuse_writable_inputs(policy: Policy, writable: Sequence[Path], in_force: Policy) -> None:
    """For a running sandbox, which could change a file between its check and its use."""
    commands = [secret.source for secret in in_force.secrets.values()]
    places = [each.path for each in policy.inputs if each not in in_force.inputs]
    for source in (secret.source for secret in policy.secrets.values()):
        if isinstance(source, CommandSource) and not {source, replace(source, ttl=None)} & {*commands}:
            places += [source.folder, *_command_files(source)]
    for place in places:
        if any(is_within(place, folder) for folder in writable):
            raise NotAccepted(f"the sandbox can write to {place}, so it cannot be used until the next start")


def changes(policy: Policy, settings: Settings) -> list[Change]:
    found = []
    for each in inputs_of(policy):
        if (since := _exposed_since(settings, each.path)) is None:
            continue
        record = _record(settings, "accepted", each.path)
        accepted = record.read_bytes() if record.exists() else None
        if since[0] >= since[1] if accepted is None else _digest(accepted) != each.digest:
            found.append(Change(each.path, accepted, _read(each.path)))
    return found


def accept(settings: Settings, path: Path, content: bytes) -> None:
    settings.state_folder("accepted")
    record = _record(settings, "accepted", path)
    if not record.exists() or record.read_bytes() != content:
        write_whole(record, content)


def expose(settings: Settings, places: Iterable[Path]) -> None:
    """Call this before a sandbox can write there."""
    for place in places:
        settings.state_folder("exposed")
        if not (record := _record(settings, "exposed", place)).exists():
            with writing(record):
                record.touch(0o600)  # empty, so that a full disk can still take it


def inputs_of(policy: Policy) -> list[Input]:
    sources = [secret.source for secret in policy.secrets.values()]
    scripts = [path for each in sources if isinstance(each, CommandSource) for path in _command_files(each)]
    return [*policy.inputs, *(Input.of(path, _read(path)) for path in dict.fromkeys(scripts))]


def _command_files(source: CommandSource) -> list[Path]:
    """The program, and each argument or word of one that names a file."""
    words = [*source.argv, *(part for word in source.argv for part in word.split())]
    paths = [source.folder / word for word in (shutil.which(source.argv[0]) or "", *words) if word]
    return [path for path in paths if os.path.isfile(path)]  # noqa: PTH113 - Path's raises for a long name


def _exposed_since(settings: Settings, path: Path) -> tuple[int, int] | None:
    """When anything on the way to the path last changed, and when a sandbox could first have done that."""
    changed, exposed = [], []
    steps = list(steps_to(path))
    for step in steps:
        # A folder's own time changes with its content, so only one that could be renamed counts.
        places = [*step.parents, *([step] if step.is_symlink() or not step.is_dir() else [])]
        records = [record for place in places if (record := _record(settings, "exposed", place)).exists()]
        if records and os.path.lexists(step):
            changed.append(step.lstat().st_ctime_ns)
            exposed += [record.stat().st_mtime_ns for record in records]
    return (max(changed), min(exposed)) if exposed else None


def _record(settings: Settings, kind: str, path: Path) -> Path:
    place = os.path.normpath(path)
    return settings.state_dir / kind / hashlib.sha256(os.fsencode(place)).hexdigest()


def _read(path: Path) -> bytes:
    """A file's content. For a large one, which is a program, a line that identifies it."""
    try:
        if (status := path.stat()).st_size > MAX_BYTES:
            return b"a large file of %d bytes, changed at %d" % (status.st_size, status.st_ctime_ns)
        return path.read_bytes()
    except OSError:
        return b""


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
