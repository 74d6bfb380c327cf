"""Ends a command with all that it started."""

import asyncio
import os
import signal
import stat
import time
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

_GRACE_SECONDS = 1.0
_PATIENCE_SECONDS = 10.0


class _Process(NamedTuple):
    parent: int
    session: int
    threads: int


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


async def signal_others(channel: object, name: str) -> dict[str, int]:
    """Every process but the guests, and only in a container. A parent stops before its children, and goes on after."""
    number, seen, deadline = signal.Signals[name], set[int](), time.monotonic() + _PATIENCE_SECONDS
    while os.getpid() == 1 and time.monotonic() < deadline:
        others = {pid for pid, each in _table().items() if each.parent}
        if not (others if number == signal.SIGKILL else others - seen):
            break
        send(sorted(others, reverse=number == signal.SIGCONT), number)
        seen |= others
        if number == signal.SIGCONT:
            break
        await asyncio.sleep(0.002)
    return {"count": len(seen)}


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


def has_a_filter(leader: int, own_input: int) -> bool:
    """Whether one of its processes reads a pipe, as a `tee` does that the command wrote through."""
    for pid in _family(leader, set()):
        with suppress(OSError):
            if stat.S_ISFIFO((found := os.stat(f"/proc/{pid}/fd/0")).st_mode) and found.st_ino != own_input:
                return True
    return False


async def make_room(running: Collection[int]) -> bool:
    """Ends the background job that holds most of our processes. False if running commands are what holds them."""
    table = _table()
    ours, sizes = _with_descendants(table, [os.getpid()]), Counter[int]()
    busy = _with_descendants(table, [pid for pid, each in table.items() if each.session in running])
    for pid in ours - busy - {os.getpid()}:
        sizes[table[pid].session] += table[pid].threads
    session, size = max(sizes.items(), key=lambda each: each[1], default=(0, 0))
    if 2 * size > sizes.total() + sum(table[pid].threads for pid in busy):
        return await end(session)
    return bool(sizes) and not running and await end(None)


def _family(leader: int | None, known: set[int]) -> set[int]:
    """The live processes of the leader's session, those already known, and all their descendants."""
    table, own = _table(), os.getpid()
    members = [
        pid
        for pid, each in table.items()
        if pid in known or (each.session == leader if leader else own in (1, each.parent))
    ]
    return _with_descendants(table, members)


def _table() -> dict[int, _Process]:
    table = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ())):
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError, IndexError):
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                fields = file.read(4096).rpartition(b")")[2].split()
            if pid != os.getpid() and (fields[0] != b"Z" or int(fields[17]) > 1):
                table[pid] = _Process(int(fields[1]), int(fields[3]), int(fields[17]))
    return table


def _with_descendants(table: dict[int, _Process], members: list[int]) -> set[int]:
    children = dict[int, list[int]]()
    for pid, each in table.items():
        children.setdefault(each.parent, []).append(pid)
    for member in members:
        members += children.pop(member, ())
    return set(members)
