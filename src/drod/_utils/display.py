"""How long work tells its caller what is going on."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[str], None]
"""Called when one unit of work ends, with a few words on it (or none)."""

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
