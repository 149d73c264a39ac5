"""Reading and dividing images for differential privacy: what becomes of a photo depends on it alone.

The ordinary rules balance splits and clients, and keep near-copies together, so one photo can move others.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.files import as_path
from drod._utils.seeds import generator
from drod.data.catalog import Catalog, image_files, make_catalog, shown
from drod.data.dataset import Dataset, Integers, Keys, Mask, Split
from drod.data.file_tree import scan
from drod.data.formats import archive, builtin, open_source, stored
from drod.data.formats.folder_paths import by_listed_classes
from drod.data.holdout import fractions, hold_out_by_hash
from drod.data.load import TEST_SHARE, load_catalog
from drod.data.names import key_of, known_spellings, tidy
from drod.data.tasks import TaskPlan, plan_tasks
from drod.settings import Settings
from drod.settings.data import DataSettings

_SPLITS = ("drawn", "train", "test")


def load_per_photo(data: DataSettings, classes: Sequence[str], display: Display) -> Dataset:
    """As `load_dataset`, with nothing guessed from the images. The tasks that the data names are dropped."""
    # The second reader weighs all the images to find groups and masks.
    data = data.model_copy(update={"near_copies": "ignore", "flip": False, "reader": 1})
    by_paths = _by_paths(data.source, list(map(tidy, classes)))
    catalog = by_paths or open_source(data, display)
    if catalog.is_scale_guessed:
        raise DrodError(
            f"The scale of the arrays in {data.source} would be guessed from their values, which "
            "privacy.epsilon does not allow. Give their range, or give them as uint8."
        )

    def is_test(split: Split) -> Mask:
        drawn = hold_out_by_hash(split, TEST_SHARE, "test")
        return np.choose(split.tasks, [drawn, False, True]) if by_paths and split.tasks is not None else drawn

    dataset = load_catalog(catalog, data, display, catalog.classes, own_rule=is_test).dataset
    ignored = "With privacy.epsilon, data.tasks takes the place of the tasks that the data names."
    return replace(
        dataset,
        train=replace(dataset.train, tasks=None),
        test=replace(dataset.test, tasks=None),
        tasks=(),
        notes=catalog.notes if by_paths else dataset.notes,
        warnings=dataset.warnings + (ignored,) * bool(dataset.tasks and not by_paths),
        per_photo=True,
    )


def _by_paths(source: str, classes: Sequence[str]) -> Catalog | None:
    """A folder of image files, each labelled by the folders on its own path. None for any other source.

    Its one part has each image's place in `_SPLITS` as its task, which keeps that beside it while it is read.
    """
    if source in builtin.CLASS_COUNTS or stored.is_stored(source):
        return None
    if (root := as_path(source)).is_file() and archive.is_archive(root):
        root = archive.unpacked(root)
    if not root.is_dir():
        return None
    places = {
        file: place
        for folder, place in by_listed_classes(scan(root, skips_thumbnails=False), classes).items()
        for file in folder.images
    }
    if not places:
        return None
    if not (listed := {file: place for file, place in places.items() if place}):
        raise DrodError(
            f"No image in {source} is under a folder that privacy.classes names: {listing(classes)}. "
            "List the class folders there, or name a table of labels as the data."
        )
    labels, splits, sites = zip(*listed.values(), strict=True)
    part = replace(
        image_files(list(listed), labels),
        tasks=[split or "drawn" for split in splits],
        clients=sites if any(sites) else None,
    )
    others = sorted(shown(folder, root) for folder in {file.parent for file in places.keys() - listed.keys()})
    warning = f"These folders are of no class in privacy.classes, and are left out: {listing(others)}."
    catalog = make_catalog(source, {"train": part}, warnings=[warning] * bool(others), layout="class folders")
    return replace(catalog, tasks=_SPLITS, root=root)


def listed_tasks(settings: Settings, known: Sequence[str]) -> TaskPlan:
    """The tasks that `privacy.classes` makes, after the `known` classes of a run being extended."""
    listed = list(known_spellings(map(tidy, settings.privacy.classes), known).values())
    return plan_tasks(listed, set(listed), {}, settings, known)


def hashed_owners(keys: Keys, labels: Integers, classes: Sequence[str], settings: Settings) -> Integers:
    """A client for each image [N], from its hash, the seed and, under `dirichlet`, its class's name."""
    clients, draws = len(settings.fleet.members()), fractions(keys, f"partition {settings.seed}")
    if settings.data.partition != "dirichlet":
        return np.asarray(np.minimum(draws * clients, clients - 1), np.int64)
    owners = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        rng = generator(settings.seed, "partition", key_of(classes[label].encode(errors="surrogatepass")))
        edges = np.cumsum(rng.dirichlet(np.full(clients, settings.data.alpha)))[:-1]
        owners[labels == label] = np.searchsorted(edges, draws[labels == label], side="right")
    return owners
