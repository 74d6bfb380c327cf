"""Ends a command with all that it started."""

import asyncio
import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress

_GRACE_SECONDS = 1.0
_PATIENCE_SECONDS = 10.0


async def end(leader: int | None) -> bool:
    """Whether none is left. With no leader: all that we started, and for a container's first process, all."""
    # A group is signalled at once, which no loop over a fork bomb's processes is. Stopped, they leave us the CPU.
    group = [-leader] if leader else [-1] * (os.getpid() == 1)
    send(group, signal.SIGSTOP)
    members = _family(leader, set())
    send({*members} or group, signal.SIGTERM)
    send([*group, *members], signal.SIGCONT)
    deadline = time.monotonic() + _GRACE_SECONDS
    while any(map(is_there, members or group)) and time.monotonic() < deadline:
        await asyncio.sleep(0.005)
    deadline += _PATIENCE_SECONDS
    while True:
        send([*group, *members], signal.SIGSTOP)
        members = _family(leader, members)
        send(group, signal.SIGKILL)
        if not members or not send(members, signal.SIGKILL) or time.monotonic() > deadline:
            return not members
        await asyncio.sleep(0.005)


def send(targets: Iterable[int], number: int) -> bool:
    """False if we may not signal one of them."""
    refused = False
    for target in targets:
        with suppress(ProcessLookupError, FileNotFoundError):
            try:
                os.kill(target, number)
            except PermissionError:
                refused |= not _send_as_its_user(target, number)
    return not refused


def is_there(target: int) -> bool:
    try:
        with suppress(PermissionError):
            os.kill(target, 0)
    except ProcessLookupError:
        return False
    return True


def _send_as_its_user(target: int, number: int) -> bool:
    """Root without CAP_KILL can still become another user, as its commands can."""
    if os.getuid():
        return False
    with open(f"/proc/{abs(target)}/status", "rb") as status:
        uid = int(status.read().split(b"\nUid:")[1].split()[0])
    try:
        os.seteuid(uid)
        os.kill(target, number)
    except PermissionError:
        return False
    finally:
        os.seteuid(0)
    return True


def _family(leader: int | None, known: set[int]) -> set[int]:
    """The live processes of the leader's session, those already known, and all their descendants."""
    children, members, own = dict[int, list[int]](), [], os.getpid()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ())):
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError, IndexError):
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
                fields = stat.read(4096).rpartition(b")")[2].split()
            parent, session, threads = int(fields[1]), int(fields[3]), int(fields[17])
            if pid != own and (fields[0] != b"Z" or threads > 1):
                children.setdefault(parent, []).append(pid)
                if pid in known or (session == leader if leader else own in (1, parent)):
                    members.append(pid)
    for member in members:
        members += children.pop(member, ())
    return set(members)
