"""`suspects.csv` and `suspects.html`: the photos that a person should look at. Neither leaves its machine."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drod._utils.files import write_private
from drod.answers.output import Outputs
from drod.answers.rule import Rule
from drod.answers.suspects import rank_suspects, scores_for_labels
from drod.data.dataset import Images, Integers
from drod.data.pages import data_uris, render
from drod.results.labels import escape_formula

SUSPECTS_FILE = "suspects.csv"
SUSPECTS_PAGE = "suspects.html"

_MOST_SHOWN = 100
_PIXELS_AT_ONCE = 2**21
_IMAGES_RANKED_AT_ONCE = 8192


class LoadedTier(NamedTuple):
    """One tier of a finished model, as the machine that has the photos runs it."""

    classes: Sequence[str]
    rule: Rule
    outputs: Callable[[Images], Outputs]


class Album(NamedTuple):
    """N labelled photos, which are read and named only when asked for."""

    labels: Integers
    """[N] among the tier's classes."""
    side: int
    read: Callable[[Integers], Images]
    name_of: Callable[[int], str]

    def outputs(self, tier: LoadedTier, rows: Integers) -> Iterator[Outputs]:
        size = max(1, _PIXELS_AT_ONCE // self.side**2)
        return (tier.outputs(self.read(rows[start : start + size])) for start in range(0, len(rows), size))


class Finding(NamedTuple):
    margin: float
    album: Album
    row: int
    label: str
    likelier: str


def find_suspects(tier: LoadedTier, album: Album) -> Iterator[Finding]:
    """Among photos that the model has learnt. A tier without means finds none."""
    if tier.rule.means is not None:
        yield from _findings(tier, album, lambda outputs: scores_for_labels(outputs, tier.rule))


def find_mistakes(tier: LoadedTier, album: Album) -> Iterator[Finding]:
    """The held-out photos that the tier gets wrong."""
    return _findings(tier, album, lambda outputs: np.concatenate([some.scores for some in outputs]))


def write_review(folder: Path, suspects: Sequence[Finding], mistakes: Sequence[Finding]) -> None:
    suspects, mistakes = (sorted(found, key=lambda one: -one.margin) for found in (suspects, mistakes))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["path", "label", "likelier_class", "margin"])
    for one in suspects:
        names = (one.album.name_of(one.row), one.label, one.likelier)
        writer.writerow([*map(escape_formula, names), f"{one.margin:.3f}"])
    write_private(folder / SUSPECTS_FILE, text.getvalue().encode(errors="backslashreplace").decode())

    def shown(found: Sequence[Finding]) -> list[tuple[str, str, Finding]]:
        return [
            (data_uris(one.album.read(np.array([one.row])))[0], one.album.name_of(one.row), one)
            for one in found[:_MOST_SHOWN]
        ]

    counts = {"suspect_count": len(suspects), "mistake_count": len(mistakes)}
    page = render(
        __package__, "review.html.jinja", suspects=shown(suspects), mistakes=shown(mistakes), **counts
    )
    write_private(folder / SUSPECTS_PAGE, page)


def delete_review(folder: Path) -> None:
    for name in (SUSPECTS_FILE, SUSPECTS_PAGE):
        (folder / name).unlink(missing_ok=True)


def _findings(
    tier: LoadedTier, album: Album, scores_of: Callable[[Iterator[Outputs]], np.ndarray]
) -> Iterator[Finding]:
    every = np.arange(len(album.labels))
    for rows in np.array_split(every, 1 + len(every) // _IMAGES_RANKED_AT_ONCE) if len(every) else ():
        found = rank_suspects(scores_of(album.outputs(tier, rows)), album.labels[rows])
        for row, likelier, margin in zip(rows[found.rows], found.likelier, found.margins, strict=True):
            yield Finding(
                float(margin), album, int(row), tier.classes[album.labels[row]], tier.classes[likelier]
            )
