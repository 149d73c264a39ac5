"""Sorts the folder's photos into the page's three queues, and each queue into groups."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from drod._utils.errors import printable
from drod.data.names import known_spellings
from drod.runs.client_folder import REVIEW_FOLDER
from drod.serving.asking import questions
from drod.serving.folder import Listing, Photo
from drod.serving.likeness import group_by_likeness, likeness_to_classes
from drod.serving.survey import Look, Looks

Queue = Literal["label", "unknown", "suspect"]

_NOTABLE_GAP = 0.2


class Group(NamedTuple):
    """Photos that one decision is likely to suit."""

    key: str
    title: str
    suggestion: str
    """The class that they probably have, if the model can tell."""

    photos: list[Photo]


class Queues:
    """The queues as they stand at one moment."""

    def __init__(
        self, listing: Listing, looks: Looks, is_confirmed: Callable[[Photo], bool], client_folder: Path
    ) -> None:
        self._looks = looks
        self._unseen: list[Photo] = []
        self._known: list[tuple[Photo, Look]] = []
        self._unknown: list[tuple[Photo, Look]] = []
        self.unreadable = 0
        self.waiting = 0
        """The photos that the model has yet to look at."""

        labelled = []
        for photo in listing.photos.values():
            look = looks.by_content.get(photo.content)
            is_seen = photo.content in looks.by_content
            self.waiting += bool(looks.tier) and not is_seen
            if is_seen and not look:
                self.unreadable += 1
            elif photo.label:
                labelled.append(photo)
            elif look:
                (self._unknown if look.prediction.unknown else self._known).append((photo, look))
            else:
                self._unseen.append(photo)
        unconfirmed = [photo for photo in labelled if not is_confirmed(photo)]
        self._suspect_groups = [
            *_held_batches(unconfirmed, client_folder),
            *self._suspects(labelled, set(unconfirmed)),
        ]

    def sizes(self) -> dict[Queue, int]:
        return {
            "label": len(self._known) + len(self._unseen),
            "unknown": len(self._unknown),
            "suspect": len({photo.name for group in self._suspect_groups for photo in group.photos}),
        }

    def groups(self, queue: Queue) -> list[Group]:
        found = {"label": self._to_label, "unknown": self._alike, "suspect": lambda: self._suspect_groups}
        return [group for group in found[queue]() if group.photos]

    def _to_label(self) -> list[Group]:
        groups = []
        logits = np.array([look.logits for _, look in self._known])
        for suggested, is_least_certain, rows in questions(logits) if len(logits) else ():
            assert self._looks.tier
            label = self._looks.tier.classes[suggested]
            key, title = (
                (f"class/{label}", label)
                if is_least_certain
                else (f"likely/{label}", f"{label}, more certain")
            )
            groups.append(Group(key, title, label, [self._known[row][0] for row in rows.tolist()]))
        return [*groups, Group("files", "In file order", "", self._unseen)]

    def _alike(self) -> list[Group]:
        if not self._unknown:
            return []
        photos = [photo for photo, _ in self._unknown]
        sketches = np.array([look.sketch for _, look in self._unknown])
        found = group_by_likeness(sketches, self._looks.centre)
        grouped = {row for rows in found for row in rows.tolist()}
        groups = [
            Group(f"alike/{number}", f"Group {number}", "", [photos[row] for row in rows])
            for number, rows in enumerate(found, start=1)
        ]
        rest = [photo for row, photo in enumerate(photos) if row not in grouped]
        return [*groups, Group("rest", "Like no other", "", rest)]

    def _suspects(self, labelled: list[Photo], unconfirmed: set[Photo]) -> list[Group]:
        """By label and likelier class. First come the photos that are most like another class's photos."""
        seen = [(photo, look) for photo in labelled if (look := self._looks.by_content.get(photo.content))]
        if not (seen and self._looks.tier):
            return []
        names, labels = np.unique([photo.label for photo, _ in seen], return_inverse=True)
        cosines = likeness_to_classes(np.array([look.sketch for _, look in seen]), labels, self._looks.centre)
        gaps = cosines.max(axis=1) - cosines[np.arange(len(labels)), labels]
        classes = set(self._looks.tier.classes)
        spelled = known_spellings(names.tolist(), classes)
        doubted = []
        for (photo, look), gap, nearest in zip(
            seen, gaps.tolist(), names[cosines.argmax(axis=1)].tolist(), strict=True
        ):
            # The model cannot agree with a label that it has not learnt yet.
            disagrees = spelled[photo.label] in classes and spelled[photo.label] != look.prediction.label
            if (disagrees or gap > _NOTABLE_GAP) and photo in unconfirmed:
                doubted.append((-gap, photo, look.prediction.label if disagrees else nearest))
        by_pair = defaultdict(list)
        for _, photo, likelier in sorted(doubted):
            by_pair[photo.label, likelier].append(photo)
        return [
            Group(f"pair/{label}/{likelier}", f"In {label}, looks like {likelier}", likelier, photos)
            for (label, likelier), photos in by_pair.items()
        ]


def _held_batches(labelled: list[Photo], client_folder: Path) -> list[Group]:
    """The photos that a watching client lists for review, by batch and label."""
    groups = []
    for path in sorted((client_folder / REVIEW_FOLDER).glob("batch-*.txt")):
        with suppress(OSError):  # the client has just withdrawn the list
            # The client wrote each path from where it was started, so only the ends can be compared.
            lines = [Path(line).parts for line in path.read_text("utf-8").splitlines()]
            ends = {"/".join(parts[start:]) for parts in lines for start in range(len(parts))}
            by_label = defaultdict(list)
            for photo in labelled:
                if printable(photo.name) in ends:
                    by_label[photo.label].append(photo)
            number = re.sub(r"\D", "", path.stem)
            groups += [
                Group(f"batch/{number}/{label}", f"In {label}, of the held batch {number}", "", photos)
                for label, photos in by_label.items()
            ]
    return groups
