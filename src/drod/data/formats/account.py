"""Accounts for every file in a folder: what a reading leaves out, and whether that is too much."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from drod._utils.errors import listing
from drod.data.catalog import shown
from drod.data.file_tree import Folder
from drod.data.formats import foreign
from drod.data.formats.folder_names import is_unlabelled
from drod.data.formats.folders import TINY_IMAGENET_LABELS
from drod.data.names import folder_path, role_in_any_spelling

_MANY_LOST = 0.25


class Account(NamedTuple):
    notes: list[str]
    used: int
    lost: int
    """The images that are left out although no name says that they are unlabelled, or for testing."""
    unread: tuple[int, str]
    """How many files are in a foreign format and have no image of their name, and what they are."""

    def fault(self, subject: str) -> str:
        """A sentence or more on `subject`, if most of the data is left out."""
        start = f"{subject} gives {self.used:,} images, and leaves out"
        if self.unread[0] > self.used:
            return f"{start} {self.unread[0]:,} files. {self.unread[1]}"
        if self.lost > self.used:
            return f"{start} {self.lost:,} or more. {self.notes[0]}"
        return ""

    def warnings(self) -> list[str]:
        lost = (
            f"{self.lost:,} images have no label, and are left out. data.layout says where labels come from."
        )
        unread = f"{self.unread[0]:,} files are left out. {self.unread[1]}"
        return [
            text
            for text, count in ((lost, self.lost), (unread, self.unread[0]))
            if count > _MANY_LOST * self.used
        ]


def take_account(tree: Folder, used: Collection[Path], tables: Collection[Path]) -> Account:
    """For a reading of `tree` that has the images `used`, and takes its labels from `tables` if any."""
    folders, images = list(tree.walk()), tree.all_images()
    unlabelled = [path for path in images if path not in used]
    others = [
        path
        for folder in folders
        for path in folder.other_files
        if path not in used and path not in tables and path.name != TINY_IMAGENET_LABELS
    ]
    skipped = {
        "Images without a label": unlabelled,
        "Thumbnails": [path for folder in folders for path in folder.thumbnails],
        "The photos' masks": [path for folder in folders for path in folder.masks if path not in used],
        "Files that are not images": others,
    }
    notes = [
        f"{kind} are left out: {listing(shown(path, tree.path) for path in paths)}."
        for kind, paths in skipped.items()
        if paths
    ]
    counts = Counter(path.parent for path in unlabelled if role_in_any_spelling(path.stem) != "test")
    lost = sum(
        count
        for folder, count in counts.items()
        if not any(
            is_unlabelled(name) or role_in_any_spelling(name) in ("test", "val")
            for name in folder_path(folder, tree.path)
        )
    )
    stems = {image.stem for image in images} if others else set()
    return Account(
        notes, len(used), lost, foreign.unread_formats([path for path in others if path.stem not in stems])
    )
