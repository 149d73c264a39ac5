"""How a source will be read, as `drod inspect` reports it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from drod._utils.display import Display
from drod.data.catalog import TooManySkippedError
from drod.data.checks.leaks import has_copy, with_other_labels
from drod.data.dataset import Fault, Integers
from drod.data.inspection_page import check_page, write_page
from drod.data.load import Loaded, load_and_check
from drod.data.partition import positions_of
from drod.settings import Settings
from drod.settings.keys import as_flat
from drod.settings.learners import data_as_used

_SHOWN_SETTINGS = (
    "layout",
    "class_level",
    "label_column",
    "path_column",
    "group_column",
    "image_size",
    "resize",
    "flip",
    "intensity_range",
    "near_copies",
    "max_skipped",
)


@dataclass(frozen=True)
class Inspection:
    source: str
    layout: str
    """Where the labels come from, in a few words."""
    classes: dict[str, dict[str, int]]
    """Each class's images in `train` and in `test`."""
    splits: dict[str, int]
    has_test_split: bool
    """If not, drod holds one out."""
    sites: dict[str, int]
    """The training images of each site or client that the data names."""
    tasks: dict[str, int]
    sizes: dict[str, tuple[int, int]]
    """Width and height of the `smallest`, the `median` and the `largest` image, by area."""
    unreadable: dict[str, str]
    """Each file that is left out, with the cause."""
    copies: tuple[tuple[str, ...], ...]
    """Each set of images that are copies or near-copies of each other."""
    copies_across_splits: int
    """Test images with such a copy among the training images."""
    copies_across_labels: int
    settings: dict[str, Any]
    """Those that decide how the images are read."""
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    fingerprint: str


def inspect_source(
    resolve: Callable[[dict[str, Any]], Settings], page: Path | None, display: Display
) -> Inspection:
    """`resolve` gives the settings of a run on the source, with some more overrides."""
    if page:
        check_page(page)

    def load(more: dict[str, Any]) -> tuple[Settings, Loaded]:
        settings = resolve(more)
        return settings, load_and_check(data_as_used(settings), display)

    try:
        stops, (settings, loaded) = [], load({})
    except TooManySkippedError as error:
        stops = [f"A run would stop here. {error}"]
        settings, loaded = load({"data.max_skipped": 1})
    inspection = _describe(loaded, settings, stops)
    if page:
        write_page(page, inspection, loaded)
    return inspection


def _describe(loaded: Loaded, settings: Settings, stops: list[str]) -> Inspection:
    dataset, decoded, (clusters, pictures, _), is_test = loaded

    def counts(names: tuple[str, ...], indices: Integers | None) -> dict[str, int]:
        numbers = [] if indices is None else np.bincount(indices, minlength=len(names)).tolist()
        return dict(zip(names, numbers, strict=True))

    train, test = (counts(dataset.classes, split.labels) for split in (dataset.train, dataset.test))
    widths, heights = decoded.field("width"), decoded.field("height")
    by_area = np.argsort(widths * heights.astype(np.int64), kind="stable")
    places = {"smallest": by_area[0], "median": by_area[len(by_area) // 2], "largest": by_area[-1]}
    copied = np.flatnonzero(has_copy(clusters))
    distinct, set_of = np.unique(clusters[copied], return_inverse=True)
    flat = as_flat(settings) | {"data.flip": data_as_used(settings).flip}
    return Inspection(
        source=settings.data.source,
        layout=dataset.layout,
        classes={name: {"train": train[name], "test": test[name]} for name in dataset.classes},
        splits={"train": len(dataset.train.labels), "test": len(dataset.test.labels)},
        has_test_split=bool(decoded.catalog.test),
        sites=counts(dataset.clients, dataset.train.clients),
        tasks=counts(dataset.tasks, dataset.train.tasks),
        sizes={name: (int(widths[image]), int(heights[image])) for name, image in places.items()},
        unreadable={name: str(fault) for name, fault in decoded.faults() if fault > Fault.CUT_SHORT},
        copies=tuple(
            sorted(tuple(map(decoded.name, copied[own])) for own in positions_of(set_of, len(distinct)))
        ),
        copies_across_splits=int(np.isin(clusters[is_test], clusters[~is_test]).sum()),
        copies_across_labels=len(with_other_labels(decoded, pictures)),
        settings={f"data.{name}": flat[f"data.{name}"] for name in _SHOWN_SETTINGS},
        notes=dataset.notes,
        warnings=(*stops, *dataset.warnings),
        fingerprint=dataset.fingerprint,
    )
