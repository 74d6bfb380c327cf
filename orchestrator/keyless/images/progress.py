"""Tells the user what slow work is under way."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from keyless.text import printable, say


@dataclass(eq=False)
class Task:
    title: str
    latest: str = ""

    def update(self, line: str) -> None:
        self.latest = printable(line.strip())[:200]


class Progress:
    """A line on stderr for each task. On a terminal, running tasks also show their latest output."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(
            stderr=True, quiet=quiet, highlight=False, markup=False, emoji=False, soft_wrap=True
        )
        self._tasks: list[Task] = []
        self._spinner = Spinner("dots")
        self._live: Live | None = None

    def tell(self, text: str) -> None:
        self._console.print(f"keyless: {printable(text)}")

    def warn(self, text: str) -> None:
        """Said even when quiet."""
        say(text)

    @contextmanager
    def task(self, title: str, *, announced: bool = True) -> Iterator[Task]:
        task, started = Task(printable(title)), time.monotonic()
        self._tasks.append(task)
        if not self._console.is_terminal:
            if announced:
                self.tell(f"{task.title} ...")
        elif not self._live:
            self._live = Live(
                console=self._console, get_renderable=self._render, transient=True, redirect_stdout=False
            )
            self._live.start()
        try:
            yield task
            if announced:
                self.tell(f"{task.title}: done in {time.monotonic() - started:.0f} s")
        finally:
            self._tasks.remove(task)
            if self._live and not self._tasks:
                self._live.stop()
                self._live = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For writing to the same terminal by another way."""
        if self._live:
            self._live.stop()
        yield
        if self._live:
            self._live.start()

    def _render(self) -> Table:
        table = Table.grid(padding=(0, 1))
        for task in list(self._tasks):
            line = Text.assemble(task.title, "  ", (task.latest, "dim"), no_wrap=True, overflow="ellipsis")
            table.add_row(self._spinner, line)
        return table
