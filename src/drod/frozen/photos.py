"""Labelled photos as the frozen learner sees them: by their features, wherever those are kept."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple, Self

import numpy as np

from drod._utils.display import Display
from drod.answers.evidence import Labelled
from drod.data import Scenario
from drod.data.checks.copies import has_near_copy
from drod.data.checks.leaks import has_copy
from drod.data.dataset import Images, Integers, Mask
from drod.data.digests import CALIBRATION_ONE_IN, Digests, digests
from drod.data.names import text_keys
from drod.frozen.features import Encoder, Extractor, Features
from drod.frozen.head import Head
from drod.frozen.sums import SplitSums
from drod.results.scoring import Logits

_NO_KEYS = np.zeros(0, np.int64)
# Another processor may round an image's features otherwise, by about a step.
_MOST_ROUNDING = 4
_IMAGES_AT_ONCE = 1024


class BatchRecord(NamedTuple):
    """What a client keeps of the images in one reply, so that it needs none of them again."""

    keys: Integers
    """[N] `Photos.keys`, by which an image is known if it comes back."""
    features: Features
    """[M, D] of those that are held out for calibration."""
    labels: Integers
    """[M]"""

    removed: Integers = _NO_KEYS
    """The keys, in earlier records, that its corrections replace."""

    in_fit: Integers = _NO_KEYS
    """The keys of images that their pixels would hold out for calibration, and that are in the other part."""

    @classmethod
    def of_keys(cls, keys: Integers) -> Self:
        """With no image for calibration."""
        return cls(keys, np.zeros((0, 0), np.int16), keys[:0])

    @property
    def width(self) -> int:
        """That of the tier whose totals have its images, or 0 if they were sent with noise."""
        return int(self.features.shape[1])

    def with_labels(self, places: Integers) -> "BatchRecord":
        """`places` has the new label for each old one, or −1."""
        labels = places[self.labels]
        return self._replace(features=self.features[labels >= 0], labels=labels[labels >= 0])

    def without(self, features: Features) -> "BatchRecord":
        """Less the calibration images with those `features`, which may be another tier's."""
        width = min(self.width, features.shape[1])
        stays = np.ones(len(self.labels), bool)
        for row in features[:, :width].astype(np.int32) if width else ():
            stays &= np.abs(self.features[:, :width] - row).max(axis=1) > _MOST_ROUNDING
        return self._replace(features=self.features[stays], labels=self.labels[stays])


def counted_keys(records: Iterable[BatchRecord]) -> Integers:
    """Of the images that are in the totals after those `records`, in their order."""
    keys = _NO_KEYS
    for record in records:
        keys = np.concatenate([keys[~np.isin(keys, record.removed)], record.keys])
    return keys


def latest_labels(latest_first: Iterable[BatchRecord]) -> Iterator[BatchRecord]:
    """The records, without the calibration images that a later one has corrected."""
    corrected: list[Features] = []
    for record in latest_first:
        yield reduce(BatchRecord.without, corrected, record)
        if len(record.removed):
            corrected.append(record.features)


@dataclass(frozen=True, eq=False)
class Photos:
    """N photos of one store."""

    rows: Integers
    """[N] their places in the store."""
    labels: Integers
    digests: Digests
    keys: Integers
    """[N] hashes by which the photos are known in a `BatchRecord`."""
    for_calibration: Mask
    read_features: Callable[[Integers, Digests, int], Features]
    """Takes rows, their digests and a width, and returns at least so many features of each."""

    def __len__(self) -> int:
        return len(self.rows)

    def part(self, which: Mask | Integers | slice) -> "Photos":
        return replace(
            self,
            rows=self.rows[which],
            labels=self.labels[which],
            digests=self.digests[which],
            keys=self.keys[which],
            for_calibration=self.for_calibration[which],
        )

    def chunks(self, width: int) -> Iterator[tuple["Photos", Features]]:
        """Some of the photos at a time, with their features [some, width]."""
        for start in range(0, len(self), _IMAGES_AT_ONCE):
            some = self.part(slice(start, start + _IMAGES_AT_ONCE))
            yield some, self.read_features(some.rows, some.digests, width)[:, :width]

    def summed(self, classes: int, width: int) -> SplitSums:
        total = SplitSums.zeros(classes, width)
        for some, features in self.chunks(width):
            usable = features.any(axis=1)
            total += SplitSums.of(
                features[usable], some.labels[usable], some.for_calibration[usable], classes
            )
        return total

    def outputs_by(self, head: Head) -> Iterator[Labelled]:
        for some, features in self.chunks(head.width):
            yield Labelled(head.outputs(features), some.labels, some.digests)

    def logits_by(self, head: Head) -> Logits:
        def logits(places: Integers) -> Iterator[tuple[Integers, np.ndarray]]:
            done = 0
            for some, features in self.part(places).chunks(head.width):
                yield places[done : done + len(some)], head.logits(features)
                done += len(some)

        return logits


class Changes(NamedTuple):
    """What one reply does to the totals. A corrected photo is in both, with its new and its old label."""

    added: Photos
    removed: Photos

    @classmethod
    def adding(cls, photos: Photos) -> Self:
        return cls(photos, photos.part(slice(0)))

    def __bool__(self) -> bool:
        return bool(self.added or self.removed)

    def corrected_classes(self) -> Integers:
        is_corrected = np.isin(self.added.rows, self.removed.rows)
        return np.union1d(self.removed.labels, self.added.labels[is_corrected])

    def record(self, width: int) -> BatchRecord:
        added = self.added
        held_out = added.part(added.for_calibration)
        features = [np.zeros((0, width), np.int16), *(found for _, found in held_out.chunks(width))]
        in_fit = added.keys[_hash_to_calibration(added.digests) & ~added.for_calibration]
        return BatchRecord(added.keys, np.concatenate(features), held_out.labels, self.removed.keys, in_fit)


def _hash_to_calibration(found: Digests) -> Mask:
    return np.asarray(found[:, 1] % CALIBRATION_ONE_IN == 0)


def twinned(scenario: Scenario) -> Mask:
    """Which training images [N] share a group with another, or have a near-copy."""
    found = np.zeros(len(scenario.labels), bool)
    if scenario.signatures is not None and len(found):
        found |= has_near_copy(scenario.signatures)
    if scenario.dataset and (groups := scenario.dataset.train.groups) is not None:
        found |= has_copy(np.unique(groups, return_inverse=True)[1])
    return found


@dataclass(frozen=True, eq=False)
class EncodedImages:
    """Labelled images in memory or in a mapped file, whose features go through the cache."""

    images: Images
    labels: Integers
    classes: tuple[str, ...]
    extractor: Extractor
    has_noise: bool = False
    """An image is then the same under any class, so that a new label cannot put it in a second total."""
    has_twin: Mask | None = None
    """[N], from `twinned`."""

    @cached_property
    def photos(self) -> Photos:
        """All of them. A key is a hash of the pixels and the class's name."""
        found = digests(self.images)
        names = np.uint64(0) if self.has_noise else text_keys(self.classes)[self.labels]
        keys = (found[:, 0] ^ names).view(np.int64)
        rows = np.arange(len(self.labels))
        return Photos(rows, self.labels, found, keys, _hash_to_calibration(found), self._features)

    @cached_property
    def _sorted_keys(self) -> Integers:
        return np.sort(self.photos.keys)

    def absent(self, keys: Integers) -> Integers:
        """Those of `keys` that no image has. Each client asks, so this must not read all the images' keys."""
        is_absent: Mask = self._sorted_keys.searchsorted(keys) == self._sorted_keys.searchsorted(
            keys, "right"
        )
        return keys[is_absent]

    def without_twins_aside(self, changes: Changes) -> Changes:
        """New photos that have a twin go in the part `fit`, so that none calibrates a head of its twin."""
        if self.has_twin is None:
            return changes
        added = changes.added
        stays = ~self.has_twin[added.rows] | np.isin(added.rows, changes.removed.rows)
        return changes._replace(added=replace(added, for_calibration=added.for_calibration & stays))

    def uncounted(self, rows: Integers, counted: Iterable[Integers]) -> Integers:
        """Those of `rows` whose keys are not `counted`, without repeats."""
        keys = self.photos.keys
        rows = rows[np.sort(np.unique(keys[rows], return_index=True)[1])]
        known = np.concatenate([keys[:0], *counted])
        unlabelled = self.photos.digests[rows, 0].view(np.int64)  # as 0.1.1 knew them under any privacy
        return rows[~np.isin(keys[rows], known) & ~np.isin(unlabelled, known)]

    def encode(self, rows: Integers, encoders: Sequence[Encoder], display: Display) -> None:
        """Run `encoders` on `rows` ahead of time, with the progress shown."""
        for encoder in encoders:
            self.extractor.fill_cache(encoder, self.images, rows, self.photos.digests[rows], display)

    def _features(self, rows: Integers, keys: Digests, width: int) -> Features:
        return self.extractor.features(width, self.images, rows, keys)
