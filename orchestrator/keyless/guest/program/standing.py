"""How the guest stands toward its commands: out of their reach, and with no privilege that they lack."""

import ctypes
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

_SET_DUMPABLE, _SET_CHILD_SUBREAPER = 4, 36
_CAPABILITY_VERSION = 0x20080522
_BIND_WITH_ALL_BELOW, _SLAVE_WITH_ALL_BELOW = 0x5000, 0x84000
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000


def take_up(file_bytes: int, *, is_contained: bool) -> Callable[[], AbstractContextManager[None]]:
    """Returns the block to start commands in, so that running out of memory takes them and not us."""
    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "TSTP"):
        signal.signal(signal.Signals[f"SIG{name}"], lambda *_: None)  # ignoring one would be inherited
    if sys.platform != "linux":
        return nullcontext
    if os.getuid():  # Podman gives a container's own user the capabilities that were meant for root
        _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)())
    _call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if not is_contained:
        return nullcontext
    # Rootless Podman's API drops a container's ulimits without a word.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))
    score = os.open("/proc/self/oom_score_adj", os.O_RDWR)
    own = os.read(score, 16)
    _call("prctl", _SET_DUMPABLE, 0, 0, 0, 0)

    @contextmanager
    def expendable() -> Iterator[None]:
        with suppress(OSError):
            os.write(score, b"1000")
        try:
            yield
        finally:
            with suppress(OSError):
                os.write(score, own)

    return expendable


def enter_view(root: str, binds: dict[str, str]) -> None:
    """For unsafe-local: the host's folders, beside top-level ones such as /workspace. It confines nothing."""
    uid, gid = os.getuid(), os.getgid()
    _call("unshare", _NEW_MOUNTS | (_NEW_USERS if uid else 0))
    maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
    for name, text in maps.items() if uid else ():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    _call("mount", b"none", b"/", None, _SLAVE_WITH_ALL_BELOW, None)
    for target, source in binds.items():
        _call("mount", os.fsencode(source), os.fsencode(root + target), None, _BIND_WITH_ALL_BELOW, None)
    os.chroot(root)
    os.chdir("/")


def _call(name: str, *arguments: object) -> None:
    if ctypes.CDLL(None, use_errno=True)[name](*arguments):
        raise OSError(ctypes.get_errno(), f"{name} failed")
