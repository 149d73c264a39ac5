"""Terminal output: tables, and progress as a bar, or as plain lines when piped. Rich loads on first use."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING

from drod._utils.display import Advance, Display
from drod._utils.errors import printable

if TYPE_CHECKING:
    from rich.console import Console

_PIPED_WIDTH = 1000
_SECONDS_BETWEEN_LINES = 2.0


def _console(*, stderr: bool) -> "Console":
    from rich.console import Console

    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


def print_line(text: str) -> None:
    _console(stderr=False).print(printable(text), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for column, header in enumerate(headers):
        is_text = column < text_columns
        table.add_column(Text(printable(header)), justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    _console(stderr=False).print(table)


class Terminal(Display):
    """Writes to standard error, which leaves standard output to the results."""

    @cached_property
    def _console(self) -> "Console":
        return _console(stderr=True)

    def note(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def warn(self, text: str) -> None:
        self._console.print(printable(f"Warning: {text}"), style="yellow", soft_wrap=True)

    @contextmanager
    def progress(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        if not self._console.is_terminal:
            yield self._lines(title, total, done)
            return
        with Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            speed_estimate_period=3600,  # a round can outlast Rich's default window of 30 seconds
            refresh_per_second=4,
        ) as bar:
            task = bar.add_task(printable(title), total=total, completed=done, status="")
            yield lambda status: bar.update(task, advance=1, status=printable(status))

    def _lines(self, title: str, total: int, done_before: int) -> Advance:
        started = printed = time.monotonic()
        done = done_before

        def advance(status: str) -> None:
            nonlocal done, printed
            done += 1
            now = time.monotonic()
            if done in (done_before + 1, total) or now - printed >= _SECONDS_BETWEEN_LINES:
                left = timedelta(seconds=round((now - started) * (total - done) / (done - done_before)))
                self.note(f"{title} {done}/{total}, {left} left. {status}".rstrip())
                printed = now

        return advance
