"""The suspects and the mistakes among a watching client's photos, under the version that it has installed."""

from pathlib import Path

import numpy as np

from drod.answers.review import Album, LoadedTier, find_mistakes, find_suspects, write_review
from drod.data.aliases import places_among
from drod.data.catalog import shown
from drod.data.dataset import Images, Integers
from drod.inbox.record import Record
from drod.inbox.scanner import Scanner

# Each version reads them from their files again, which must not take longer with every month.
_NEWEST = 1000


def review_inbox(folder: Path, record: Record, scanner: Scanner, tier: LoadedTier, side: int) -> None:
    places = record.model.places
    learnt = [key for key in record.files if key in places and key not in record.forgotten]
    newest = sorted(learnt, key=lambda key: -record.files[key].since)[:_NEWEST]

    def album(is_trained: bool) -> Album:
        files = [record.files[key] for key in newest if places[key].is_trained == is_trained]
        labels = places_among([file.label for file in files], tier.classes, record.orders.memo.aliases)
        paths = [file.path for file, label in zip(files, labels, strict=True) if label >= 0]

        def read(rows: Integers) -> Images:
            photos = (scanner.read(paths[row]) for row in rows)
            gone = np.zeros((side, side, 3), np.uint8)
            return np.stack([photo.pixels if photo else gone for photo in photos])

        return Album(labels[labels >= 0], side, read, lambda row: shown(scanner.path_of(paths[row]), Path()))

    write_review(folder, list(find_suspects(tier, album(True))), list(find_mistakes(tier, album(False))))
