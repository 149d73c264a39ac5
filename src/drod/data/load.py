"""Loads a source as a decoded `Dataset` with a training and a test split."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod.data import cache
from drod.data.catalog import Catalog, Part, spelled_as_known
from drod.data.checks import leaks
from drod.data.checks.copies import Copies
from drod.data.checks.discarded import discarded_warnings
from drod.data.checks.intensity import intensity_warnings
from drod.data.checks.signal import signal_warnings
from drod.data.checks.source import Decoded, fault_warnings
from drod.data.dataset import Dataset, Images, Integers, Mask, Signatures, Split, fingerprint
from drod.data.decode import Batch, is_readable
from drod.data.formats import open_source
from drod.data.formats.builtin import CIFAR100_SUPERCLASSES, CLASS_COUNTS
from drod.data.formats.folders import SITES
from drod.data.formats.readings import ChoiceError
from drod.data.holdout import hold_out, hold_out_of_update
from drod.data.names import folded, in_natural_order, known_spellings, text_keys
from drod.settings.data import DataSettings

TEST_SHARE = 0.2
# Of a few large groups, chance alone would often hold out most.
_MOST_HELD_OUT = 0.5


class Loaded(NamedTuple):
    """A dataset, and what the checks found on the way to it."""

    dataset: Dataset
    decoded: Decoded
    copies: Copies
    is_test: Mask
    """[N], for the images of `decoded`."""


class Labelled(NamedTuple):
    """Images to score a model on."""

    images: Images
    labels: Integers
    """[N] indices into `classes`."""
    classes: tuple[str, ...]
    note: str
    """A sentence that tells the user which split was read."""
    warnings: tuple[str, ...]
    signatures: Signatures
    name_of: Callable[[int], str]
    is_test_split: bool


def load_dataset(
    settings: DataSettings, display: Display, known_classes: Sequence[str] = (), learnt: Sequence[str] = ()
) -> Dataset:
    """Read `settings.source`, holding out a test split if it has none.

    A class needs training images, unless it is among the `known_classes` of a run being extended.
    Given the classes that such a run has `learnt`, the test split follows `hold_out_of_update`.
    """
    return load_and_check(settings, display, known_classes, learnt).dataset


def load_and_check(
    settings: DataSettings, display: Display, known_classes: Sequence[str] = (), learnt: Sequence[str] = ()
) -> Loaded:
    catalog = spelled_as_known(_open(settings, display, known_classes), known_classes)
    return load_catalog(catalog, settings, display, known_classes, learnt)


def load_catalog(
    catalog: Catalog,
    settings: DataSettings,
    display: Display,
    known_classes: Sequence[str],
    learnt: Sequence[str] = (),
    own_rule: Callable[[Split], Mask] | None = None,
) -> Loaded:
    """`own_rule` chooses the test images, if the catalog has no test split."""
    part = training_part(catalog, settings.source, known_classes)
    batches, decoded, warnings = _decode(catalog, settings, display, to_divide=not catalog.test)
    if lost := set(part.labels) - {
        catalog.classes[n] for n in np.unique(decoded.labels[: decoded.first_part])
    }:
        raise DrodError(
            f"No training image of these classes is readable: {listing(sorted(lost))}. {warnings[-1]}"
        )
    warnings += signal_warnings(decoded, settings, known_classes)
    notes = list(catalog.notes)
    if catalog.empty_classes:
        notes.append(f"These classes have no images, and are left out: {listing(catalog.empty_classes)}.")
    if len(catalog.classes) == 1 and not known_classes:
        warnings.append(
            f"{settings.source} has only one class, {catalog.classes[0]}, so every score will be 100%. "
            "Check that the labels are the ones you meant."
        )

    clients, copies = in_natural_order(part.clients or ()), leaks.copies_in(decoded, settings.reader)
    signatures = np.split(copies.signatures, [decoded.first_part])
    splits = [
        _split(*own, catalog, clients) for own in zip(catalog.parts(), batches, signatures, strict=False)
    ]
    rows = np.split(decoded.rows, [decoded.first_part])
    splits = [replace(split, rows=own) for split, own in zip(splits, rows, strict=False)]
    messages = leaks.Messages(notes, warnings)

    def choose_test(split: Split) -> Mask:
        if learnt:
            spelled, old = known_spellings(catalog.classes, learnt), set(learnt)
            labels = [label for label, name in enumerate(catalog.classes) if spelled[name] in old]
            return hold_out_of_update(split, TEST_SHARE, labels)
        most = _MOST_HELD_OUT if part.groups and settings.reader > 1 else 1
        if not (held := hold_out(split, TEST_SHARE, "test", most)).any() and not known_classes:
            raise DrodError(
                f"{settings.source} has too few images to hold out a test split. A class needs two images "
                "that are not near-copies (see data.near_copies), from different groups if it has groups."
            )
        return held

    train, test, is_test = _divide(
        splits, decoded, copies.clusters, settings, messages, own_rule or choose_test
    )
    leaks.report_labels(decoded, copies.pictures, messages)

    preprocessing = (settings.image_size, settings.resize)
    name = fingerprint((train, test), catalog.classes, clients, preprocessing)
    dataset = Dataset(
        train,
        test,
        catalog.classes,
        name,
        tuple(notes),
        clients,
        catalog.tasks,
        tuple(warnings),
        catalog.layout,
        name_of=replace(catalog, root=Path()).name_of,
    )
    return Loaded(dataset, decoded, copies, is_test)


def class_count(settings: DataSettings, display: Display) -> int:
    """How many classes the source has. Nothing is downloaded or decoded."""
    if (settings.source, settings.label_column) == ("cifar100", "coarse_label"):
        return CIFAR100_SUPERCLASSES
    return CLASS_COUNTS.get(settings.source) or len(open_source(settings, display).classes)


def load_labelled(settings: DataSettings, display: Display, known_classes: Sequence[str] = ()) -> Labelled:
    """The images to score a model on: the source's own test split if it has one, or else all its images."""
    catalog = _open(settings, display, known_classes)
    scored = replace(catalog, train=None) if catalog.test else catalog
    (batch,), decoded, warnings = _decode(scored, settings, display)
    warnings += intensity_warnings(decoded.field, settings.intensity_range, may_stop=False)
    images = (
        batch.images
        if len(decoded.rows) == len(batch.images)
        else cache.gather([(batch.images, decoded.rows)])
    )
    present, labels = np.unique(decoded.labels, return_inverse=True)
    classes = tuple(catalog.classes[label] for label in present)
    which = f"the {len(images):,} test images" if catalog.test else f"all {len(images):,} images"
    note = " ".join([f"Scoring {which} of {settings.source} ({catalog.layout}).", *catalog.notes])
    signatures = leaks.copies_in(decoded, settings.reader).signatures
    return Labelled(
        images, labels, classes, note, tuple(warnings), signatures, decoded.name, bool(catalog.test)
    )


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


def _open(settings: DataSettings, display: Display, known_classes: Sequence[str]) -> Catalog:
    """A model's `known_classes` settle a doubt, and tell `CLASS/SUBFOLDER` from `SITE/CLASS`."""
    try:
        catalog, known = open_source(settings, display), set(map(folded, known_classes))
    except ChoiceError as doubt:
        if change := doubt.change_for(known_classes):
            return open_source(settings.model_copy(update=change), display)
        raise
    if (
        settings.layout == "auto"
        and catalog.layout == SITES
        and known.isdisjoint(map(folded, catalog.classes))
    ):
        sites = {site for part in catalog.parts() for site in part.clients or ()}
        if not known.isdisjoint(map(folded, sites)):
            return open_source(settings.model_copy(update={"layout": "folders"}), display)
    return catalog


def _decode(
    catalog: Catalog, settings: DataSettings, display: Display, to_divide: bool = False
) -> tuple[list[Batch], Decoded, list[str]]:
    """Each part's images, and the warnings so far."""
    batches = [cache.decoded(part, settings, display, to_divide=to_divide) for part in catalog.parts()]
    decoded = Decoded.of(catalog, [batch.records for batch in batches])
    total = sum(len(batch.images) for batch in batches)
    faults = fault_warnings(decoded.faults(), total, settings.max_skipped)
    return batches, decoded, [*catalog.warnings, *discarded_warnings(catalog.parts()[0].pictures()), *faults]


def _split(
    part: Part, batch: Batch, signatures: Signatures, catalog: Catalog, clients: tuple[str, ...]
) -> Split:
    """A part's readable images."""
    keys = np.array(batch.records["key"])
    split = Split(batch.images, _indices(part.labels, catalog.classes), keys)
    if part.clients is not None:
        split = replace(split, clients=_indices(part.clients, clients))
    if part.tasks is not None:
        split = replace(split, tasks=_indices(part.tasks, catalog.tasks))
    if part.groups is not None:
        split = replace(split, groups=np.where(list(map(bool, part.groups)), text_keys(part.groups), keys))
    readable = is_readable(batch.records)
    return replace(split if readable.all() else _subset(split, readable), signatures=signatures)


def _indices(names: Sequence[str], order: Sequence[str]) -> Integers:
    place = {name: index for index, name in enumerate(order)}
    return np.array([place.get(name, -1) for name in names], dtype=np.int64)


def _divide(
    splits: list[Split],
    decoded: Decoded,
    clusters: Integers,
    settings: DataSettings,
    messages: leaks.Messages,
    choose_test: Callable[[Split], Mask],
) -> tuple[Split, Split, Mask]:
    """The training split, the test split, and which images are in the latter. Adds to `messages`."""
    whole, *given = splits
    own = clusters[: len(whole.labels)]
    copied = leaks.has_copy(own).mean()
    # A benchmark with a test split and the odd duplicate keeps the validation images that studies compare on.
    holds_out = not given or (settings.validation > 0 and copied >= leaks.MANY)
    grouped = whole
    if holds_out and copied and settings.near_copies == "group":
        own, too_alike = leaks.splittable(decoded, own)
        messages.warnings.extend(too_alike)
        units = whole.keys if whole.groups is None else whole.groups
        if ((merged := leaks.merged_units(units, own)) != units).any():
            grouped = replace(whole, groups=merged)
        if leaks.has_copy(own).any():
            messages.add(leaks.grouped_text(decoded, own), is_warning=copied >= leaks.MANY)
    # Groups count in the fingerprint, so the merged ones are kept only if validation will need them.
    train = grouped if settings.validation else whole

    if given:
        is_test = np.arange(len(clusters)) >= len(whole.labels)
        hint = "The source made this split, so it stands. Remove the copies, or let drod split one folder."
        leaks.report_leaks(decoded, clusters, is_test, "test", hint, messages)
        return train, given[0], is_test
    is_test = choose_test(grouped)
    messages.notes.append(
        f"{settings.source} has no test split, so {is_test.sum():,} of its {len(is_test):,} images are held "
        "out as one."
    )
    hint = "In a new run, data.near_copies=group keeps them together."
    leaks.report_leaks(decoded, own, is_test, "held-out", hint, messages)
    return _subset(train, ~is_test), _subset(train, is_test), is_test


def _subset(split: Split, mask: Mask) -> Split:
    columns = {field.name: getattr(split, field.name) for field in fields(Split)[1:]}
    chosen = {name: column[mask] for name, column in columns.items() if column is not None}
    return Split(cache.gather([(split.images, np.flatnonzero(mask))]), **chosen)
