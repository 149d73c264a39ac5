"""The photos in a folder that is being labelled, and the folder that each class has in it."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from drod._utils.errors import DrodError, printable
from drod.data import file_tree
from drod.data.formats.folder_paths import by_top_folders
from drod.data.names import ROLES, known_spellings, tidy
from drod.settings.data import DataSettings

_DEFAULTS = DataSettings()
_LONGEST_NAME_BYTES = 200
# Windows allows none of these, and folders of photos get copied there.
_NOT_IN_NAMES = re.compile(r'[<>:"/\\|?*\n]|^\.|\.$')


class Photo(NamedTuple):
    name: str
    """Its path inside the folder."""

    content: str
    """Changes when the file does, and stays when the file is moved."""

    label: str
    """Empty if the photo is in no class."""

    is_for_testing: bool = False

    @property
    def id(self) -> str:
        """How the page names it, so that the page never sends a path."""
        return hashlib.blake2b(os.fsencode(f"{self.content}/{self.name}"), digest_size=10).hexdigest()


@dataclass
class Listing:
    root: Path
    settings: DataSettings
    photos: dict[str, Photo]
    """By id, in the order of their files."""

    class_folders: dict[tuple[str, bool], Path]
    """By the class's name, and by whether the folder is for testing."""

    new_folders: dict[bool, Path]
    """Where a new class's folder goes, likewise."""

    def classes(self) -> set[str]:
        return {label for label, _ in self.class_folders}

    def folder_for(self, label: str, is_for_testing: bool) -> Path:
        folder = self.class_folders.get((label, is_for_testing)) or self.new_folders[is_for_testing] / label
        if not is_inside(folder, self.root):
            raise DrodError(f"{label} is a link that leads out of the photos' folder. Choose another name.")
        return folder

    def note_move(self, photo: Photo, target: Path, label: str) -> None:
        """Follow a move at once, since listing a large folder again takes a second."""
        self.photos.pop(photo.id, None)
        moved = photo._replace(name=target.relative_to(self.root).as_posix(), label=label)
        self.photos[moved.id] = moved
        if label:
            self.class_folders.setdefault((label, photo.is_for_testing), target.parent)

    def class_name(self, typed: str, known: set[str]) -> str:
        """The class that `typed` means, in the spelling of the folders or else of the `known` classes."""
        name = tidy(typed)
        if (spelled := known_spellings([name], self.classes())[name]) in self.classes():
            return spelled
        name = known_spellings([name], known)[name]
        if not name or _NOT_IN_NAMES.search(name) or printable(name) != name:
            raise DrodError(
                'A class becomes a folder, so its name cannot have <>:"/\\|?* or a dot at an end.'
            )
        if len(name.encode()) > _LONGEST_NAME_BYTES:
            raise DrodError(f"A class's name can have at most {_LONGEST_NAME_BYTES} bytes.")
        if not _reads_as_class(name, self.settings):
            raise DrodError(f"drod does not read a folder named {name} as a class. Choose another name.")
        return name


def list_photos(root: Path, settings: DataSettings = _DEFAULTS) -> Listing:
    """As a watching client reads `root`, but without what links lead to outside it."""
    tree = file_tree.scan(root, skips_thumbnails=False)
    splits = {
        ROLES[top.path.name.casefold()] != "train": top.path for top in tree.subfolders if top.is_split()
    }
    listing = Listing(root, settings, {}, {}, {False: root, True: root} | splits)
    for folder, place in by_top_folders(tree, settings).items():
        if not is_inside(folder.path, root):
            continue
        label, is_for_testing = (place.label, place.split == "test") if place else ("", False)
        if (
            label and (label, is_for_testing) not in listing.class_folders
        ):  # the walk gives a top folder first
            listing.class_folders[label, is_for_testing] = folder.path
        inside = folder.path.relative_to(root).as_posix()
        for path in file_tree.without_marked_thumbnails(folder.images):
            with suppress(OSError):  # it has just been moved
                if not path.is_symlink():
                    name = f"{inside}/{path.name}".removeprefix("./")
                    photo = Photo(name, content_of(path), label, is_for_testing)
                    listing.photos[photo.id] = photo
    return listing


def content_of(path: Path) -> str:
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def is_inside(path: Path, root: Path) -> bool:
    return path.resolve().is_relative_to(root.resolve())


def _reads_as_class(name: str, settings: DataSettings) -> bool:
    folder = file_tree.Folder(Path("photos", name))
    place = by_top_folders(file_tree.Folder(Path("photos"), subfolders=[folder]), settings).get(folder)
    return bool(place) and name.casefold() not in ROLES.keys() - {"train"} and not file_tree.is_hidden(name)
