"""One offline page with a strip of thumbnails for each class, as the model will see them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from drod._utils.errors import DrodError
from drod._utils.files import write_text
from drod.data.checks.leaks import has_copy
from drod.data.checks.signal import spread
from drod.data.dataset import Integers
from drod.data.load import Loaded
from drod.data.pages import data_uris, render
from drod.data.partition import positions_of

MOST_CLASSES = 300
MOST_SETS = 24

_IN_A_STRIP = 10
_IN_A_SET = 4
_MARK = b'<meta name="drod-inspection"'


def check_page(path: Path) -> None:
    """Only an earlier page may be overwritten."""
    if path.exists():
        with path.open("rb") as file:
            if _MARK not in file.read(256):
                raise DrodError(f"{path} exists already. Remove it, or name another file.")


def write_page(path: Path, inspection: object, loaded: Loaded) -> None:
    dataset, decoded, copies, is_test = loaded
    by_class = positions_of(dataset.train.labels, len(dataset.classes))[:MOST_CLASSES]
    images_of_train = np.flatnonzero(~is_test)
    strips = {}
    for name, rows in zip(dataset.classes, by_class, strict=False):
        shown = spread(rows, _IN_A_STRIP)
        files = map(decoded.name, images_of_train[shown].tolist())
        strips[name] = list(zip(data_uris(dataset.train.images[shown]), files, strict=True))
    row_in_split = np.where(is_test, np.cumsum(is_test), np.cumsum(~is_test)) - 1
    sets = []
    for members in _sets_to_show(copies.clusters, decoded.labels):
        images = [
            (dataset.test if is_test[one] else dataset.train).images[row_in_split[one]] for one in members
        ]
        captions = [
            (decoded.name(one), dataset.classes[decoded.labels[one]], bool(is_test[one])) for one in members
        ]
        sets.append(list(zip(data_uris(images), captions, strict=True)))

    write_text(path, render(__package__, "inspection.html.jinja", found=inspection, strips=strips, sets=sets))


def _sets_to_show(clusters: Integers, labels: Integers) -> Iterator[list[int]]:
    """A few images of each of some sets of copies. Sets under several labels come first, and show each."""
    _, first, inverse = np.unique(clusters, return_index=True, return_inverse=True)
    mixed = np.unique(clusters[labels != labels[first][inverse]])[:MOST_SETS]
    others = spread(np.setdiff1d(clusters[has_copy(clusters)], mixed), MOST_SETS)
    for cluster in np.concatenate([mixed, others])[:MOST_SETS]:
        members = np.flatnonzero(clusters == cluster)
        one_of_each = members[np.unique(labels[members], return_index=True)[1]]
        yield list(dict.fromkeys([*one_of_each.tolist(), *spread(members, _IN_A_SET).tolist()]))[:_IN_A_SET]
