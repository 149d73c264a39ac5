"""Where a client's photos are, and its record of those that it has sent: with a dataset, or in an inbox."""

from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from drod.data.aliases import Aliases
from drod.data.dataset import Integers
from drod.data.digests import Digests, as_keys
from drod.data.names import text_keys
from drod.exchange.messages import NoisySumsRequest, SumsRequest
from drod.frozen.features import Extractor, Features, tier_widths
from drod.frozen.photos import BatchRecord, Changes, EncodedImages, Photos, counted_keys, latest_labels
from drod.frozen.records import NoisyReply
from drod.inbox.batches import Change, Place
from drod.inbox.cover import covered
from drod.inbox.photos import Rows, StoredPhotos

BatchRequest = SumsRequest | NoisySumsRequest

_PIXELS_AT_ONCE = 32


class PhotoStore(Protocol):
    """All that differs between a simulated client, one of a single run, and one under `--watch`."""

    @property
    def replies(self) -> MutableMapping[str, NoisyReply]:
        """The noisy replies that the client may have to repeat, by `reply_name`."""

    @property
    def group(self) -> Collection[str] | None:
        """The clients of a secure total, if it must have just those, because it may be repeated."""

    @property
    def aliases(self) -> Aliases: ...

    def reply_name(self, request: NoisySumsRequest) -> str: ...

    def earlier_replies(self) -> Mapping[str, NoisyReply]:
        """Those that the next reply must bring along, unless the server's totals have them."""

    def new(self, request: BatchRequest) -> Changes | None:
        """What the server's totals lack. None if the client takes no part in this request."""

    def keep(self, request: BatchRequest, record: Callable[[], BatchRecord]) -> None:
        """Note, before the reply is sent, which photos it has. They count once the server names the batch."""

    def kept(self, accepted: Sequence[str]) -> Iterator[BatchRecord]:
        """The calibration images of the batches that are in the model."""


@dataclass(frozen=True)
class DatasetStore:
    """A dataset's images, by task."""

    images: EncodedImages
    shards: Sequence[Integers]
    """The client's rows of `images` in each task."""

    tasks: Sequence[Sequence[int]]
    width: int
    is_secure: bool
    records: MutableMapping[str, BatchRecord]
    """By batch."""

    replies: MutableMapping[str, NoisyReply]
    earlier_replies: Callable[[], Mapping[str, NoisyReply]] = dict
    spent: Callable[[], Sequence[Integers]] = list
    """The keys of the photos that have had their noise, whether or not this run's totals have them."""

    on_new: Callable[[int, Integers], None] = lambda task, rows: None
    warn: Callable[[str], None] = lambda text: None
    group = None

    @property
    def aliases(self) -> Aliases:
        return {}

    def reply_name(self, request: NoisySumsRequest) -> str:
        return request.batch

    def new(self, request: BatchRequest) -> Changes | None:
        rows = np.concatenate(self.shards[: request.task + 1])
        records = [self.records[batch] for batch in request.accepted]
        counted = counted_keys(records)
        if isinstance(request, NoisySumsRequest):
            rows = rows[np.isin(self.images.labels[rows], classes_with_noise(request, self.tasks))]
            rows = self.images.uncounted(rows, [counted, *self.spent()])
            self.on_new(request.task, rows)
            return Changes.adding(self.images.photos.part(rows))
        rows = self.images.uncounted(rows, [counted])
        self.on_new(request.task, rows)
        changes = self._with_corrections(self.images.photos.part(rows), records, counted)
        changes = self.images.without_twins_aside(changes)
        if self.is_secure and changes.removed:
            changes = self._covered(changes)
        return changes or None

    def keep(self, request: BatchRequest, record: Callable[[], BatchRecord]) -> None:
        self.records[request.batch] = record()

    def kept(self, accepted: Sequence[str]) -> Iterator[BatchRecord]:
        return latest_labels(self.records[batch] for batch in reversed(accepted))

    def _with_corrections(self, new: Photos, records: Sequence[BatchRecord], counted: Integers) -> Changes:
        """A `new` photo is a correction if the totals have it under a class that the data no longer gives."""
        withdrawn = self.images.absent(counted)
        old_labels = np.full(len(new), -1)
        old_keys = new.keys.copy()
        for label, name in enumerate(text_keys(self.images.classes) if len(withdrawn) else ()):
            keys = (new.digests[:, 0] ^ name).view(np.int64)
            found = np.isin(keys, withdrawn)
            old_labels[found] = label
            old_keys[found] = keys[found]
        old_labels[np.setdiff1d(np.arange(len(new)), np.unique(old_keys, return_index=True)[1])] = -1
        of_this_tier = counted_keys(record for record in records if record.width == self.width)
        is_out_of_reach = (old_labels >= 0) & ~np.isin(old_keys, of_this_tier)
        if is_out_of_reach.any():
            self.warn(f"{is_out_of_reach.sum():,} photos keep the labels that they had in another tier.")
        in_fit = np.concatenate([new.keys[:0], *(record.in_fit for record in records)])
        new = replace(new, for_calibration=new.for_calibration & ~np.isin(old_keys, in_fit))
        old = replace(new, labels=old_labels, keys=old_keys)
        return Changes(new.part(~is_out_of_reach), old.part((old_labels >= 0) & ~is_out_of_reach))

    def _covered(self, changes: Changes) -> Changes:
        """In the classes that corrections touch, the client's own photos must hide each other."""

        def places(photos: Photos) -> dict[bytes, Place]:
            fields = zip(as_keys(photos.digests), photos.labels, photos.for_calibration, strict=True)
            return {key: Place(str(label), "calibration" if aside else "fit") for key, label, aside in fields}

        added, removed = changes
        old = places(removed)
        is_touched = np.isin(added.labels, changes.corrected_classes())
        own = [Change(key, old.get(key), new) for key, new in places(added.part(is_touched)).items()]
        parts = {key: new.part for key, _, new in covered(own, lambda label: label) if new}
        if waiting := len(own) - len(parts):
            self.warn(f"{waiting:,} corrected or new photos wait for a later run, where a total hides them.")
        keys = as_keys(added.digests)
        is_aside = np.array([parts.get(key) == "calibration" for key in keys], bool)
        added = replace(added, for_calibration=np.where(is_touched, is_aside, added.for_calibration))
        return Changes(
            added.part(~is_touched | np.array([key in parts for key in keys], bool)),
            removed.part(np.array([key in parts for key in as_keys(removed.digests)], bool)),
        )


@dataclass(frozen=True)
class InboxStore:
    """The record of a client that watches. It keeps each photo's features, and no pixels."""

    stored: StoredPhotos
    extractor: Extractor
    inherited: Mapping[str, BatchRecord]
    """The records of the run that the service began from."""

    inherited_places: Integers
    """Where the head now has each class of that run."""

    replies: MutableMapping[str, NoisyReply]

    @property
    def group(self) -> Collection[str] | None:
        return self.stored.share.members if self.stored.share else None

    @property
    def aliases(self) -> Aliases:
        return self.stored.orders.memo.aliases

    @property
    def width(self) -> int:
        return tier_widths(self.extractor.encoders)[0]

    def reply_name(self, request: NoisySumsRequest) -> str:
        assert self.stored.batch
        return self.stored.batch.id

    def earlier_replies(self) -> Mapping[str, NoisyReply]:
        """None, since the server asks for each batch until it has it."""
        return {}

    def new(self, request: BatchRequest) -> Changes | None:
        """The stored features give the same sums to the last bit, which is how a photo is taken out."""
        stored = self.stored
        if not (stored.batch or (stored.share and stored.share.leaving)):
            return None
        # Whatever the server asks, a reply that was lost is not drawn again.
        is_noisy = isinstance(request, NoisySumsRequest)
        if is_noisy and stored.has_had_noise() and stored.batch and stored.batch.id not in self.replies:
            return None
        return Changes(self.photos(stored.added(self.width)), self.photos(stored.removed(self.width)))

    def keep(self, request: BatchRequest, record: Callable[[], BatchRecord]) -> None:
        """The record has the photos already."""
        self.stored.mark_sent(has_noise=isinstance(request, NoisySumsRequest))

    def kept(self, accepted: Sequence[str]) -> Iterator[BatchRecord]:
        inherited = (self.inherited[batch] for batch in reversed(self.stored.orders.inherited_batches))
        for record in latest_labels(inherited):
            yield record.with_labels(self.inherited_places)
        for some, features in self.photos(self.stored.for_calibration(self.width)).chunks(self.width):
            yield BatchRecord(some.keys, features, some.labels)

    def photos(self, rows: Rows) -> Photos:
        keys = rows.digests[:, 0].astype(np.int64)
        places = np.arange(len(keys))
        return Photos(places, rows.labels, rows.digests, keys, rows.for_calibration, self._features)

    def _features(self, rows: Integers, digests: Digests, width: int) -> Features:
        """All the features of the tier, which replace the pixels when they are first needed."""
        table = self.stored.table
        keys = as_keys(digests)
        size = 2 * self.width
        lacking = [place for place, key in enumerate(keys) if table.has_pixels(key)]
        for start in range(0, len(lacking), _PIXELS_AT_ONCE):
            places = lacking[start : start + _PIXELS_AT_ONCE]
            some = [keys[place] for place in places]
            found = self.extractor.features(
                self.width, table.pixels(some), np.arange(len(some)), digests[places]
            )
            table.replace_pixels(
                {key: row.tobytes() for key, row in zip(some, found.astype("<i2"), strict=True)}
            )
        # A photo that `drod forget` has just erased counts as one without features.
        content = b"".join(table.features(key)[:size].ljust(size, b"\0") for key in keys)
        return np.frombuffer(content, "<i2").reshape(-1, self.width)


def classes_with_noise(request: NoisySumsRequest, tasks: Sequence[Sequence[int]]) -> list[int]:
    """The classes whose photos a noisy reply has. The other classes' rows are 0."""
    return sorted(set().union(*tasks[request.since : request.task + 1]))
