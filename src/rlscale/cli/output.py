"""Standard output: readable text, or one JSON object."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table

from rlscale.components.core.errors import printable


class Output:
    """Commands give both their data and their text, and only the kind that was asked for is printed."""

    def __init__(self, stream: TextIO, as_json: bool) -> None:
        self._stream = stream
        self._as_json = as_json
        self._console = Console(
            file=stream,
            quiet=as_json,
            # Or FORCE_COLOR, which many CI systems set, would send escape codes to a pipe.
            force_terminal=None if stream.isatty() else False,
            markup=False,
            highlight=False,
            emoji=False,
            width=None if stream.isatty() else 160,
        )

    @property
    def is_terminal(self) -> bool:
        return self._stream.isatty() and not self._as_json

    def clear(self) -> None:
        self._console.clear()

    def data(self, value: dict[str, Any]) -> None:
        if self._as_json:
            print(json.dumps(value, allow_nan=False), file=self._stream, flush=True)

    def line(self, text: str = "", style: str | None = None) -> None:
        # Paths and links must stay on one line to be clickable.
        self._console.print(printable(text), style=style, soft_wrap=True)

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for heading in headings:
            table.add_column(printable(heading), overflow="fold")
        for row in rows:
            table.add_row(*map(printable, row))
        self._console.print(table)

    def warnings(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self.line(f"Note: {warning}", "yellow")
