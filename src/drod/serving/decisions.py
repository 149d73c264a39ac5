"""Moves photos into their classes' folders, and back. No file is ever deleted or overwritten."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from pydantic import BaseModel

from drod._utils.errors import DrodError
from drod._utils.files import make_folder, read_json, write_text
from drod.serving.folder import Listing, Photo, content_of, is_inside

JOURNAL_FILE = ".drod-labelling.json"
JOURNAL_FORMAT = 1

_MOST_UNDONE = 100


class Move(BaseModel):
    """Paths are inside the photos' folder. They are equal if the photo's label was confirmed."""

    source: str
    target: str
    content: str


class Decision(BaseModel):
    label: str
    moves: list[Move]
    new_folders: list[str] = []
    """Those that undoing removes, since an empty folder would still be offered as a class."""


class Journal(BaseModel):
    format: int = JOURNAL_FORMAT
    decisions: list[Decision] = []
    confirmed: dict[str, str] = {}
    """The label that a person has seen and kept, by the photo's `content`."""


class Decisions:
    """The journal is written before the files move, so a decision that was cut short can be undone too."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._path = root / JOURNAL_FILE
        hint = "Delete it. Only the earlier decisions can then no longer be undone."
        self._journal = (
            read_json(self._path, JOURNAL_FORMAT, Journal, hint) if self._path.exists() else Journal()
        )

    @property
    def last(self) -> Decision | None:
        return self._journal.decisions[-1] if self._journal.decisions else None

    def is_confirmed(self, photo: Photo) -> bool:
        return self._journal.confirmed.get(photo.content) == photo.label

    def decide(self, listing: Listing, photos: Sequence[Photo], label: str | None) -> None:
        """Give `photos` the class `label`, or with None confirm the labels that they have."""
        taken: set[Path] = set()
        moves = []
        for photo in photos:
            target = source = self._root / photo.name
            if not self._is_as_listed(source, photo.content):
                raise DrodError(f"{photo.name} has just been moved or changed, so nothing was decided.")
            if label and label != photo.label:
                target = _free_name(listing.folder_for(label, photo.is_for_testing) / source.name, taken)
            taken.add(target)
            moves.append(Move(source=photo.name, target=self._name_of(target), content=photo.content))
        new_folders = sorted({self._name_of(path.parent) for path in taken if not path.parent.exists()})
        decision, journal = Decision(label=label or "", moves=moves, new_folders=new_folders), self._journal
        self._write(
            [*journal.decisions, decision][-_MOST_UNDONE:],
            journal.confirmed
            | {photo.content: photo.label for photo in photos if label in (None, photo.label)},
        )
        for photo, move in zip(photos, moves, strict=True):
            if label and move.source != move.target:
                _move(self._root / move.source, self._root / move.target)
                listing.note_move(photo, self._root / move.target, label)

    def undo(self) -> int:
        """Take the last decision back. Returns how many of its photos were still where it had put them."""
        if not (decision := self.last):
            raise DrodError("There is nothing to undo.")
        undone = 0
        for move in decision.moves:
            source, target = self._root / move.source, self._root / move.target
            if not (self._is_as_listed(target, move.content) and is_inside(source, self._root)):
                continue
            undone += 1
            if source != target:
                _move(target, _free_name(source, set()))
        for name in decision.new_folders:
            if is_inside(self._root / name, self._root):
                with suppress(OSError):  # it has gained other files
                    (self._root / name).rmdir()
        kept = {move.content for move in decision.moves if move.source == move.target}
        confirmed = {key: label for key, label in self._journal.confirmed.items() if key not in kept}
        self._write(self._journal.decisions[:-1], confirmed)
        return undone

    def _is_as_listed(self, path: Path, content: str) -> bool:
        return path.is_file() and is_inside(path, self._root) and content_of(path) == content

    def _name_of(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def _write(self, decisions: list[Decision], confirmed: dict[str, str]) -> None:
        journal = Journal.model_construct(decisions=decisions, confirmed=confirmed)
        # Through json, which can write the names of files that are not UTF-8.
        write_text(self._path, json.dumps(journal.model_dump()))
        self._journal = journal


def _free_name(wanted: Path, taken: set[Path]) -> Path:
    numbered = (wanted.with_stem(f"{wanted.stem} ({number})") for number in count(2))
    return next(path for path in chain([wanted], numbered) if path not in taken and not os.path.lexists(path))


def _move(source: Path, target: Path) -> None:
    """Claims the name first, since renaming would replace a file that has just appeared."""
    try:
        make_folder(target.parent)
        target.touch(exist_ok=False)
        try:
            source.replace(target)
        except OSError:
            target.unlink()
            raise
    except OSError as error:
        raise DrodError(f"Cannot move {source} to {target}: {error.strerror}.") from error
