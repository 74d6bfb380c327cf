"""What the shell around each command must make up for on Podman."""

import os

_RUN = """trap : HUP INT QUIT USR1 USR2 PIPE TERM; exec 3>&2 2>/dev/null; (exec "$@" 2>&3 3>&-); code=$?
"""
# Podman closes the pipes, and a background child would die of its next write. So if one still holds them, they
# get a reader, which first leaves Podman the time to take what the command wrote.
_DRAIN_OUTPUT = """for ours in 1 3; do for theirs in /proc/[0-9]*/fd/[12]; do
    if [ "${theirs%/fd/*}" != /proc/$$ ] && [ $theirs -ef /proc/$$/fd/$ours ]; then
        { (command -p sleep 2; command -p cat) <&4 >/dev/null 3>&- & } 4</proc/$$/fd/$ours; break
    fi
done; done; exit $code"""


def limits(file_bytes: int) -> str:
    """Rootless, its API drops a container's ulimits without a word."""
    return "ulimit -c 0; " + (f"ulimit -f {-(-file_bytes // 512)}; " if file_bytes else "")


class Wrapper:
    """With input left unread, Podman drops the last output and writes an error of its own.

    So the shell marks the command's end on stderr, and reads the input until we close it.
    """

    def __init__(self, *, has_stdin: bool) -> None:
        name = os.urandom(8).hex()
        drain_input = f"printf '\\000{name}' >&3; command -p cat >/dev/null\n" if has_stdin else ""
        self.script = _RUN + drain_input + _DRAIN_OUTPUT
        self.has_ended = False
        self._mark = b"\0" + name.encode()
        self._held = b""

    def without_mark(self, stderr: bytes) -> bytes:
        """At the end, call it with no bytes."""
        data, self._held = self._held + stderr, b""
        if self._mark in data:
            self.has_ended = True
            return data.replace(self._mark, b"")
        if stderr and (at := data.rfind(0)) >= 0 and self._mark.startswith(data[at:]):
            data, self._held = data[:at], data[at:]
        return data
