"""Loads a source as a decoded `Dataset` with a training and a test split."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod.data import cache
from drod.data.catalog import Catalog, Part, spelled_as_known
from drod.data.dataset import Dataset, Integers, Labelled, Split, fingerprint
from drod.data.formats import open_source
from drod.data.formats.builtin import CIFAR100_SUPERCLASSES, CLASS_COUNTS
from drod.data.holdout import hold_out
from drod.data.names import in_natural_order, text_keys
from drod.settings.data import DataSettings

TEST_SHARE = 0.2

_SAMPLE = 64
_NEARLY_BLACK = 16


def load_dataset(settings: DataSettings, display: Display, known_classes: Sequence[str] = ()) -> Dataset:
    """Read `settings.source`, holding out a test split if it has none.

    A class needs training images, unless it is among the `known_classes` of a run being extended.
    """
    catalog = spelled_as_known(open_source(settings, display), known_classes)
    part = training_part(catalog, settings.source, known_classes)
    clients = in_natural_order(part.clients or ())
    notes = list(catalog.notes)
    if catalog.empty_classes:
        notes.append(f"These classes have no images, and are left out: {listing(catalog.empty_classes)}.")
    train = _decode(part, catalog, clients, settings, display)
    if catalog.test:
        test = _decode(catalog.test, catalog, clients, settings, display)
    else:
        train, test = _make_test_split(train, settings.source)
        notes.append(
            f"{settings.source} has no test split, so {len(test.labels):,} of its {len(part.labels):,} "
            "images are held out as one."
        )
    if (brightest := train.images[:: len(train.images) // _SAMPLE + 1].max()) < _NEARLY_BLACK:
        notes.append(
            f"The images are nearly black, reaching {brightest} of 255. "
            "If they are 16-bit files, stretch their values to the full range."
        )
    if len(catalog.classes) == 1 and not known_classes:
        notes.append(
            f"{settings.source} has only one class, {catalog.classes[0]}, so every score will be 100%. "
            "Check that the labels are the ones you meant."
        )
    name = fingerprint((train, test), catalog.classes, clients, (settings.image_size, settings.resize))
    return Dataset(train, test, catalog.classes, name, tuple(notes), clients, catalog.tasks)


def class_count(settings: DataSettings, display: Display) -> int:
    """How many classes the source has. Nothing is downloaded or decoded."""
    if (settings.source, settings.label_column) == ("cifar100", "coarse_label"):
        return CIFAR100_SUPERCLASSES
    return CLASS_COUNTS.get(settings.source) or len(open_source(settings, display).classes)


def load_labelled(settings: DataSettings, display: Display) -> Labelled:
    """The images to score a model on: the source's own test split if it has one, or else all its images."""
    catalog = open_source(settings, display)
    part = catalog.test or catalog.train
    assert part is not None
    present = set(part.labels)
    classes = tuple(name for name in catalog.classes if name in present)
    images, _ = cache.decoded(part, settings.image_size, settings.resize, display)
    which = f"the {len(images):,} test images" if catalog.test else f"all {len(images):,} images"
    note = " ".join([f"Scoring {which} of {settings.source}.", *catalog.notes])
    return Labelled(images, _indices(part.labels, classes), classes, note)


def training_part(catalog: Catalog, source: str, known_classes: Sequence[str] = ()) -> Part:
    if catalog.train is None:
        raise DrodError(f"{source} has only test images. Add a training split, or name the folder with both.")
    taught = {*catalog.train.labels, *known_classes}
    if untaught := [name for name in catalog.classes if name not in taught]:
        raise DrodError(
            f"In {source}, these classes have test images but no training images: {listing(untaught)}.\n"
            "Check their spelling, add training images, or remove them."
        )
    return catalog.train


def _decode(
    part: Part, catalog: Catalog, clients: tuple[str, ...], settings: DataSettings, display: Display
) -> Split:
    images, keys = cache.decoded(
        part, settings.image_size, settings.resize, display, to_divide=not catalog.test
    )
    split = Split(images, _indices(part.labels, catalog.classes), keys)
    if part.clients is not None:
        split = replace(split, clients=_indices(part.clients, clients))
    if part.tasks is not None:
        split = replace(split, tasks=_indices(part.tasks, catalog.tasks))
    if part.groups is not None:
        split = replace(split, groups=np.where(list(map(bool, part.groups)), text_keys(part.groups), keys))
    return split


def _indices(names: Sequence[str], order: Sequence[str]) -> Integers:
    place = {name: index for index, name in enumerate(order)}
    return np.array([place.get(name, -1) for name in names], dtype=np.int64)


def _make_test_split(whole: Split, source: str) -> tuple[Split, Split]:
    held = hold_out(whole, TEST_SHARE, "test")
    if not held.any():
        raise DrodError(
            f"{source} has too few images to hold out a test split. "
            "A class needs two different images, from different groups if it has groups."
        )
    return _subset(whole, np.flatnonzero(~held)), _subset(whole, np.flatnonzero(held))


def _subset(split: Split, indices: Integers) -> Split:
    return Split(
        cache.gather([(split.images, indices)]),
        split.labels[indices],
        split.keys[indices],
        clients=None if split.clients is None else split.clients[indices],
        tasks=None if split.tasks is None else split.tasks[indices],
        groups=None if split.groups is None else split.groups[indices],
    )
