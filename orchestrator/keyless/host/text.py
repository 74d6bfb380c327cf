"""Makes text from a sandbox or a file safe to show."""

import sys
from contextlib import suppress


def printable(text: object) -> str:
    """One line with no control or direction characters, so that it cannot steer a terminal."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    """Our own words, which go to stderr."""
    with suppress(OSError):
        end = "\r\n" if sys.stderr.isatty() else "\n"  # a command may have the terminal in raw mode
        sys.stderr.write("".join(f"keyless: {printable(line)}{end}" for line in text.split("\n")))
        sys.stderr.flush()


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 1 or not amount else f"${amount:.4f}"
