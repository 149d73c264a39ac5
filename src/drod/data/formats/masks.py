"""Segmentation masks: images of two or three values that are named after a photo of the same size."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drod.data.decode import quiet_pillow
from drod.data.file_tree import Folder
from drod.data.formats.folder_names import is_container, is_for_masks
from drod.data.names import ROLES, folder_path, words

# The share of its pixels that an image's three commonest values cover. Smoothed outlines take the rest.
_FLAT, _NOT_FLAT = 0.95, 0.9
_JPEG_NOISE = 12
_SAMPLE, _NAMES_SAMPLED = 4, 16
_MOST_PARTNERS = 16
_SIDE = 64


class _Look(NamedTuple):
    size: tuple[int, int]
    flatness: float


class _Stem(NamedTuple):
    plain: tuple[str, ...]
    """The words of a name that a mask shares with its photo: `mask_7`, `img_7` and `7_mask_2` all give 7."""
    ending: str
    """What sets a mask's name apart from its photo's, if anything does."""
    is_marked: bool

    @property
    def shorter(self) -> tuple[str, ...]:
        return self.plain[:-1] if self.ending else self.plain


def set_masks_aside(tree: Folder) -> None:
    """Move the masks from each folder's `images` to its `masks`.

    Images that lie together and are named alike are of one kind, and a few of each kind are looked at.
    """
    pairing = _Pairing(tree)
    for folder in filter(pairing.may_hold_masks, tree.walk()):
        kinds = defaultdict(list)
        for image, stem, photos in pairing.pairs(folder):
            kinds[image.suffix, stem.ending].append((image, photos))
        for pairs in kinds.values():
            sample = pairs[:: len(pairs) // _SAMPLE + 1]
            if 2 * sum(_is_mask(*pair) for pair in sample) > len(sample):
                folder.masks += [image for image, _ in pairs]
        if masks := set(folder.masks):
            folder.images = [image for image in folder.images if image not in masks]


class _Pairing:
    """Finds the photos that an image may be named after.

    A namesake in another folder is most often another class's photo. It counts if a name sets the two apart,
    as `masks` does for a mask or `images` for a photo. Below the outermost folders, so do a mask's pixels.
    """

    def __init__(self, tree: Folder) -> None:
        paths = {folder: folder_path(folder.path, tree.path) for folder in tree.walk() if folder.images}
        self._marks = {folder: set(filter(is_for_masks, names)) for folder, names in paths.items()}
        self._containers = {folder: set(filter(is_container, names)) for folder, names in paths.items()}
        self._all_containers = set().union(*self._containers.values())
        shared = set.intersection(*map(set, paths.values())) if paths else set()
        self._names = {
            folder: {name for name in names if name.casefold() not in ROLES} - shared
            for folder, names in paths.items()
        }

    def may_hold_masks(self, folder: Folder) -> bool:
        """A quick test, which spares most folders the rest."""
        if not (images := folder.images):
            return False
        sample = images[:: len(images) // _NAMES_SAMPLED + 1] + images[1:2]
        return (
            self._is_named_apart(folder)
            or len({image.stem for image in images}) < len(images)
            or any(_stem(image).ending for image in sample)
            or self._looks_apart(folder)
        )

    def pairs(self, folder: Folder) -> Iterator[tuple[Path, _Stem, list[Path]]]:
        stems, beside = {image: _stem(image) for image in folder.images}, defaultdict(list)
        for image, stem in stems.items():
            beside[stem.plain].append(image)
        is_named_apart, looks_apart = self._is_named_apart(folder), self._looks_apart(folder)
        for image, stem in stems.items():
            photos = [*beside[stem.plain][:_MOST_PARTNERS], *beside[stem.shorter][:_MOST_PARTNERS]]
            if is_named_apart or looks_apart or stem.is_marked:
                photos += [
                    photo
                    for other, photo in self._by_stem.get(stem.plain, ())
                    if stem.is_marked
                    or self._marks[folder] - self._marks[other]
                    or self._containers[other] - self._containers[folder]
                    or (looks_apart and self._names[folder] & self._names[other])
                ]
            if photos := [photo for photo in photos if photo != image]:
                yield image, stem, photos

    def _is_named_apart(self, folder: Folder) -> bool:
        return bool(self._marks[folder] or self._all_containers - self._containers[folder])

    def _looks_apart(self, folder: Folder) -> bool:
        """Whether it is an inner folder whose images seem to have nothing but two or three values."""
        ends = folder.images[0], folder.images[-1]
        if len(self._names[folder]) < 2 or ends[0].suffix.casefold() in (".jpg", ".jpeg"):
            return False
        return all(look and look.flatness == 1 for look in map(_look, ends))

    @cached_property
    def _by_stem(self) -> dict[tuple[str, ...], list[tuple[Folder, Path]]]:
        """A few images of each name, from the folders whose names say least of masks."""
        found = defaultdict[tuple[str, ...], list[tuple[Folder, Path]]](list)
        for folder in sorted(
            self._marks, key=lambda own: (len(self._marks[own]), -len(self._containers[own]))
        ):
            for image in folder.images:
                stem = _stem(image)
                if not stem.is_marked and len(found[stem.plain]) < _MOST_PARTNERS:
                    found[stem.plain].append((folder, image))
        return found


def _stem(image: Path) -> _Stem:
    own = [token for word in words(image.stem) for token in re.findall(r"\d+|\D+", word)]
    marks = [place for place, word in enumerate(own) if is_for_masks(word)]
    plain = own[: marks[0]] if marks and marks[0] else own[bool(marks) :]
    ending = own[marks[0]] if marks else "".join(word for word in own[1:][-1:] if word.isalpha())
    return _Stem(tuple(word for word in plain if not is_container(word)), ending, bool(marks))


def _is_mask(image: Path, photos: list[Path]) -> bool:
    if not (own := _look(image)) or own.flatness < _FLAT:
        return False
    return any(look and look.size == own.size and look.flatness < _NOT_FLAT for look in map(_look, photos))


def _look(image: Path) -> _Look | None:
    with suppress(OSError):
        status = image.stat()
        return _remembered_look(image, status.st_size, status.st_ctime_ns)
    return None


@lru_cache(maxsize=2**16)
def _remembered_look(path: Path, *_stamp: int) -> _Look | None:
    """A watched folder is listed every few seconds."""
    from PIL import Image

    from drod.data.pixels import UnreadableError, viewable_rgb

    with suppress(UnreadableError), quiet_pillow():
        image = viewable_rgb(path)
        grey = np.array(image.resize((_SIDE, _SIDE), Image.Resampling.NEAREST).convert("L"))
        if grey.max() > 255 - _JPEG_NOISE:
            grey[grey < _JPEG_NOISE], grey[grey > 255 - _JPEG_NOISE] = 0, 255
        return _Look(image.size, np.sort(np.bincount(grey.ravel()))[-3:].sum() / grey.size)
    return None
