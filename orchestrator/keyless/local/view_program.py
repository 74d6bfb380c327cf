"""Runs a command with the host's folders, beside top-level ones such as /workspace that only it sees.

That is a convenience, so that the usual paths work. It confines nothing.
"""

import ctypes
import json
import os
import signal
import sys

_BIND_WITH_ALL_BELOW, _SLAVE_WITH_ALL_BELOW = 0x5000, 0x84000


def _mount(source: str, target: str, flags: int) -> None:
    if ctypes.CDLL(None, use_errno=True).mount(os.fsencode(source), os.fsencode(target), None, flags, None):
        raise OSError(ctypes.get_errno(), f"cannot mount {source}")


def enter(root: str, binds: dict[str, str]) -> None:
    uid, gid = os.getuid(), os.getgid()
    os.unshare(os.CLONE_NEWNS | (os.CLONE_NEWUSER if uid else 0))
    for name, text in (
        {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}.items() if uid else ()
    ):
        with open(f"/proc/self/{name}", "w") as file:  # noqa: PTH123
            file.write(text)
    _mount("none", "/", _SLAVE_WITH_ALL_BELOW)
    for target, source in binds.items():
        _mount(source, root + target, _BIND_WITH_ALL_BELOW)
    os.chroot(root)
    os.chdir("/")


if __name__ == "__main__":
    enter(sys.argv[1], json.loads(sys.argv[2]))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execv(sys.argv[3], sys.argv[3:])
