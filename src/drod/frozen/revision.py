"""Changing what frozen encoders have learnt: editing classes, and correcting or forgetting photos."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drod._utils.errors import DrodError
from drod.data import Scenario
from drod.data.aliases import Aliases, ClassMap, places_among
from drod.data.dataset import Images, Integers
from drod.data.digests import Digests, as_keys
from drod.data.names import text_keys
from drod.frozen.checkpoint import FrozenState, read_checkpoint
from drod.frozen.features import Extractor, Features, forget_features, tier_widths
from drod.frozen.head import Head
from drod.frozen.model import read_model
from drod.frozen.photos import EncodedImages
from drod.frozen.records import batch_records
from drod.frozen.sums import SplitSums
from drod.runs import MODEL_FILE
from drod.runs.learner import Forgetting


class _Learnt(NamedTuple):
    """Where a simulated run has one of some photos."""

    row: int
    """Among those photos."""

    record: int
    key: int
    label: int
    """−1 for a retired class."""


def edit_classes(state: FrozenState, aliases: Aliases) -> None:
    """In place. The photos of a retired class stay in the Gram matrix, where only their clients can reach."""
    edit = ClassMap.of(state.history.classes, aliases)
    state.history.edit_classes(aliases)
    state.totals = [total.with_edit(edit) for total in state.totals]
    state.heads = [Head(edit.add_up(head.weights.T).T.copy(), edit.add_up(head.bias)) for head in state.heads]
    state.inherited = [record.with_labels(edit.places) for record in state.inherited]
    if state.noisy is not None:
        state.noisy = edit.add_up(state.noisy)


def classes_without_photos(run: Path) -> list[str]:
    state = read_checkpoint(run)
    if not (state and state.totals):
        return []
    counts = np.sum([total.fit.counts + total.calibration.counts for total in state.totals], axis=0)
    return [name for name, count in zip(state.history.classes, counts, strict=True) if not count]


def with_corrections(scenario: Scenario, images: EncodedImages, parent: FrozenState) -> Scenario:
    """Move the photos that the simulated run `parent` learnt under other labels, in place.

    Returns `scenario` without them, since its clients may not be those that had them.
    """
    rows = np.concatenate([shard for task in scenario.shards for shard in task])
    photos = images.photos.part(rows)
    given = set(zip(as_keys(photos.digests), photos.labels.tolist(), strict=True))
    parent.totals = [total.with_classes(len(scenario.classes)) for total in parent.totals]
    moved: dict[int, _Learnt] = {}
    for learnt in list(_find(parent, photos.digests)):
        if learnt.label == photos.labels[learnt.row]:  # its class may have been renamed since
            _replace_key(parent, learnt, int(photos.keys[learnt.row]))
        elif (photos.digests[learnt.row].tobytes(), learnt.label) not in given:
            moved.setdefault(learnt.key, learnt)
    if not moved:
        return scenario
    _move(parent, list(moved.values()), images, rows, photos.keys)
    done = rows[[learnt.row for learnt in moved.values()]]
    warning = f"{len(done):,} of the images were learnt under other labels, which these replace."
    shards = tuple(tuple(shard[~np.isin(shard, done)] for shard in task) for task in scenario.shards)
    return replace(scenario, shards=shards, warnings=(*scenario.warnings, warning))


def forget_in_run(state: FrozenState, photos: Images, extractor: Extractor) -> Forgetting:
    """Take `photos` [N, S, S, 3] out of a simulated run's totals and records, in place."""
    images = EncodedImages(photos, np.full(len(photos), -1), (*state.history.classes, ""), extractor)
    found = list(_find(state, images.photos.digests))
    _move(state, found, images, np.arange(len(photos)), None)
    keys = np.concatenate([np.zeros(0, np.int64), *(record.keys for record in state.inherited)])
    unlabelled = int(np.isin(images.photos.digests[:, 0].view(np.int64), keys).sum())
    forget_features(as_keys(images.photos.digests))
    if not unlabelled:
        return Forgetting(len({learnt.row for learnt in found}), ())
    if state.noisy is not None:
        limit = "Their noisy sums stay in the model: taking a photo out of those would show it."
    else:
        limit = (
            f"{unlabelled:,} stay in the model, since 0.1.1 kept no labels under privacy. Only a new run "
            "helps."
        )
    return Forgetting(len({learnt.row for learnt in found}) + unlabelled, (limit,))


def forget_on_client(folder: Path, keys: list[bytes], photos: Images) -> None:
    """Delete the features of `keys` from the cache, and those of `photos` from the records of single runs."""
    records = batch_records(folder)
    if len(photos) and len(records) and (folder / MODEL_FILE).exists():
        model = read_model(folder / MODEL_FILE)
        with suppress(DrodError):  # without its encoders a folder is of no use, and this is all that is left
            extractor = Extractor(model.encoders, model.folder, threads=1)
            width = tier_widths(model.encoders)[-1]
            features = extractor.features_of(width, photos)
            for name, record in records.items():
                if len((left := record.without(features)).labels) < len(record.labels):
                    records[name] = left
    forget_features(keys)


def _find(state: FrozenState, photos: Digests) -> Iterator[_Learnt]:
    """A key is of a photo and of its class's name at the time, so each name is tried."""
    names = list(dict.fromkeys([*state.history.classes, *state.history.aliases]))
    labels = places_among(names, state.history.classes, state.history.aliases).tolist()
    owners = {key: index for index, record in enumerate(state.inherited) for key in record.keys.tolist()}
    known = np.fromiter(owners, np.int64, len(owners))
    for name, label in zip(text_keys(names), labels, strict=True):
        keys = (photos[:, 0] ^ name).view(np.int64)
        for row in np.flatnonzero(np.isin(keys, known)).tolist():
            yield _Learnt(row, owners[int(keys[row])], int(keys[row]), label)


def _move(
    state: FrozenState, found: list[_Learnt], images: EncodedImages, rows: Integers, keys: Integers | None
) -> None:
    """Give the `found` among `rows` of `images` their labels and their new `keys`, or else take them out."""
    widths = tier_widths(state.encoders)
    for index in sorted({learnt.record for learnt in found}):
        own = [learnt for learnt in found if learnt.record == index]
        record = state.inherited[index]
        new = images.photos.part(rows[[learnt.row for learnt in own]])
        features: Features = np.concatenate([part for _, part in new.chunks(record.width)])
        is_aside = new.for_calibration & ~np.isin([learnt.key for learnt in own], record.in_fit)
        usable = features.any(axis=1)
        tier = widths.index(record.width)
        classes = len(state.totals[tier].fit.counts)
        old_labels = np.array([learnt.label for learnt in own])
        state.totals[tier] -= SplitSums.of(features[usable], old_labels[usable], is_aside[usable], classes)
        record = record.without(features[is_aside])
        if keys is not None:
            state.totals[tier] += SplitSums.of(
                features[usable], new.labels[usable], is_aside[usable], classes
            )
            record = record._replace(
                features=np.concatenate([record.features, features[is_aside]]),
                labels=np.concatenate([record.labels, new.labels[is_aside]]),
            )
        state.inherited[index] = record
        for learnt in own:
            _replace_key(state, learnt, None if keys is None else int(keys[learnt.row]))


def _replace_key(state: FrozenState, learnt: _Learnt, key: int | None) -> None:
    def replaced(keys: Integers) -> Integers:
        return keys[keys != learnt.key] if key is None else np.where(keys == learnt.key, key, keys)

    if key != learnt.key:
        record = state.inherited[learnt.record]
        state.inherited[learnt.record] = record._replace(
            keys=replaced(record.keys), in_fit=replaced(record.in_fit)
        )
