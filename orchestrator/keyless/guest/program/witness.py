"""Tells what one command wrote to some folders from what any other process did.

The kernel holds each of the command's writing opens and renames until we have seen it. inotify reports everyone's. So
a change that the command did not announce is another's, whatever its user.
"""

import asyncio
import ctypes
import fcntl
import hashlib
import os
import select
import socket
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .framing import Channel

# The number of seccomp, then for each call: the arguments that are its folder, its path and its flags.
_RENAME, _CREATE, _IN_A_STRUCT = -1, -2, -3
_CALLS: dict[str, tuple[int, dict[int, tuple[int | None, int, int]]]] = {
    "x86_64": (317, {2: (None, 0, 1), 85: (None, 0, _CREATE), 257: (0, 1, 2), 437: (0, 1, _IN_A_STRUCT),
                     82: (None, 1, _RENAME), 264: (2, 3, _RENAME), 316: (2, 3, _RENAME)}),
    "aarch64": (277, {56: (0, 1, 2), 437: (0, 1, _IN_A_STRUCT), 38: (2, 3, _RENAME), 276: (2, 3, _RENAME)}),
}  # fmt: skip
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NOTIFY, _ALLOW = 0x7FC00000, 0x7FFF0000
_SET_FILTER, _HAS_ACTION, _NEW_LISTENER, _NO_NEW_PRIVILEGES = 1, 2, 8, 38
_RECEIVE, _SEND, _GO_ON, _WORKING_FOLDER = 0xC0502100, 0xC0182101, 1, -100
_MODIFIED, _CLOSED, _MOVED_IN, _CREATED, _FOLDER_GONE, _OVERFLOWED = 0x2, 0x8, 0x80, 0x100, 0xC00, 0x4000
_EVENT = struct.Struct("=iIII")
_WRITING = os.O_WRONLY | os.O_RDWR
_REWARD_BYTES = 1024**2

_Name = tuple[int, bytes]  # in the folder with that watch

current: "Witness | None" = None


async def witness(channel: Channel, rewards: str, names: list[str], tests: str) -> dict[str, Any]:
    """It notes when it is ready, and gives its finding once the channel's input ends."""
    global current
    if os.uname().machine not in _CALLS:
        raise OSError(0, "this architecture's calls are not known")
    _call("syscall", _CALLS[os.uname().machine][0], _HAS_ACTION, 0, struct.pack("=I", _NOTIFY))
    current = own = Witness(rewards, names, tests)
    try:
        channel.note()
        await channel.receive()
        return own.finding()
    finally:
        current = None
        own.close()


class Witness:
    def __init__(self, rewards: str, names: list[str], tests: str) -> None:
        self._events = _call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        self._paths: dict[int, str] = {}
        self._watches: dict[tuple[int, int], int] = {}  # by the folder's identity
        self._writers = Counter[_Name]()
        self._arriving = set[_Name]()
        self._digests: dict[str, str] = {}
        self._foreign = ""
        self._rewards = {(self._watch(rewards), name.encode()) for name in names}
        self._given = {
            (self._watch(folder), os.fsencode(name)) for folder, _, files in os.walk(tests) for name in files
        }
        self._tests = {self._watch(folder) for folder, _, _ in os.walk(tests)}
        asyncio.get_running_loop().add_reader(self._events, self._read_events)

    @contextmanager
    def starting(self) -> Iterator[Any]:
        """Gives what the command's process is to call before it becomes the command."""

        def submit() -> None:
            _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
            socket.send_fds(theirs, [b"."], [_call("syscall", seccomp, _SET_FILTER, _NEW_LISTENER, program)])

        seccomp, calls = _CALLS[os.uname().machine]
        rules = b"".join(struct.pack("=HBBI", *each) for each in _filter(calls))
        kept = ctypes.create_string_buffer(rules)
        program = struct.pack("HP", len(rules) // 8, ctypes.addressof(kept))
        ours, theirs = socket.socketpair()
        with ours, theirs:
            yield submit
            (listener,) = socket.recv_fds(ours, 1, 1)[1]
        asyncio.get_running_loop().add_reader(listener, self._see_call, listener, calls)

    def finding(self) -> dict[str, Any]:
        self._read_events()
        for name in self._rewards:
            if self._writers[name]:
                self._remember(name)
        for identity, watch in self._watches.items():
            with suppress(FileNotFoundError):
                if _identity(self._paths[watch]) != identity:
                    self._foreign = self._foreign or self._paths[watch]
        return {"path": self._foreign[:1000], "digests": self._digests}

    def close(self) -> None:
        """What the command left running is still answered."""
        asyncio.get_running_loop().remove_reader(self._events)
        os.close(self._events)
        self._watches = {}

    def _watch(self, folder: str) -> int:
        watch = _call(
            "inotify_add_watch", self._events, os.fsencode(folder), _MODIFIED | _CLOSED | _MOVED_IN | _CREATED
        )
        self._paths[watch], self._watches[_identity(folder)] = folder, watch
        return watch

    def _see_call(self, listener: int, calls: dict[int, tuple[int | None, int, int]]) -> None:
        (poll := select.poll()).register(listener, select.POLLIN)
        state = dict(poll.poll(0)).get(listener, 0)
        if state & select.POLLHUP:
            asyncio.get_running_loop().remove_reader(listener)
            return os.close(listener)
        with suppress(OSError):  # a signal can take a call back
            if state & select.POLLIN:
                number, pid, _, call, _, _, *arguments = struct.unpack(
                    "=QIIiIQ6Q", fcntl.ioctl(listener, _RECEIVE, bytes(80))
                )
                name, flags = None, 0
                with suppress(OSError, OverflowError, ValueError), _as_user_of(pid):
                    name, flags = self._target(pid, arguments, *calls[call])
                if name:
                    self._read_events()
                fcntl.ioctl(listener, _SEND, struct.pack("=QqiI", number, 0, 0, _GO_ON))
                if name:
                    self._arriving.add(name) if flags == _RENAME else self._arriving.discard(name)
                    self._writers[name] += flags != _RENAME

    def _target(
        self, pid: int, arguments: list[int], folder: int | None, path: int, kind: int
    ) -> tuple[_Name | None, int]:
        """The watched name that a call will write, if any."""
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            text = os.pread(memory.fileno(), 4096, arguments[path]).partition(b"\0")[0]
            flags = arguments[kind] if kind >= 0 else {_CREATE: os.O_CREAT | os.O_WRONLY}.get(kind, kind)
            if kind == _IN_A_STRUCT:
                flags = int.from_bytes(os.pread(memory.fileno(), 4, arguments[2]), "little")
        descriptor = _WORKING_FOLDER if folder is None else ctypes.c_int32(arguments[folder]).value
        whole = os.path.join(
            f"/proc/{pid}/{'cwd' if descriptor == _WORKING_FOLDER else f'fd/{descriptor}'}".encode(), text
        )
        if flags != _RENAME:
            whole = (
                os.path.realpath(whole.replace(b"/proc/self/", b"/proc/%d/" % pid))
                if os.path.islink(whole)
                else whole
            )
            will_fail = flags & os.O_EXCL if os.path.lexists(whole) else not flags & os.O_CREAT
            if will_fail or not flags & _WRITING:
                return None, 0
        parent, name = os.path.split(whole)
        watch = self._watches.get(_identity(parent))
        return None if watch is None else (watch, name), flags

    def _read_events(self) -> None:
        with suppress(BlockingIOError):
            for _ in range(100):
                data, start = os.read(self._events, 65536), 0
                while start < len(data):
                    watch, kind, _, length = _EVENT.unpack_from(data, start)
                    start += _EVENT.size + length
                    self._see_event((watch, data[start - length : start].rstrip(b"\0")), kind)

    def _see_event(self, name: _Name, kind: int) -> None:
        if kind & _OVERFLOWED:
            self._foreign = self._foreign or "more files than could be followed"
        elif name in self._rewards or (
            name[0] in self._tests and (name in self._given or not kind & _CREATED)
        ):
            if kind & _MOVED_IN:
                is_own = name in self._arriving
                self._arriving.discard(name)
            else:
                is_own = self._writers[name] > 0 or not name[1]
                self._writers[name] -= bool(is_own and kind & _CLOSED)
            if not is_own:
                self._foreign = self._foreign or self._path_of(name)
            elif kind & (_MOVED_IN | _CLOSED) and name in self._rewards:
                self._remember(name)

    def _remember(self, name: _Name) -> None:
        """A write through another link to the file would raise no event here."""
        with suppress(OSError), open(os.open(self._path_of(name), os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            self._digests[name[1].decode()] = hashlib.sha256(file.read(_REWARD_BYTES) or b"").hexdigest()

    def _path_of(self, name: _Name) -> str:
        return os.path.join(self._paths[name[0]], os.fsdecode(name[1]))


def _filter(calls: dict[int, tuple[int | None, int, int]]) -> Iterator[tuple[int, int, int, int]]:
    yield _LOAD, 0, 0, 0
    for number, (_, _, flags) in calls.items():
        if flags < 0:
            yield from ((_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _NOTIFY))
        else:
            yield from (
                (_IF_EQUAL, 0, 4, number),
                (_LOAD, 0, 0, 16 + 8 * flags),
                (_IF_ANY_BIT, 0, 1, _WRITING),
            )
            yield from ((_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW))
    yield _RETURN, 0, 0, _ALLOW


@contextmanager
def _as_user_of(pid: int) -> Iterator[None]:
    """Root without CAP_SYS_PTRACE may look only at processes with its own ids."""
    owner, gid = os.stat(f"/proc/{pid}"), os.getegid()
    if os.geteuid() or (owner.st_uid, owner.st_gid) == (0, gid):
        yield
        return
    try:
        os.setegid(owner.st_gid)
        os.seteuid(owner.st_uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)


def _identity(path: str | bytes) -> tuple[int, int]:
    return (status := os.stat(path)).st_dev, status.st_ino


def _call(name: str, *arguments: object) -> int:
    if (result := int(ctypes.CDLL(None, use_errno=True)[name](*arguments))) < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
