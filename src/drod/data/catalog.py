"""A dataset's files, labels and splits before any image is decoded. Every format returns a `Catalog`."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drod._utils.errors import DrodError, listing
from drod.data.names import Role, distinct_spellings, in_natural_order, known_spellings, one_spelling

MAX_IMAGES = 20_000_000
MAX_CLASSES = 100_000
MAX_PIXELS = 128_000_000
MAX_JPEG_PIXELS = 4 * MAX_PIXELS
MAX_SIDE = 1_000_000
MAX_FILE_BYTES = 2**30


class TooManySkippedError(DrodError):
    """More images would be left out than `data.max_skipped` allows."""


class Encoded(NamedTuple):
    """The bytes of an image file that is stored inside another file."""

    name: str
    content: bytes


Picture = Path | Encoded | NDArray[np.uint8]
"""An image file, or pixels as [H, W] or [H, W, C] with 2 to 4 channels."""


@dataclass(frozen=True)
class Part:
    """One split of a source. The sequences of names hold one entry for each image, empty for none."""

    labels: Sequence[str]
    pictures: Callable[[], Iterable[Picture]]
    """Reads the images in the order of `labels`. It is not called when they are cached."""
    files: Sequence[Path]
    """The files that hold the images. Their content and `member` are the cache key."""
    member: str = ""
    clients: Sequence[str] | None = None
    tasks: Sequence[str] | None = None
    groups: Sequence[str] | None = None
    ids: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """A table's columns that may say which images belong together, by their titles."""
    has_a_file_each: bool = False
    """Whether `files` lists the images themselves, in order."""


@dataclass(frozen=True)
class Catalog:
    train: Part | None
    test: Part | None
    classes: tuple[str, ...]
    """The classes that have images, in the source's own order if it has one."""
    empty_classes: tuple[str, ...]
    tasks: tuple[str, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    layout: str = ""
    """Where the labels come from, in a few words."""
    root: Path = Path()
    """Messages name files from here."""
    own_range: tuple[float, ...] = ()
    """Black and white of arrays whose scale was guessed from their values."""
    is_scale_guessed: bool = False
    """Also where the guess is a customary range, so that there is no `own_range`."""
    has_columns: bool = False
    """Whether the labels come from a table."""

    def parts(self) -> list[Part]:
        return [part for part in (self.train, self.test) if part]

    def name_of(self, row: int) -> str:
        """What messages call an image. Rows count through the training images and then the test images."""
        part, split = self.train, "training" if self.test else "source's"
        if not part or row >= len(part.labels):
            part, split, row = self.test, "test", row - (len(part.labels) if part else 0)
        assert part is not None
        if part.has_a_file_each:
            return shown(part.files[row], self.root)
        return f"{split} image {row + 1}".removeprefix("source's ")


def image_files(paths: Sequence[Path], labels: Sequence[str]) -> Part:
    return Part(labels, lambda: paths, paths, has_a_file_each=True)


def shown(path: Path, root: Path) -> str:
    """`path` from `root`, as one line of text that JSON can hold."""
    inside = path.relative_to(root) if path.is_relative_to(root) else path
    return os.fsencode(inside).decode(errors="backslashreplace").replace("\n", "\\n")


def make_catalog(
    source: object,
    parts: Mapping[Role, Part],
    *,
    declared_classes: Sequence[str] = (),
    tasks: Sequence[str] = (),
    notes: Sequence[str] = (),
    warnings: Sequence[str] = (),
    layout: str = "",
) -> Catalog:
    """Choose the splits that serve for training and for testing, and gather their classes."""
    train, test, val = (_unless_empty(parts.get(role)) for role in ("train", "test", "val"))
    if val and test:
        notes = [*notes, f"The {len(val.labels):,} validation images go unused, since there is a test split."]
    elif val:
        notes = [*notes, "The validation images serve as the test split, since there is no labelled one."]
        test = val
    if train and test:
        test = _relabelled(test, known_spellings(set(test.labels), train.labels))
    if train and train.clients:
        spelled = one_spelling(train.clients)
        if respelled := [f"{name} as {one}" for name, one in spelled.items() if name != one]:
            notes = [*notes, f"These clients have two spellings, and are read so: {listing(respelled)}."]
        train = replace(train, clients=[spelled[name] for name in train.clients])
        if test and test.clients:
            spelled = known_spellings(set(test.clients), spelled.values())
            test = replace(test, clients=[spelled[name] for name in test.clients])
    used = [part for part in (train, test) if part]
    if not used:
        raise DrodError(f"{source} holds no labelled images. Check the path.")
    require_few_enough(source, sum(len(part.labels) for part in used))
    present = set().union(*(part.labels for part in used))
    if len(present) > MAX_CLASSES:
        raise DrodError(
            f"{source} has {len(present):,} different labels, and the limit is {MAX_CLASSES:,}. "
            "Check that they are class names."
        )
    ordered = dict.fromkeys([*declared_classes, *in_natural_order(present)])
    classes = tuple(name for name in ordered if name in present)
    empty = tuple(name for name in ordered if name not in present)
    bare = {name: unicodedata.normalize("NFKC", name).casefold().rstrip(".,;") for name in classes}
    spellings = Counter(bare.values())
    if alike := [name for name in classes if spellings[bare[name]] > 1 and len(name) > 1]:
        warnings = [
            *warnings,
            f"These classes differ only in letter case or punctuation, and are kept apart: {listing(alike)}. "
            "If they are one, spell them alike.",
        ]
    root = Path() if not isinstance(source, Path) else source if source.is_dir() else source.parent
    return Catalog(train, test, classes, empty, tuple(tasks), tuple(notes), tuple(warnings), layout, root)


def spelled_as_known(catalog: Catalog, known: Sequence[str]) -> Catalog:
    """Rename classes that differ only in case from the `known` ones, unless two would get one name."""
    changes = {name: old for name, old in distinct_spellings(catalog.classes, known).items() if name != old}
    if not changes:
        return catalog
    pairs = listing(f"{name} as {old}" for name, old in changes.items())
    return replace(
        catalog,
        train=catalog.train and _relabelled(catalog.train, changes),
        test=catalog.test and _relabelled(catalog.test, changes),
        classes=tuple(changes.get(name, name) for name in catalog.classes),
        notes=(
            *catalog.notes,
            f"Letter case and leading zeros aside, these classes are known, and are read so: {pairs}.",
        ),
    )


def require_few_enough(source: object, images: int) -> None:
    if images > MAX_IMAGES:
        raise DrodError(f"{source} has over {MAX_IMAGES:,} images, which is the limit. Use a part of it.")


def require_few_skipped(fault: str, skipped: int, total: int, share: float) -> None:
    """Raise `fault` if `skipped` of `total` images is more than the `share` that may be left out."""
    if skipped == total:
        raise DrodError(fault)
    if skipped > share * total:
        raise TooManySkippedError(
            f"{fault}\nThat is {skipped:,} of {total:,}, more than data.max_skipped ({share:g}) allows. "
            "To go on without them, set it to 1."
        )


def _relabelled(part: Part, names: Mapping[str, str]) -> Part:
    return replace(part, labels=[names.get(name, name) for name in part.labels])


def _unless_empty(part: Part | None) -> Part | None:
    return part if part and len(part.labels) else None
