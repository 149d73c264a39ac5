"""`service.json`: the versions, the batches, and which version is in service.

A change counts once this one file is replaced. The server and the commands all change it under one lock.
"""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from drod import migrations
from drod._utils.errors import DrodError
from drod._utils.files import locked, move_into_place, read_json, write_text
from drod.data.aliases import Aliases
from drod.exchange.orders import BatchState, Memo, Summary
from drod.fleet.gate import Debt, TierVerdict
from drod.learners import LEARNERS
from drod.results.labels import counted
from drod.settings.privacy import PrivacySettings

SERVICE_FORMATS = (1, 2)
"""The last is written. The first knew a batch by its number alone."""

POINTER_FORMAT = 1
RECORD_FILE = "service.json"
POINTER_FILE = "watch.json"
"""In the server's folder. It names the last `--out`, so that the commands find that."""
CURRENT_LINK = "current"
LOCK_FILE = ".lock"
MOST_VERSIONS_LISTED = 500

_EDITING_SECONDS = 60

Outcome = Literal["accepted", "refused", "rolled back"]


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


class Batch(BaseModel):
    """The changes that one site brought to one update. Most fields are those of its `Summary`."""

    site: str
    id: str
    origin: str
    tier: int
    time: datetime | None = None
    classes: dict[str, int]
    held_out: int
    corrected: int = 0
    taken_out: int = 0
    moved_from: tuple[str, ...] = ()
    changes_model: bool = True
    erases: bool = False
    doubt: str = ""
    total: int = 0
    members: tuple[str, ...] = ()
    state: BatchState
    version: int = 0
    """The last version that was made with it."""

    order: int = 0
    reason: str = ""
    is_forced: bool = False
    """Whether its retry enters service whatever the gate says."""

    is_restored: bool = False
    """Whether it is to be retried only because a restore took it out of the model."""

    awaits: list[str] = []
    """The absent clients without which the gate could not judge it."""

    @classmethod
    def of(cls, site: str, summary: Summary, state: BatchState) -> Self:
        return cls(site=site, state=state, time=_now(), **summary.model_dump())

    @property
    def photos(self) -> int:
        return sum(self.classes.values()) + self.held_out + self.taken_out

    @property
    def is_in_model(self) -> bool:
        return self.state in ("learnt", "to remove")

    @property
    def is_pending(self) -> bool:
        """Whether it can yet enter the model."""
        return self.state in ("held", "set aside", "to retry")

    def contents(self) -> str:
        parts = {"corrected": self.corrected, "taken out": self.taken_out}
        details = "".join(f", {count:,} {name}" for name, count in parts.items() if count)
        return f"{counted(self.photos, 'photo') if self.photos else 'photos'} of {self.site}{details}"

    def set_aside(self, reason: str) -> None:
        self.state = "set aside"
        self.reason = reason
        self.is_forced = self.is_restored = False


class TierScore(BaseModel):
    accuracy: float | None
    """In percent of the held-out images."""
    images: int
    by_site: dict[str, float] = {}
    sure: float | None = None
    """The percentage of the answers that were sure. None if the tier cannot check its answers."""
    right_when_sure: float | None = None


class Version(BaseModel):
    time: datetime = Field(default_factory=_now)
    parent: int
    outcome: Outcome
    reason: str
    batches: list[int] = []
    removed: list[int] = []
    classes: int = 0
    """Those that can be the answer."""

    tiers: list[TierScore] = []
    gate: list[TierVerdict] = []
    absent: list[str] = []
    """The clients whose held-out images its scores lack."""

    is_withdrawn: bool = False
    """Whether it holds photos that were forgotten or removed since."""


class Kept(BaseModel):
    """A version whose folder is on disk, and for which the clients keep their state."""

    runs: dict[str, str] = {}
    """For each site, the last run up to this version in which it took part. Its replay buffer is there."""

    aliases: dict[str, str | None] = {}
    without_photos: list[str] = []
    """The classes that have none left."""

    debts: list[Debt] = []
    """For each tier."""


class ServiceRecord(BaseModel):
    format: int = SERVICE_FORMATS[-1]
    id: str
    """Clients keep their record of photos under it, and the ids of its runs begin with it."""
    learner: Literal["trained", "frozen"]
    server: str
    """The server's folder."""
    inherited: list[str] = []
    """The runs that version 1 is made of, the latest first, if the service began with `--extend`."""
    inherited_batches: dict[str, list[str]] = {}
    """What frozen encoders learnt in those, as `FrozenState.accepted`."""
    inherited_tiers: dict[str, int] = {}
    first_classes: list[str] = []
    """As in `Orders`."""

    kept: dict[int, Kept] = {}
    """Each was in service, and has no batch that the latest lacks. The latest is in service now."""
    versions: dict[int, Version] = {}
    batches: dict[int, Batch] = {}
    privacy: PrivacySettings = PrivacySettings()
    memo: Memo = Memo()
    owed: list[str] = []
    """The sites whose forgotten photos a restore may have put back in the version in service."""

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, stored: Any) -> Any:
        return migrations.service_record(stored) if stored.get("format") == 1 else stored

    @property
    def is_exact(self) -> bool:
        """Whether a photo can be taken out of the model again."""
        return self.keeps_sums and not self.privacy.adds_noise

    @property
    def next_batch(self) -> int:
        return self.memo.batch + 1

    @property
    def keeps_sums(self) -> bool:
        return LEARNERS[self.learner].KEEPS_SUMS

    @property
    def in_service(self) -> int:
        """0 before the first version."""
        return max(self.kept, default=0)

    @property
    def next_version(self) -> int:
        return self.memo.version + 1

    def roster(self) -> dict[str, int]:
        from drod.fleet.folders.reading import ServerFolder  # it needs the extra flower

        return ServerFolder.find(Path(self.server)).fleet_file().roster

    def batches_of(self, site: str) -> dict[int, Batch]:
        return {number: batch for number, batch in self.batches.items() if batch.site == site}

    def summed_with(self, number: int) -> dict[int, Batch]:
        """That batch, and the others in its secure total, from which it cannot be parted."""
        total = self.batches[number].total
        return {
            n: other for n, other in self.batches.items() if n == number or (total and other.total == total)
        }

    def judges(self) -> list[str]:
        """The sites that may hold images for the gate."""
        having = (
            b.site for b in self.batches.values() if b.is_in_model and (b.held_out or self.privacy.is_on)
        )
        return sorted({*having, *self.inherited_tiers})

    def owed_erasure(self, roster: Collection[str]) -> list[str]:
        """Those of `owed` that can yet answer, and the revoked ones while the model has photos of theirs."""
        holders = {batch.site for batch in self.batches.values() if batch.is_in_model}
        return [site for site in self.owed if site in {*roster, *holders, *self.inherited_tiers}]

    def is_settled(self, batch: Batch) -> bool:
        return batch.is_in_model and batch.version <= min(self.kept, default=-1)

    def set_aliases(self, aliases: Aliases) -> None:
        self.memo = self.memo.model_copy(update={"aliases": dict(aliases), "edits": self.memo.edits + 1})

    def add_batch(self, number: int, batch: Batch) -> None:
        self.batches = dict(sorted({**self.batches, number: batch}.items()))
        self.memo = self.memo.model_copy(update={"batch": max(number, self.memo.batch)})

    def add_version(self, version: Version) -> None:
        self.versions[self.next_version] = version
        self.memo = self.memo.model_copy(update={"version": self.next_version})
        for number in sorted(self.versions.keys() - self.kept.keys())[:-MOST_VERSIONS_LISTED]:
            del self.versions[number]


class _Pointer(BaseModel):
    format: int = POINTER_FORMAT
    out: str


@dataclass(frozen=True)
class ServiceFolder:
    """The `--out` of a server that watches."""

    path: Path

    @classmethod
    def find(cls, path: Path) -> Self:
        """`path` is such a folder, or the folder of its server, or of the whole fleet."""
        if (path / RECORD_FILE).is_file():
            return cls(path)
        for pointer in (path / POINTER_FILE, path / "server" / POINTER_FILE):
            if pointer.is_file():
                out = Path(read_json(pointer, POINTER_FORMAT, _Pointer, "Delete it.").out)
                if not (out / RECORD_FILE).is_file():
                    raise DrodError(f"This server's versions are no longer in {out}. Name their new folder.")
                return cls(out)
        raise DrodError(f"No server has run with --watch in {path}. Name the server's folder, or its --out.")

    def point_from(self, server: Path) -> None:
        write_text(server / POINTER_FILE, _Pointer(out=str(self.path.resolve())).model_dump_json() + "\n")

    def version(self, number: int) -> Path:
        return self.path / "versions" / str(number)

    def read(self) -> ServiceRecord:
        return read_json(self.path / RECORD_FILE, SERVICE_FORMATS, ServiceRecord, "Restore it from a copy.")

    def write(self, record: ServiceRecord) -> None:
        write_text(self.path / RECORD_FILE, record.model_dump_json() + "\n")

    def stamp(self) -> tuple[int, int, int]:
        """Changes whenever the record does."""
        status = (self.path / RECORD_FILE).stat()
        return status.st_ino, status.st_mtime_ns, status.st_size

    @contextmanager
    def editing(self) -> Iterator[ServiceRecord]:
        """The record, which is written back unless an error is raised."""
        with locked(self.path / ".editing", "Try again.", _EDITING_SECONDS):
            yield (record := self.read())
            self.write(record)
            self.link_current(record)

    def link_current(self, record: ServiceRecord) -> None:
        """`current` leads to the version in service, for `drod predict`, `evaluate` and `export`."""
        if record.in_service:
            (link := self.path / ".current").unlink(missing_ok=True)
            link.symlink_to(self.version(record.in_service).relative_to(self.path), target_is_directory=True)
            if (current := self.path / CURRENT_LINK).is_dir() and not current.is_symlink():
                shutil.rmtree(current)  # scp makes a copy of what a link leads to
            move_into_place(link, current)
