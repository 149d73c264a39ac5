"""`copies/`: each client's sealed copies of its record, which the server keeps and cannot read."""

import hashlib
from collections.abc import Collection, Iterable
from pathlib import Path

from drod._utils.files import write_text
from drod.fleet.wire import Report

_FORGOTTEN = "forgotten-"
_MOST_BYTES_AT_ONCE = 2 * 2**20


class Copies:
    def __init__(self, service: Path) -> None:
        self._folder = service / "copies"

    def batches(self) -> set[str]:
        return {
            path.name for path in self._folder.glob("[0-9a-f]*-*") if not path.name.startswith(_FORGOTTEN)
        }

    def of_batches(self, ids: Iterable[str]) -> dict[str, str]:
        """The first of them, as many as suit one message."""
        found: dict[str, str] = {}
        for name in ids:
            if sum(map(len, found.values())) < _MOST_BYTES_AT_ONCE:
                found[name] = (self._folder / name).read_text("ascii")
        return found

    def forgotten(self, site: str) -> str:
        path = self._forgotten_file(site)
        return path.read_text("ascii") if path.exists() else ""

    def keep(self, site: str, report: Report, ids: Collection[str]) -> bool:
        """Store the copies in `report`, of batches only those with `ids`. Returns whether there were any."""
        copies = {self._folder / name: sealed for name, sealed in report.copies.items() if name in ids}
        if report.forgotten:
            copies[self._forgotten_file(site)] = report.forgotten
        for path, sealed in copies.items():
            write_text(path, sealed)
        return bool(copies)

    def prune(self, ids: Collection[str]) -> None:
        for name in self.batches().difference(ids):
            (self._folder / name).unlink()

    def _forgotten_file(self, site: str) -> Path:
        return self._folder / f"{_FORGOTTEN}{hashlib.sha256(site.encode()).hexdigest()[:16]}"
