"""The interface through which long-running work reports notes, warnings and progress."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[str], None]
"""Called after each unit of work, with a short status text, which may be empty."""

_log = logging.getLogger("drod")


class Display:
    """The library's default: notes and warnings go to the `drod` logger, and progress goes nowhere."""

    def note(self, text: str) -> None:
        _log.info(text)

    def warn(self, text: str) -> None:
        _log.warning(text)

    @contextmanager
    def progress(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        yield lambda status: None
