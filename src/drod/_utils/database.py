"""SQLite files that another program, such as a backup, may hold for a while."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from drod._utils.display import Display
from drod._utils.files import make_private_folder

_SECONDS_BEFORE_WARNING = 5


class Database:
    """A connection that waits for as long as the file is locked, and overwrites what it deletes."""

    def __init__(self, path: Path, display: Display) -> None:
        make_private_folder(path.parent)
        self.path = path
        self._display = display
        self._connection = sqlite3.connect(path, _SECONDS_BEFORE_WARNING, isolation_level=None)
        self.execute("PRAGMA secure_delete = ON")

    def execute(self, statement: str, values: Sequence[Any] | Mapping[str, Any] = ()) -> sqlite3.Cursor:
        has_warned = False
        while True:
            try:
                return self._connection.execute(statement, values)
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_BUSY"):
                    raise
            if not has_warned:
                self._display.warn(f"Waiting for another program to let go of {self.path}.")
                has_warned = True

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """A kill or an error leaves all of its changes or none. One inside another is part of that."""
        if self._connection.in_transaction:
            yield
            return
        self.execute("BEGIN EXCLUSIVE")
        try:
            yield
        except BaseException:
            self._connection.rollback()
            raise
        self.execute("COMMIT")

    def close(self) -> None:
        self._connection.close()
