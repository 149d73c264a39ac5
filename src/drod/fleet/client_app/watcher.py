"""The photos of a client under `--watch`: it sets its record against the server's at each handshake."""

import shutil
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import remove_partial_files
from drod.data.aliases import places_among
from drod.data.dataset import Mask
from drod.data.names import tidy
from drod.exchange.messages import Plan
from drod.exchange.orders import Orders
from drod.exchange.payload import under
from drod.fleet import gate, wire
from drod.fleet.client_app.app import CannotTakePart
from drod.fleet.client_app.erasure import erase_traces
from drod.fleet.client_app.reporter import FORGOTTEN_COPY, Reporter
from drod.fleet.client_app.review import review_inbox
from drod.fleet.client_app.secure import SHARES_FOLDER
from drod.fleet.folders.reading import ClientFolder
from drod.fleet.model_patch import apply_patch
from drod.fleet.wire import Report
from drod.inbox.batches import INHERITED, Batch, Change, Place
from drod.inbox.copies import Lockbox
from drod.inbox.database import open_for_service, read_note, write_note
from drod.inbox.photos import StoredPhotos
from drod.inbox.record import Record
from drod.inbox.scanner import Scanner, pixel_key
from drod.inbox.sealing import Sealer
from drod.privacy.fixed_point import Arrays
from drod.runs import ENCODERS_FOLDER, ONNX_FILE, RUNS_FOLDER
from drod.runs.client_folder import run_folder
from drod.runs.forgotten import FORGOTTEN_FILE, add_forgotten, read_forgotten
from drod.runs.held_out import has_held_out, read_held_out
from drod.runs.learner import Client, HeldOutLabels
from drod.settings import Settings

_KEY_BYTES = 16
_MOST_TESTED = 500
_TESTED_AT_ONCE = 32


class Watcher:
    """The `PhotoSource` of a client that watches. Its record is opened at the first handshake."""

    watches = True

    def __init__(
        self,
        folder: Path,
        client: Client,
        keeps_sums: bool,
        scanner: Scanner,
        display: Display,
        on_install: Callable[[], None],
    ) -> None:
        """`keeps_sums` is the learner's `KEEPS_SUMS`. `on_install` is called for each new `model.onnx`."""
        self._on_install = on_install
        self._folder = folder
        self._client = client
        self._keeps_sums = keeps_sums
        self._scanner = scanner
        self._display = display
        self._service = ""
        self._told = Report()
        """What the server last heard."""

        self._told_of: object = None
        """The circumstances of that."""

        self._forgotten_stamp: str | None = None
        self._is_review_due = False
        for place in (folder, folder / ENCODERS_FOLDER):
            remove_partial_files(place)

    def close(self) -> None:
        if self._service:
            self._record.database.close()

    def introduce(self, handshake: wire.Handshake, settings: Settings) -> Report:
        orders = handshake.orders
        assert orders
        if orders.service != self._service:
            self._open(orders, settings, handshake.name)
        record = self._record
        record.privacy = settings.privacy  # the server may have listed more classes
        if settings.privacy.adds_noise:
            names = (
                *map(tidy, settings.privacy.classes),
                *orders.memo.aliases,
                *orders.memo.aliases.values(),
            )
            self._scanner.listed_classes = list(dict.fromkeys(filter(None, names)))
        self._take_back_forgotten(orders)
        self._scan()  # first, or what was deleted while it was away would count as corrected after a rollback
        record.follow(orders, self._open_copies(orders))
        if not record.lacking():
            self._inherit()
            record.note_files()
            self._sealer.seal(self._test_labels)
            record.tidy()
            self._prune()
        self._told = self._report()
        return self._told

    def data_for(self, plan: Plan) -> tuple[Plan, StoredPhotos]:
        self._run = plan.run
        self._photos = StoredPhotos(self._record, plan, self._sealer.sealed())
        return plan.model_copy(update={"ancestors": self._parents()}), self._photos

    def are_held_out_new(self, held_out: HeldOutLabels) -> Mask:
        return self._photos.held_out.is_new

    def has_photos_in_model(self) -> bool:
        return bool(self._record.model.places)

    def may_repeat(self, sum_name: str) -> bool:
        share = self._record.orders.share
        return bool(share and share.total and sum_name == f"{self._service}-{share.total}")

    def on_final_model(self, message: wire.FinalModel, arrays: Arrays) -> None:
        """Install `model.onnx`. The note comes last, so a client that is killed before it asks again."""
        apply_patch(under("onnx", arrays), self._folder / ENCODERS_FOLDER, self._folder / ONNX_FILE)
        self._on_install()
        installed = f"{message.version} {self._run} {self._record.orders.tier}"
        write_note(self._record.database, "model", f"{_stamp(self._folder / ONNX_FILE)}/{installed}")
        self._told = self._told.model_copy(update={"version": message.version, "run": self._run})
        self._is_review_due = self._client.settings.calibrates
        self._display.note(f"Version {message.version} is in service: {self._folder / ONNX_FILE}.")

    def has_news(self) -> bool:
        if not self._service or self._record.orders.update or not self._scanner.is_due():
            return False
        has_changed = self._scan()
        if self._is_review_due:  # only now, when the server waits for nothing
            self._is_review_due = False
            side = self._client.settings.data.image_size
            review_inbox(self._folder, self._record, self._scanner, self._client.installed(), side)
        if not (has_changed or self._reporter.is_due() or self._told_of != self._circumstances()):
            return False
        if has_changed and not self._record.lacking():
            self._inherit()
            self._record.tidy()
        return self._report().model_copy(update={"waited": self._told.waited}) != self._told

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise DrodError(
                f"Cannot use the record in {self._folder}: {error}. Make room on its disk, or restore it."
            ) from error

    def _open(self, orders: Orders, settings: Settings, name: str) -> None:
        self.close()
        self._service = ""
        database = open_for_service(self._folder, orders.service, settings, self._display)
        # Read again: this process may have a right or a decoder that the last lacked.
        database.execute("DELETE FROM files WHERE key IS NULL")
        # From the key, so that a copy of the folder from before this moment can open the server's copies too.
        if not (secret := read_note(database, "secret")):
            write_note(database, "secret", secret := ClientFolder(self._folder).secret())
        self._lockbox = Lockbox(secret)
        self._record = Record(database, settings, self._keeps_sums, self._scanner.read)
        self._service = orders.service
        self._forgotten_stamp = None
        if settings.privacy.adds_noise:
            self._record.spent = self._client.spent_keys()
        self._sent_before = self._client.sent_keys(orders.inherited_batches) if self._record.is_exact else {}
        self._sealer = Sealer(self._record)
        self._reporter = Reporter(self._folder, self._record, self._sealer, self._scanner, self._lockbox)
        self._display.note(f"Watching {settings.data.source} as {name}.")

    def _scan(self) -> bool:
        """Take in what has changed in the folder, and what `drod forget` has done. Returns whether any."""
        record = self._record
        has_changed = self._scanner.scan(record.database)
        if (stamp := _stamp(self._folder / FORGOTTEN_FILE)) != self._forgotten_stamp:
            record.forgotten = read_forgotten(self._folder)
            record.reload()
            erase_traces(self._folder, self._client.settings, record.forgotten)
            # An update under way may write what it has in memory, so the traces are then erased again.
            self._forgotten_stamp = None if record.orders.update and record.forgotten else stamp
            has_changed = True
        elif has_changed:
            record.refresh()
        if has_changed:
            record.note_files()
        return has_changed

    def _take_back_forgotten(self, orders: Orders) -> None:
        if not orders.forgotten:
            return
        content = self._unlock(orders.forgotten, FORGOTTEN_COPY)
        keys = {content[start : start + _KEY_BYTES] for start in range(0, len(content), _KEY_BYTES)}
        if not keys <= read_forgotten(self._folder).keys():
            add_forgotten(self._folder, keys)

    def _open_copies(self, orders: Orders) -> list[Batch]:
        lacking = [name for name in orders.batches if name not in self._record.batches]
        if any(not orders.batches[name].has_copy for name in lacking):
            raise _lost_record()
        return [
            Batch.from_bytes(self._unlock(orders.copies[name], name))
            for name in lacking
            if name in orders.copies
        ]

    def _unlock(self, sealed: str, name: str) -> bytes:
        if (content := self._lockbox.open(sealed, name)) is None:
            raise _lost_record()
        return content

    def _inherit(self) -> None:
        """Take over what is known of the run that the service began from: once, its held-out images."""
        record = self._record
        orders = record.orders
        runs = (run_folder(self._folder, run) for run in orders.inherited)
        if INHERITED not in record.batches and (run := next(filter(has_held_out, runs), None)):
            held_out = read_held_out(run)
            keys = list(map(pixel_key, held_out.images))
            places = (Place(orders.first_classes[label], "held out") for label in held_out.labels)
            record.inherit(
                dict(zip(keys, places, strict=True)), dict(zip(keys, held_out.images, strict=True))
            )
        if found := record.among_inherited({*record.files, *record.forgotten}, self._sent_before):
            record.inherit(found, {})

    def _test_labels(self, new: Sequence[Change]) -> str:
        """Why the installed model's answers put the labels of the `new` photos in doubt, if they do."""
        record = self._record
        orders = record.orders
        if not (orders.accuracy and self._installed_version()[1]):
            return ""
        names = {key: place.label for key, _, place in new if place}
        known = places_among(list(names.values()), list(orders.accuracy), orders.memo.aliases) >= 0
        tested = [key for key, is_known in zip(names, known, strict=True) if is_known][:_MOST_TESTED]
        if not (tested := [key for key in tested if record.table.load(key, record.files.get(key), None)]):
            return ""
        starts = range(0, len(tested), _TESTED_AT_ONCE)
        classes, _, outputs_of = self._client.installed()
        batches = (record.table.pixels(tested[start : start + _TESTED_AT_ONCE]) for start in starts)
        logits = np.concatenate([outputs_of(images).scores for images in batches])
        labels = places_among([names[key] for key in tested], classes, orders.memo.aliases)
        expected = np.array([orders.accuracy.get(name, 0) for name in classes])
        if not (doubt := gate.doubt_labels(logits[labels >= 0], labels[labels >= 0], expected)):
            return ""
        return doubt.describe(classes, with_counts=not record.privacy.is_on)

    def _parents(self) -> tuple[str, ...]:
        """After a restore of either side, the latest state that is here stands in for the one that is not."""
        orders = self._record.orders
        if self._has_parent():
            return orders.parents
        runs = [run for run in self._own_runs() if run.name != orders.update]
        runs.sort(key=lambda run: run.stat().st_mtime, reverse=True)
        return (*(run.name for run in runs), *orders.parents)

    def _has_parent(self) -> bool:
        parents = [run for run in self._record.orders.parents if run.startswith(self._service)]
        return self._keeps_sums or all(run_folder(self._folder, run).exists() for run in parents)

    def _own_runs(self) -> list[Path]:
        return list((self._folder / RUNS_FOLDER).glob(f"{self._service}*"))

    def _prune(self) -> None:
        """Delete what no update and no rollback can need."""
        orders = self._record.orders
        for run in self._own_runs() if self._has_parent() else ():
            if run.name not in (*orders.kept, orders.update):
                shutil.rmtree(run)
        for run in (self._folder / SHARES_FOLDER).glob(f"{orders.service}?*"):
            if run.name != orders.update:
                shutil.rmtree(run)

    def _report(self) -> Report:
        version, run = self._installed_version()
        self._told_of = self._circumstances()
        return self._reporter.report().model_copy(update={"version": version, "run": run})

    def _circumstances(self) -> object:
        return (
            self._scanner.arriving,
            self._scanner.passed_over,
            self._scanner.fault,
            self._installed_version(),
        )

    def _installed_version(self) -> tuple[int, str | None]:
        """The number and the run of `model.onnx`, unless the file or the tier has changed since."""
        stamp, _, model = read_note(self._record.database, "model").partition("/")
        if not model or stamp != _stamp(self._folder / ONNX_FILE):
            return 0, None
        version, run, *tier = model.split()
        return int(version), run if tier == [str(self._record.orders.tier)] else None


def _stamp(path: Path) -> str:
    return f"{path.stat().st_size} {path.stat().st_mtime_ns}" if path.is_file() else ""


def _lost_record() -> CannotTakePart:
    return CannotTakePart(
        "This client has no record of some of its batches, and cannot read the server's copy, so it would "
        "count their photos twice. Copy watch/ from its earlier folder. If that is gone, revoke this name, "
        "and enrol the client under another with drod fleet add."
    )
