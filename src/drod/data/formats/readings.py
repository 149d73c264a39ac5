"""When a source can be read in several ways: tries each, and offers the user those that work."""

import shlex
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from drod._utils.errors import DrodError, listing
from drod.data.catalog import Catalog
from drod.data.names import folded
from drod.settings.data import DataSettings

Change = dict[str, str | int]
"""Fields of `DataSettings`, with their new values."""

_MOST_TRIED = 24
_CLASSES_SHOWN = 4


class Reading(NamedTuple):
    change: Change
    catalog: Catalog


class DoubtError(DrodError):
    """The source has no clear reading. Each of `changes` to the settings may give one."""

    def __init__(self, fault: str, changes: Sequence[Change] = ()) -> None:
        super().__init__(fault)
        self.changes = list(changes)


class ChoiceError(DrodError):
    """A doubt, with the `readings` that settle it."""

    def __init__(self, fault: str, readings: Sequence[Reading] = ()) -> None:
        offers = ["It can be read in these ways:", *map(_offer, readings)] if readings else []
        super().__init__("\n".join([fault, *offers]))
        self.readings = readings

    def change_for(self, known_classes: Sequence[str]) -> Change | None:
        """That of the reading of this source which best matches a model's classes, if any has one of them."""
        known = set(map(folded, known_classes))

        def match(reading: Reading) -> float:
            classes = set(map(folded, reading.catalog.classes))
            return len(classes & known) / len(classes) * ("source" not in reading.change)

        best = max(self.readings, key=match, default=None)
        return best.change if best and match(best) else None


def working_readings(
    doubt: DoubtError, settings: DataSettings, read: Callable[[DataSettings], Catalog]
) -> Iterator[Reading]:
    """The different readings that `doubt` leads to, through further doubts if need be."""
    waiting, found = deque(doubt.changes), set()
    for _ in range(_MOST_TRIED):
        if not waiting:
            return
        change = waiting.popleft()
        try:
            catalog = read(settings.model_copy(update=change))
        except DoubtError as further:
            waiting += [change | more for more in further.changes if change.keys().isdisjoint(more)]
        except DrodError:
            continue
        else:
            content = tuple((tuple(part.files), tuple(part.labels)) for part in catalog.parts())
            is_taught = not (catalog.train and set(catalog.classes) - set(catalog.train.labels))
            has_classes = len(catalog.classes) > 1 or change.get("layout") == "sites"  # which may add one
            if has_classes and is_taught and content not in found:
                found.add(content)
                yield Reading(change, catalog)


def _offer(reading: Reading) -> str:
    change, catalog = dict(reading.change), reading.catalog
    source = [f"{shlex.quote(str(change.pop('source')))} as the data"] if "source" in change else []
    sets = " ".join(f"--set {shlex.quote(f'data.{key}={value}')}" for key, value in change.items())
    how = ", with ".join(filter(None, [*source, sets]))
    images, classes = sum(len(part.labels) for part in catalog.parts()), catalog.classes
    names = listing(classes[:_CLASSES_SHOWN]) + ", …" * (len(classes) > _CLASSES_SHOWN)
    return f"  {how}\n      {images:,} images in {len(classes):,} classes: {names}"
