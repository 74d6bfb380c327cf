"""Tells what one command wrote to some folders from what any other process did.

The kernel holds each of the command's calls that opens to write, or changes a folder, until we have seen it.
inotify reports everyone's. So a change that the command did not announce is another's, whatever its user.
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
from typing import Any, NamedTuple

from .framing import Channel

_MODIFIED, _CLOSED, _MOVED_OUT, _MOVED_IN, _CREATED, _DELETED, _OVERFLOWED = (
    0x2,
    0x8,
    0x40,
    0x80,
    0x100,
    0x200,
    0x4000,
)
_OF_ENTRIES = _MOVED_OUT | _MOVED_IN | _CREATED | _DELETED


class _Path(NamedTuple):
    """Where a call has one among its arguments, and what it does there."""

    folder: int | None
    path: int
    event: int = _CLOSED  # for an open
    flags: int | None = None


_OPEN_AT, _RENAME_AT = [_Path(0, 1, flags=2)], [_Path(0, 1, _MOVED_OUT), _Path(2, 3, _MOVED_IN)]
_MAKE_AT, _UNLINK_AT = [_Path(0, 1, _CREATED)], [_Path(0, 1, _DELETED)]
_SYMLINK_AT, _LINK_AT = [_Path(1, 2, _CREATED)], [_Path(2, 3, _CREATED)]
_OPEN_AT_2 = 437  # its flags are in a struct
# By architecture: the number of seccomp, and the calls that write.
_CALLS: dict[str, tuple[int, dict[int, list[_Path]]]] = {
    "x86_64": (317, {
        2: [_Path(None, 0, flags=1)], 85: [_Path(None, 0)], 82: [_Path(None, 0, _MOVED_OUT), _Path(None, 1, _MOVED_IN)],
        **{number: [_Path(None, 0, _CREATED)] for number in (83, 133)},
        **{number: [_Path(None, 1, _CREATED)] for number in (86, 88)},
        **{number: [_Path(None, 0, _DELETED)] for number in (84, 87)},
        257: _OPEN_AT, _OPEN_AT_2: [_Path(0, 1)], 264: _RENAME_AT, 316: _RENAME_AT, 258: _MAKE_AT, 259: _MAKE_AT,
        263: _UNLINK_AT, 266: _SYMLINK_AT, 265: _LINK_AT,
    }),
    "aarch64": (277, {
        56: _OPEN_AT, _OPEN_AT_2: [_Path(0, 1)], 38: _RENAME_AT, 276: _RENAME_AT, 34: _MAKE_AT, 33: _MAKE_AT,
        35: _UNLINK_AT, 36: _SYMLINK_AT, 37: _LINK_AT,
    }),
}  # fmt: skip
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NOTIFY, _ALLOW = 0x7FC00000, 0x7FFF0000
_SET_FILTER, _HAS_ACTION, _NEW_LISTENER, _NO_NEW_PRIVILEGES = 1, 2, 8, 38
_RECEIVE, _SEND, _GO_ON, _WORKING_FOLDER = 0xC0502100, 0xC0182101, 1, -100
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
        self._folder, self._names = rewards, list(map(os.fsencode, names))
        self._place = _identity(os.path.dirname(rewards)), os.fsencode(os.path.basename(rewards))
        self._is_remade = False  # the command has made the rewards' folder anew
        self._paths: dict[int, str] = {}
        self._watches: dict[tuple[int, int], int] = {}  # by the folder's identity
        self._files: dict[
            int, _Name
        ] = {}  # each test has a watch too, which sees a write through another link
        self._writers = Counter[_Name]()
        self._expected = set[tuple[_Name, int]]()
        self._digests: dict[str, str] = {}
        self._foreign = ""
        self._rewards = self._watch(rewards)
        for folder, _, files in os.walk(tests):
            watch = self._watch(folder)
            for name in (each for each in files if not os.path.islink(f"{folder}/{each}")):
                own = _call("inotify_add_watch", self._events, os.fsencode(f"{folder}/{name}"), _MODIFIED)
                self._files[own] = watch, os.fsencode(name)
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
        self._watch_anew()
        for name in ((self._rewards, each) for each in self._names):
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
        self._watches, self._is_remade, self._place = {}, False, ((0, 0), b"")

    def _watch(self, folder: str) -> int:
        watch = _call(
            "inotify_add_watch", self._events, os.fsencode(folder), _MODIFIED | _CLOSED | _OF_ENTRIES
        )
        self._paths[watch], self._watches[_identity(folder)] = folder, watch
        return watch

    def _watch_anew(self) -> None:
        if self._is_remade and os.path.isdir(self._folder):
            self._read_events()
            self._watches = {
                identity: watch for identity, watch in self._watches.items() if watch != self._rewards
            }
            self._rewards, self._is_remade = self._watch(self._folder), False

    def _see_call(self, listener: int, calls: dict[int, list[_Path]]) -> None:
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
                targets = []
                with suppress(OSError, OverflowError, ValueError):
                    self._watch_anew()
                    with _as_user_of(pid):
                        targets = [
                            (name, each.event)
                            for each in calls[call]
                            if (name := self._target(pid, call, arguments, each))
                        ]
                if targets:
                    self._read_events()
                fcntl.ioctl(listener, _SEND, struct.pack("=QqiI", number, 0, 0, _GO_ON))
                for name, event in targets:
                    self._expected -= {(name, _MOVED_IN), (name, _CREATED)}  # an earlier call that failed
                    self._expected.add((name, event))
                    self._writers[name] += event == _CLOSED

    def _target(self, pid: int, call: int, arguments: list[int], where: _Path) -> _Name | None:
        """The watched name that a call will change, if any."""
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            text = os.pread(memory.fileno(), 4096, arguments[where.path]).partition(b"\0")[0]
            flags = os.O_CREAT | os.O_WRONLY if where.flags is None else arguments[where.flags]
            if call == _OPEN_AT_2:
                flags = int.from_bytes(os.pread(memory.fileno(), 4, arguments[2]), "little")
        descriptor = (
            _WORKING_FOLDER if where.folder is None else ctypes.c_int32(arguments[where.folder]).value
        )
        start = "cwd" if descriptor == _WORKING_FOLDER else f"fd/{descriptor}"
        whole = os.path.join(f"/proc/{pid}/{start}".encode(), text).rstrip(b"/")
        if where.event == _CLOSED:
            whole = os.path.realpath(whole) if os.path.islink(whole) else whole
            will_fail = flags & os.O_EXCL if os.path.lexists(whole) else not flags & os.O_CREAT
            if will_fail or not flags & _WRITING:
                return None
        elif os.path.lexists(whole) == (where.event == _CREATED) and where.event != _MOVED_IN:
            return None  # it will fail
        parent, name = os.path.split(whole)
        self._is_remade |= where.event == _CREATED and (_identity(parent), name) == self._place
        watch = self._watches.get(_identity(parent))
        return None if watch is None else (watch, name)

    def _read_events(self) -> None:
        with suppress(BlockingIOError):
            for _ in range(100):
                data, start = os.read(self._events, 65536), 0
                while start < len(data):
                    watch, kind, _, length = _EVENT.unpack_from(data, start)
                    start += _EVENT.size + length
                    self._see_event(
                        self._files.get(watch) or (watch, data[start - length : start].rstrip(b"\0")), kind
                    )

    def _see_event(self, name: _Name, kind: int) -> None:
        if kind & _OVERFLOWED:
            self._foreign = self._foreign or "more files than could be followed"
        is_reward, event = (
            self._paths.get(name[0]) == self._folder,
            kind & (_MODIFIED | _CLOSED | _OF_ENTRIES),
        )
        if not (event and name[1]) or (is_reward and name[1] not in self._names):
            return
        is_own = (event & _OF_ENTRIES and (name, event) in self._expected) or (
            event in (_CREATED, _MODIFIED, _CLOSED) and self._writers[name] > 0
        )
        self._expected.discard((name, event))
        self._writers[name] -= bool(is_own and event == _CLOSED)
        if not is_own:
            self._foreign = self._foreign or self._path_of(name)
        elif is_reward and event in (_MOVED_IN, _CLOSED, _CREATED):
            self._remember(name)

    def _remember(self, name: _Name) -> None:
        """A write through another link to the file would raise no event here."""
        with suppress(OSError), open(os.open(self._path_of(name), os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            self._digests[name[1].decode()] = hashlib.sha256(file.read(_REWARD_BYTES) or b"").hexdigest()

    def _path_of(self, name: _Name) -> str:
        return os.path.join(self._paths[name[0]], os.fsdecode(name[1]))


def _filter(calls: dict[int, list[_Path]]) -> Iterator[tuple[int, int, int, int]]:
    yield _LOAD, 0, 0, 0
    for number, (first, *_) in calls.items():
        if first.flags is None:
            yield from ((_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _NOTIFY))
        else:
            yield from (
                (_IF_EQUAL, 0, 4, number),
                (_LOAD, 0, 0, 16 + 8 * first.flags),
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
