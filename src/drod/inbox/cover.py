"""Which changes a client can put in a secure total of sums, so that no row of the total shows one photo.

A row adds up one class's photos of one part. The server may also know an earlier total that never entered the
model, so the difference from that must show no photo either.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from drod.inbox.batches import Change, Part
from drod.privacy.thresholds import is_hidden

ClassOf = Callable[[str], str | None]
"""From a folder's name to its class."""

_RowName = tuple[str | None, Part]


@dataclass
class _Row:
    fixed: set[Change] = field(default_factory=set)
    """The changes that can be in no other row."""

    earlier: set[Change] = field(default_factory=set)

    def is_hidden_with(self, new_photos: int) -> bool:
        is_repeat = not self.fixed.isdisjoint(self.earlier)
        difference = len(self.fixed ^ self.earlier) + new_photos if is_repeat else 0
        return is_hidden(len(self.fixed) + new_photos) and is_hidden(difference)


def covered(changes: Iterable[Change], class_of: ClassOf, sent: Collection[Change] = ()) -> list[Change]:
    """Those of `changes` to training photos that hide each other. A new photo may change its part for that.

    `sent` are the changes in opened totals that are not in the model.
    """
    as_sent = {(change.key, change.new.label): change for change in sent if change.new and not change.old}
    left = [
        as_sent.get((change.key, change.new.label), change) if change.new and not change.old else change
        for change in changes
    ]
    while True:
        placed, exposed = _place(left, class_of, set(sent))
        if not exposed:
            return placed
        left = [change for change in left if change not in exposed]


def _place(changes: list[Change], class_of: ClassOf, sent: set[Change]) -> tuple[list[Change], set[Change]]:
    """The changes with their parts, and some that must be left out before the rest can go."""

    def rows_of(change: Change) -> list[_RowName]:
        return [(class_of(place.label), place.part) for place in (change.old, change.new) if place]

    rows: dict[_RowName, _Row] = defaultdict(_Row)
    new: dict[str | None, list[Change]] = defaultdict(list)
    placed = []
    for change in sent:
        for row in rows_of(change):
            rows[row].earlier.add(change)
    for change in changes:
        if change.new and not change.old and change not in sent:
            new[class_of(change.new.label)].append(change)
            continue
        placed.append(change)
        for row in rows_of(change):
            rows[row].fixed.add(change)
    exposed: set[Change] = set()
    retired = {part: rows.pop((name, part)) for name, part in list(rows) if name is None}
    for name in {name for name, _ in rows} | new.keys():
        own = rows[name, "fit"], rows[name, "calibration"]
        if (divided := _divide(new[name], *own)) is not None:
            placed += divided
        else:
            thin = [row.fixed for row in own if not row.is_hidden_with(0)]
            exposed |= min(thin, key=len) if thin else set(new[name])
    # A retired class has no row of its own, and gets no new photos. Any others in the Gram matrix hide it.
    fresh = [change for change in placed if change not in sent]
    for part, remains in retired.items():
        others = {change for change in fresh if rows_of(change)[0][1] == part} - remains.fixed
        if not remains.is_hidden_with(len(others)):
            exposed |= remains.fixed
    return placed, exposed


def _divide(new: list[Change], fit: _Row, calibration: _Row) -> list[Change] | None:
    """One class's `new` photos, with as few as possible in the other part than their hashes say."""
    places = sorted(((change.key, change.new) for change in new if change.new), key=lambda pair: pair[1].part)
    natural = sum(place.part == "calibration" for _, place in places)
    for count in sorted(range(len(new) + 1), key=lambda count: abs(count - natural)):
        if calibration.is_hidden_with(count) and fit.is_hidden_with(len(new) - count):
            return [
                Change(key, None, place._replace(part="calibration" if index < count else "fit"))
                for index, (key, place) in enumerate(places)
            ]
    return None
