"""Applies a policy's files to a running sandbox whenever they are saved."""

import fcntl
import math
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

import trio

from keyless.host.files import is_within
from keyless.spec.errors import NotAccepted
from keyless_gateway import AuditError, SessionHandle
from keyless_policies import yamlfile
from keyless_policies.errors import KeylessError, PolicyError
from keyless_policies.load import load_policy
from keyless_policies.model import Input, Policy

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 2


async def reload_when_saved(
    current: Callable[[], Policy],
    replace: Callable[[Policy, Policy], Awaitable[bool]],
    writable: Sequence[Path],
    session: SessionHandle,
    say: Callable[[str], None],
) -> None:
    watched, paths = None, list[Path]()
    seen: object = None
    tried: object = None
    retry_at, complaint = math.inf, ""
    while True:
        await trio.sleep(_POLL_SECONDS)
        if (policy := current()) is not watched:
            watched, tried, paths = policy, None, [each.path for each in policy.inputs]
            if not policy.flags or any(is_within(path, folder) for path in paths for folder in writable):
                paths = []
            paths = paths if all(os.path.isfile(path) or not os.path.exists(path) for path in paths) else []  # noqa: PTH110, PTH113
        before, seen = seen, [_stamp(path) for path in paths]
        # A file must stay as it is for one whole poll, and be closed, to count as saved.
        if not paths or seen != before or (seen == tried and trio.current_time() < retry_at):
            continue
        if any(map(_is_being_written, paths)):
            continue
        tried, retry_at = seen, math.inf
        try:
            loaded = await trio.to_thread.run_sync(_load, policy)
            if loaded and seen == [_stamp(path) for path in paths] and await replace(policy, loaded):
                options = [
                    {name: each.value for name, each in one.sandbox.items()} for one in (policy, loaded)
                ]
                say(
                    "the policy was reloaded"
                    + ". Its `sandbox` section applies from the next start" * (options[0] != options[1])
                )
            complaint = ""
        except KeylessError as error:
            # Accepting a change, or mending a file that is new to the policy, touches nothing that we watch.
            if isinstance(error, NotAccepted | PolicyError):
                retry_at = trio.current_time() + _RETRY_SECONDS
            if str(error) != complaint:
                say(f"the old policy stays in force: {(complaint := str(error))}")
                with suppress(AuditError):
                    session.note("policy_rejected", error=complaint.split("\n")[0])


def _load(policy: Policy) -> Policy | None:
    """None if no file has changed."""
    contents = {each.path: yamlfile.read_file(each.path, str(each.path)) for each in policy.inputs}
    changed = [path for path, content in contents.items() if Input.of(path, content) not in policy.inputs]
    for path in changed:
        if not contents[path].strip():
            raise PolicyError(f"{path} is empty, as if half written. To allow nothing, write `mode: none`")
    assert policy.flags
    return load_policy(policy.path, policy.flags) if changed else None


def _stamp(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        return (status := path.stat()).st_ino, status.st_size, status.st_ctime_ns
    return None


def _is_being_written(path: Path) -> bool:
    """Linux refuses a read lease on a file that anyone has open for writing."""
    if sys.platform == "linux":
        with suppress(OSError), path.open("rb") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease's usual signal would end us
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                return True
    return False
