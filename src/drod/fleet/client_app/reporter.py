"""What a watching client tells its server, and what it tells only the people at its site."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from drod._utils.errors import listing, printable
from drod._utils.files import make_private_folder, write_text
from drod.data.aliases import present_name
from drod.exchange.orders import LostBatch
from drod.fleet.wire import Report
from drod.inbox.batches import Batch, Change
from drod.inbox.copies import Lockbox
from drod.inbox.record import Record
from drod.inbox.scanner import Scanner
from drod.inbox.sealing import Sealer
from drod.privacy.thresholds import counting_step
from drod.runs.client_folder import NOISY_FOLDER, REVIEW_FOLDER

FORGOTTEN_COPY = "forgotten"

# These keep a report within a message's limit. The rest comes with the next.
_MOST_LOST = 100
_MOST_COPY_BYTES = 500_000
_SECONDS_OF_READING = 20


class Reporter:
    def __init__(
        self, folder: Path, record: Record, sealer: Sealer, scanner: Scanner, lockbox: Lockbox
    ) -> None:
        self._folder = folder
        self._record = record
        self._sealer = sealer
        self._scanner = scanner
        self._lockbox = lockbox
        self._due_at = math.inf

    def is_due(self) -> bool:
        """Whether time alone may have changed the report."""
        return time.time() >= self._due_at

    def report(self) -> Report:
        """All but the version of the client's model."""
        record = self._record
        orders = record.orders
        self._due_at = math.inf
        forgotten = self._lockbox.seal(b"".join(sorted(record.forgotten)), FORGOTTEN_COPY)
        told: dict[str, Any] = {
            "folder_fault": self._scanner.fault if record.entries or self._scanner.fault != "empty" else "",
            "memo": None if record.memo == orders.memo else record.memo,
            "forgotten": forgotten if record.forgotten and forgotten != orders.forgotten else "",
        }
        if lacking := record.lacking():
            return Report(**told, lacks=tuple(lacking))
        unusable = self._warn_of_files()
        self._write_reviews()
        told |= self._of_batches()
        if record.privacy.is_on:
            return Report(**told, **self._private_offer())
        waiting = [change for change in record.waiting() if not record.is_erasure(change)]
        places = (place for _, old, new in waiting if (place := new or old))
        outside = (batch for batch in record.batches.values() if batch.is_pending and batch.number)
        return Report(
            **told,
            ready=tuple(sorted({record.tier_of(change) for change in waiting})),
            waiting=Counter(
                present_name(place.label, orders.memo.aliases) or place.label for place in places
            ),
            waited=self._waited(waiting),
            arriving=self._scanner.arriving,
            learnt=sum(
                key not in record.entries or record.entries[key].is_usable for key in record.model.places
            ),
            unusable=unusable,
            set_aside={batch.number: len(record.remaining(batch)) for batch in outside},
        )

    def _of_batches(self) -> dict[str, Any]:
        record = self._record
        sealer = self._sealer
        sealed = sealer.sealed()
        listed = [record.batches[name] for name in record.orders.batches]
        # While files are on the move, or the folder is not there, a photo that is missing may yet return.
        trusts_folder = not (self._scanner.arriving or self._scanner.fault)
        loose = (batch for batch in listed if batch.is_pending and not batch.total and trusts_folder)
        retries = ((batch.id, sealer.retry_tier(batch)) for batch in listed if batch.state == "to retry")
        uncopied = [batch for batch in listed if not record.orders.batches[batch.id].has_copy]
        return {
            "sealed": sealed and sealer.summary(sealed),
            "lost": tuple(map(self._as_lost, record.lost()[:_MOST_LOST])),
            "copies": self._copies([sealed] if sealed else uncopied),
            "corrected": tuple(batch.id for batch in loose if not record.remaining(batch)),
            "outdated": tuple(batch.id for batch in sealer.outdated(trusts_folder)),
            "unrepeatable": tuple(batch.id for batch in sealer.unrepeatable(self._has_reply)),
            "retries": {name: tier for name, tier in retries if tier is not None},
            "erasing": tuple(sorted({record.tier_of(change) for change in sealer.erasures()})),
            "rebuild": tuple(sorted(sealer.tiers_to_rebuild())),
        }

    def _private_offer(self) -> dict[str, Any]:
        """In the place of every count: whether so many photos wait, or for so long, that they should go."""
        record = self._record
        if record.privacy.adds_noise:
            waiting = record.waiting()
            steps = len(waiting) // counting_step(record.privacy)
            return {"ready": (record.orders.tier,) * self._is_enough(waiting), "steps": steps}
        if not (self._scanner.arriving or record.orders.update):  # what is held out cannot hide other photos
            taken = len(record.entries)
            self._sealer.take_in(_SECONDS_OF_READING)
            self._due_at = 0 if len(record.entries) > taken else math.inf
        waiting = [change for change in record.waiting() if change.is_trained]
        tiers = sorted({record.tier_of(change) for change in waiting})
        sendable = {tier: self._sealer.sendable(tier) for tier in tiers}
        going = {change.key for changes in sendable.values() for change in changes}
        unhidden = (change for change in waiting if change.key not in going and change.key in record.entries)
        self._warn_of(
            "wait for more of their classes, so that a secure total hides them", (c.key for c in unhidden)
        )
        kinds = {"corrections" if change.old else "new photos" for change in waiting if change.new}
        if any(map(record.is_erasure, record.differences)):
            kinds.add("erasures")
        if any(not (change.new or record.is_erasure(change)) for change in waiting):
            kinds.add("retired photos")
        return {
            "ready": tuple(t for t in tiers if self._is_enough(sendable[t])),
            "waits": tuple(sorted(kinds)),
        }

    def _is_enough(self, changes: Sequence[Change]) -> bool:
        orders = self._record.orders
        if not changes:
            return False
        seconds_left = math.inf if orders.max_wait is None else orders.max_wait - self._waited(changes)
        if seconds_left > 0:
            self._due_at = min(self._due_at, time.time() + seconds_left)
        return seconds_left <= 0 or (len(changes) >= orders.min_photos and not self._scanner.arriving)

    def _waited(self, changes: Sequence[Change]) -> float:
        """Seconds since the first came. A clock that was set back must not make them wait the longer."""
        files = self._record.files
        times = (files[key].since if key in files else 0 for key, *_ in changes)
        return max((abs(time.time() - since) for since in times), default=0)

    def _as_lost(self, batch: Batch) -> LostBatch:
        assert batch.state != "sealed"
        summary = self._sealer.summary(batch)
        return LostBatch(
            summary=summary, number=batch.number, state=batch.state, was_learnt=batch.is_restored
        )

    def _copies(self, batches: Iterable[Batch]) -> dict[str, str]:
        copies: dict[str, str] = {}
        for batch in batches:
            if sum(map(len, copies.values())) > _MOST_COPY_BYTES:
                break
            copies[batch.id] = self._lockbox.seal(batch.to_bytes(), batch.id)
        return copies

    def _has_reply(self, batch: str) -> bool:
        return (self._folder / NOISY_FOLDER / f"{batch}.safetensors").exists()

    def _warn_of_files(self) -> int:
        """Name the files that are not learnt as they stand, and return how many of them are unusable."""
        record = self._record
        files = record.files
        query = "SELECT path FROM files WHERE key IS NULL"
        unreadable = [self._scanner.path_of(path) for (path,) in record.database.execute(query)]
        fault = "cannot be read, and wait until they change"
        self._scanner.warn(fault, f"These photos {fault}: {listing(unreadable)}." if unreadable else "")
        ambiguous = [key for key, file in files.items() if file.is_ambiguous]
        featureless = [key for key in files if key in record.entries and not record.entries[key].is_usable]
        self._warn_of("have copies in other classes, and wait until one class has them", ambiguous)
        self._warn_of("get no usable features from the encoders, and are left out", featureless)
        self._warn_of("were forgotten, and are left out", files.keys() & record.forgotten.keys())
        retired = (key for key, file in files.items() if record.class_of(file.label) is None)
        self._warn_of("are of retired classes, and are left out", retired)
        if record.privacy.adds_noise:
            sent = {key: new for batch in record.batches.values() for key, _, new in batch.changes if new}
            spent = [key for key in files if record.is_spent(key)]
            moved = (key for key in spent if key in sent and record.is_moved(key, sent[key]))
            self._warn_of("were moved after they were sent with noise, and keep their first class", moved)
            replaced = (batch for batch in record.batches.values() if batch.state == "replaced")
            known = sent.keys() - {key for batch in replaced for key, *_ in batch.changes}
            earlier = (key for key in spent if key not in known and key not in record.model.places)
            self._warn_of("were sent with noise before, and are not sent again", earlier)
        return len(unreadable) + len(ambiguous) + len(featureless) + self._scanner.passed_over

    def _warn_of(self, fault: str, keys: Iterable[bytes]) -> None:
        names = listing(self._paths(keys))
        self._scanner.warn(fault, names and f"These photos {fault}: {names}.")

    def _paths(self, keys: Iterable[bytes]) -> list[Path]:
        files = self._record.files
        return [
            self._scanner.path_of(path) for path in sorted(files[key].path for key in keys if key in files)
        ]

    def _write_reviews(self) -> None:
        """A list of files for each batch that waits for a person. The server never learns a file's name."""
        folder = self._folder / REVIEW_FOLDER
        texts = {}
        for batch in self._record.batches.values():
            if batch.state in ("held", "set aside"):
                paths = self._paths(change.key for change in self._record.remaining(batch))
                path = folder / f"batch-{batch.number}.txt"
                texts[path] = "".join(printable(str(file)).replace("\n", "\\n") + "\n" for file in paths)
                self._scanner.warn(
                    batch.id, f"Batch {batch.number} is {batch.state}. {path} lists its photos."
                )
        for path in set(folder.glob("batch-*.txt")) - texts.keys():
            path.unlink()
        for path, text in texts.items():
            if not path.exists() or path.read_bytes() != text.encode():
                make_private_folder(folder)
                write_text(path, text)
