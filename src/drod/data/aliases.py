"""Renaming, merging and retiring classes. The former names stay known, so that old folders go on working."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from drod._utils.errors import DrodError, suggestion
from drod.data import cache
from drod.data.dataset import Dataset, Integers, Split
from drod.data.names import folded, known_spellings, tidy

Aliases = Mapping[str, str | None]
"""Each former name, with the present name of its class, or None if that is retired."""


def present_name(name: str, aliases: Aliases) -> str | None:
    if not aliases:
        return name
    return aliases.get(known_spellings([name], aliases)[name], name)


def places_among(names: Sequence[str], classes: Sequence[str], aliases: Aliases) -> Integers:
    """[len(names)]: where each name's class is in `classes`, or −1 if it is retired or not there."""
    present = {name: present_name(name, aliases) for name in set(names)}
    spelled = known_spellings(filter(None, present.values()), classes)
    place = {name: index for index, name in enumerate(classes)}
    found = {name: place.get(spelled[now], -1) if now else -1 for name, now in present.items()}
    return np.array([found[name] for name in names], np.int64)


class ClassMap(NamedTuple):
    """From a model's classes to those that it has after some edits."""

    classes: tuple[str, ...]
    places: Integers
    """For each earlier class, its place in `classes`, or −1 if it is retired."""

    @classmethod
    def of(cls, classes: Sequence[str], aliases: Aliases) -> "ClassMap":
        present = tuple(dict.fromkeys(filter(None, (present_name(name, aliases) for name in classes))))
        return cls(present, places_among(classes, present, aliases))

    def add_up(self, rows: np.ndarray) -> np.ndarray:
        """[earlier classes, …] to [classes, …]."""
        added = np.zeros((len(self.classes), *rows.shape[1:]), rows.dtype)
        np.add.at(added, self.places[self.places >= 0], rows[self.places >= 0])
        return added


def with_aliases(dataset: Dataset, aliases: Aliases) -> Dataset:
    """`dataset` under its classes' present names, and without the images of retired classes."""
    edit = ClassMap.of(dataset.classes, aliases)
    if edit.classes == dataset.classes:
        return dataset

    def edited(split: Split) -> Split:
        labels = edit.places[split.labels]
        if (stays := labels >= 0).all():
            return replace(split, labels=labels)
        columns = {name: column for name, column in vars(split).items() if column is not None}
        left = {name: column[stays] for name, column in columns.items() if name != "images"}
        images = cache.gather([(split.images, np.flatnonzero(stays))])
        return replace(Split(images, **left), labels=labels[stays])

    return replace(dataset, train=edited(dataset.train), test=edited(dataset.test), classes=edit.classes)


def with_edits(
    aliases: Aliases, classes: Sequence[str], rename: Mapping[str, str], retire: Collection[str]
) -> dict[str, str | None]:
    """`aliases` after the user's edits to a model that has `classes`."""
    present = ClassMap.of(classes, aliases).classes
    edits: dict[str, str | None] = {}
    for typed, target in [*rename.items(), *((name, None) for name in retire)]:
        old = _known_class(tidy(typed), present, aliases)
        if old in edits:
            raise DrodError(f"{old} is named twice. Give each class one edit.")
        if target is not None and not tidy(target):
            raise DrodError(f"The new name of {old} is empty. To drop the class, use --retire.")
        edits[old] = target and tidy(target)
    if not edits:
        raise DrodError("Name an edit, with --rename OLD=NEW or --retire NAME.")
    staying = [name for name in present if name not in edits]
    edited = dict(aliases)
    for old, new in edits.items():
        if new:
            new = known_spellings([new], staying)[new]
            _require_free(new, old, edits, aliases)
            staying.append(new)
        edited = with_alias(edited, old, new)
    if not staying:
        raise DrodError("That would leave the model no class.")
    return edited


def with_alias(aliases: Aliases, old: str, new: str | None) -> dict[str, str | None]:
    """`aliases` once the class that is now called `old` is called `new`."""
    edited = {name: new if now == old else now for name, now in aliases.items()} | {old: new}
    return {name: now for name, now in edited.items() if name != now}


def _known_class(name: str, classes: Sequence[str], aliases: Aliases) -> str:
    if (spelled := known_spellings([name], classes)[name]) in classes:
        return spelled
    if (now := present_name(name, aliases)) != name:
        raise DrodError(f"{name} is called {now} already." if now else f"{name} is retired already.")
    raise DrodError(f"The model has no class {name}. {suggestion(name, classes)}")


def _require_free(new: str, old: str, edits: Aliases, aliases: Aliases) -> None:
    """A folder of that name has one meaning, so a name never passes from one class to another."""
    is_vacated = any(folded(other) == folded(new) for other in edits if other != old)
    if is_vacated or present_name(new, aliases) not in (new, old):
        raise DrodError(
            f"{old} cannot be called {new}, since folders of that name still stand for another class, or for "
            "a retired one. Choose another name, or move the photos."
        )
