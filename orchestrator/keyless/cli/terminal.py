"""The user's terminal: what a command is told of it, and how it is left as it was found."""

import os
import re
import termios
import tty
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

_ABILITIES = (
    "COLORTERM",
    "COLORFGBG",
    "NO_COLOR",
    "TERM_PROGRAM",
    "TERM_PROGRAM_VERSION",
    "LC_TERMINAL",
    "VTE_VERSION",
)
# Those that every image's terminfo has. Others, such as xterm-kitty, are seldom there.
_USUAL = re.compile(r"dumb|linux|vt100|xterm|(screen|tmux)(-256color)?")
_MODE = re.compile(rb"\x1b\[(?:\?([\d;]{1,40})([hl])|([<>])\d{0,3}u|>4;([012])m)")
_LONGEST_MODE = 48
# The screens, the cursor and its keys, wrapping, the mouse, focus, pasting and held output, each as a shell has it.
_AT_REST = {
    **dict.fromkeys(
        (2026, 1, 6, 9, 1000, 1002, 1003, 1004, 1005, 1006, 1015, 2004, 2031, 47, 1047, 1049), b"l"
    ),
    **dict.fromkeys((7, 25), b"h"),
}


def abilities(variables: Mapping[str, str]) -> dict[str, str]:
    kind = variables.get("TERM", "")
    return {
        "TERM": kind if _USUAL.fullmatch(kind) and kind != "xterm" else "xterm-256color",
        **{name: variables[name] for name in _ABILITIES if name in variables},
    }


class _Modes:
    """Undoing what a program has undone itself would move the cursor, so they are followed."""

    def __init__(self) -> None:
        self._set: dict[int, bytes] = {}
        self._keyboards = 0
        self._modifies_keys = False
        self._tail = b""

    def follow(self, data: bytes) -> None:
        text, end = self._tail + data, 0
        for match in _MODE.finditer(text):
            numbers, state, keyboard, keys = match.groups()
            self._set |= {
                int(each): state for each in (numbers or b"").split(b";") if each and int(each) in _AT_REST
            }
            self._keyboards = max(self._keyboards + {b">": 1, b"<": -1}.get(keyboard, 0), 0)
            self._modifies_keys, end = keys != b"0" if keys else self._modifies_keys, match.end()
        self._tail = text[end:][-_LONGEST_MODE:]

    def undoing(self) -> bytes:
        modes = [
            b"\x1b[?%d%b" % pair for pair in _AT_REST.items() if self._set.get(pair[0], pair[1]) != pair[1]
        ]
        keys = b"\x1b[<%du" % self._keyboards * bool(self._keyboards) + b"\x1b[>4;0m" * self._modifies_keys
        return keys + b"".join(modes) + b"\x1b[0m" * bool(modes)


@contextmanager
def lent() -> Iterator[Callable[[bytes], None]]:
    """It is raw within this. Yields what to show each piece of output to."""
    saved, modes = termios.tcgetattr(0), _Modes()
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield modes.follow
    finally:
        with suppress(OSError, termios.error):
            os.write(1, modes.undoing())
            termios.tcsetattr(0, termios.TCSADRAIN, saved)
