"""Lists the images in a tree of folders, skipping system files and thumbnails."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from drod._utils.errors import DrodError
from drod.data.catalog import MAX_IMAGES
from drod.data.names import ROLES

MAX_DEPTH = 32
MAX_ENTRIES = 2 * MAX_IMAGES
MAX_WAYS = 32
"""How often links may lead to one folder. Folders that link to each other multiply the ways."""

# JPEG XL counts although it cannot be decoded, so that such photos are reported, not skipped.
IMAGE_SUFFIX = r"\.(?:jpe?g?|jfif|png|bmp|gif|tiff?|webp|p[bgpn]m|jp2|avif|hei[cf]|hif|jxl)"
IMAGE_NAME = re.compile(f".*{IMAGE_SUFFIX}", re.I | re.S)
# Sidecars are too many to look into, and camera raw files would open as their small TIFF preview.
_NEVER_AN_IMAGE = re.compile(r".*\.(txt|json|xml|xmp|csv|aae|parquet|npz|gz|dng|cr2|nef|arw)", re.I | re.S)
_SYSTEM_NAMES = {
    "$recycle.bin",
    "@__thumb",
    "@eadir",
    "__macosx",
    "__pycache__",
    "desktop.ini",
    "ehthumbs.db",
    "icon\r",
    "lost+found",
    "system volume information",
    "thumbs.db",
}
_THUMBNAIL_FOLDER = re.compile(r"_*thumb(nail)?s?", re.I)
_NEVER_A_CLASS = re.compile(r"_*thumbnails", re.I)
_THUMBNAIL_MARK = re.compile(r"^thumb(nail)?[-_.]|[-_.]thumb(nail)?$", re.I)


@dataclass(eq=False)
class Folder:
    """A folder's visible content, sorted by name."""

    path: Path
    images: list[Path] = field(default_factory=list)
    thumbnails: list[Path] = field(default_factory=list)
    masks: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)
    subfolders: list["Folder"] = field(default_factory=list)
    holds_outputs: bool = False
    """Whether drod wrote it, or some of what it holds: a run, a sweep or a report."""

    def walk(self) -> Iterator["Folder"]:
        yield self
        for subfolder in self.subfolders:
            yield from subfolder.walk()

    def all_images(self) -> list[Path]:
        return [image for folder in self.walk() for image in folder.images]

    def with_images(self) -> list["Folder"]:
        """The subfolders that have an image at any depth."""
        return [child for child in self.subfolders if any(folder.images for folder in child.walk())]

    def is_split(self) -> bool:
        """Whether it is plainly a split's folder. Without folders inside it, `train` is a class."""
        return self.path.name.casefold() in ROLES and bool(self.subfolders)


def find_images(paths: Sequence[Path]) -> list[Path]:
    """Expand `paths` to image files: a file stands for itself, a folder for all the images in it."""
    found = []
    for path in paths:
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
            raise DrodError(f"{path} does not exist. Give image files, or folders of them.")
        images = scan(path).all_images() if path.is_dir() else [path]
        if not images:
            raise DrodError(f"{path} holds no images. Check the path.")
        found += images
    return found


def scan(root: Path, skips_thumbnails: bool = True) -> Folder:
    """List everything under `root`, following links. What is a thumbnail depends on the files beside it."""
    entries_seen, ways = count(1), Counter[Path]()

    def visit(path: Path, ancestors: tuple[Path, ...]) -> Folder:
        if len(ancestors) > MAX_DEPTH:
            raise DrodError(f"{root} nests folders over {MAX_DEPTH} deep, which is the limit. Flatten it.")
        folder, lineage = Folder(path), (*ancestors, path.resolve())
        ways[lineage[-1]] += 1
        if ways[lineage[-1]] > MAX_WAYS:
            raise DrodError(
                f"Links in {root} lead to {lineage[-1]} in over {MAX_WAYS} ways, which is the limit. "
                "Remove the links between its folders."
            )
        with os.scandir(path) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        if ancestors and _is_output({entry.name for entry in entries}):
            return Folder(path, holds_outputs=True)
        for entry in entries:
            if next(entries_seen) > MAX_ENTRIES:
                raise DrodError(
                    f"{root} has over {MAX_ENTRIES:,} files, which is the limit. Use a part of it."
                )
            if is_hidden(entry.name):
                continue
            child = path / entry.name
            if not entry.is_dir():
                (folder.images if _is_image(child) else folder.other_files).append(child)
            elif child.resolve() not in lineage:  # a link back up leads to nothing new
                folder.subfolders.append(visit(child, lineage))
        outputs = [child for child in folder.subfolders if child.holds_outputs and not child.all_images()]
        folder.subfolders = [child for child in folder.subfolders if child not in outputs]
        folder.holds_outputs = bool(outputs)
        if skips_thumbnails:
            _separate_thumbnails(folder)
        return folder

    try:
        return visit(root, ())
    except OSError as error:
        raise DrodError(f"Cannot read {error.filename}: {error.strerror}. Repair or remove it.") from error


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _SYSTEM_NAMES


def _is_output(names: set[str]) -> bool:
    is_run = "config.toml" in names and not names.isdisjoint({"checkpoint", "results.json", ".lock"})
    return is_run or ".drod-report.json" in names or any(name.endswith(".sweep.json") for name in names)


def _is_image(path: Path) -> bool:
    if IMAGE_NAME.fullmatch(path.name):
        return True
    if _NEVER_AN_IMAGE.fullmatch(path.name) or not path.is_file():
        return False
    from drod.data.pixels import looks_like_an_image

    return looks_like_an_image(path)


def without_marked_thumbnails(images: Sequence[Path]) -> list[Path]:
    """Those of one folder's `images` that are not named as another's thumbnail."""
    stems = {image.stem for image in images}
    originals = ((image, _THUMBNAIL_MARK.sub("", image.stem)) for image in images)
    return [image for image, original in originals if original == image.stem or original not in stems]


def is_for_thumbnails(folder: Folder, may_be_class: bool) -> bool:
    return bool((_NEVER_A_CLASS if may_be_class else _THUMBNAIL_FOLDER).fullmatch(folder.path.name))


def _separate_thumbnails(folder: Folder) -> None:
    """Move thumbnails out of `folder.images`. A `thumbs` folder with no images beside it may be a class."""
    images = folder.images
    folder.images = without_marked_thumbnails(images)
    folder.thumbnails += sorted(set(images) - set(folder.images))
    small = [child for child in folder.subfolders if is_for_thumbnails(child, not folder.images)]
    if small and (folder.images or any(child not in small for child in folder.with_images())):
        for child in small:
            folder.thumbnails += child.all_images()
            folder.subfolders.remove(child)
