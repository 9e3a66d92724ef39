"""Progress on standard error: a live bar on a terminal, and an occasional line in a log."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr
from threading import get_ident
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn

from rlscale.components.core.errors import PrintableStream, printable

_SECONDS_BETWEEN_LINES = 10.0


class Display:
    def __init__(self, log: Callable[[str], None] = lambda message: None) -> None:
        """Each message goes to `log` as well as to the terminal."""
        self.notes: list[str] = []
        self._log = log
        self._console = Console(
            file=PrintableStream.beneath(sys.stderr),
            force_terminal=None if sys.stderr.isatty() else False,
            markup=False,
            highlight=False,
            emoji=False,
            soft_wrap=True,
        )
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._next_line = 0.0
        self._showing = ExitStack()
        self._lines: dict[int, tuple[TaskID, str]] = {}

    def __enter__(self) -> Self:
        self._showing.enter_context(self._bar)
        # The bar takes over standard error, and would pass escape codes on.
        if self._console.is_terminal:
            self._showing.enter_context(redirect_stderr(PrintableStream(sys.stderr)))
        return self

    def __exit__(self, *_: object) -> None:
        self._showing.close()

    def say(self, message: str) -> None:
        message = printable(message)
        self._console.print(message)
        self._log(message)

    def note(self, message: str) -> None:
        """Say something once, and keep it for the run's result."""
        if message not in self.notes:
            self.notes.append(message)
            self.say(message)

    def begin(self, activity: str) -> None:
        """Show what this thread is now doing, on a line of its own."""
        self.end()
        activity = printable(activity)
        self._lines[get_ident()] = self._bar.add_task(activity, total=None, detail=""), activity

    def end(self) -> None:
        if line := self._lines.pop(get_ident(), None):
            self._bar.remove_task(line[0])

    def advance(self, done: float, total: float, detail: str) -> None:
        task, activity = self._lines[get_ident()]
        self._bar.update(task, completed=done, total=total, detail=printable(detail))
        if not self._console.is_terminal and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            self._console.print(f"  {activity}: {printable(detail)}")
