"""A dataset's files, labels and splits before any image is decoded. Every format returns a `Catalog`."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drod._utils.errors import DrodError, listing
from drod.data.names import Role, distinct_spellings, in_natural_order, known_spellings

MAX_IMAGES = 20_000_000
MAX_CLASSES = 100_000
MAX_PIXELS = 128_000_000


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


@dataclass(frozen=True)
class Catalog:
    train: Part | None
    test: Part | None
    classes: tuple[str, ...]
    """The classes that have images, in the source's own order if it has one."""
    empty_classes: tuple[str, ...]
    tasks: tuple[str, ...]
    notes: tuple[str, ...]


def image_files(paths: Sequence[Path], labels: Sequence[str]) -> Part:
    return Part(labels, lambda: paths, paths)


def make_catalog(
    source: object,
    parts: Mapping[Role, Part],
    *,
    declared_classes: Sequence[str] = (),
    tasks: Sequence[str] = (),
    notes: Sequence[str] = (),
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
    spellings = Counter(name.casefold() for name in classes)
    if alike := [name for name in classes if spellings[name.casefold()] > 1]:
        notes = [*notes, f"These classes differ only in letter case, and are kept apart: {listing(alike)}."]
    return Catalog(train, test, classes, empty, tuple(tasks), tuple(notes))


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
        notes=(*catalog.notes, f"Letter case aside, these classes are known, and are read so: {pairs}."),
    )


def require_few_enough(source: object, images: int) -> None:
    if images > MAX_IMAGES:
        raise DrodError(f"{source} has over {MAX_IMAGES:,} images, which is the limit. Use a part of it.")


def _relabelled(part: Part, names: Mapping[str, str]) -> Part:
    return replace(part, labels=[names.get(name, name) for name in part.labels])


def _unless_empty(part: Part | None) -> Part | None:
    return part if part and len(part.labels) else None
