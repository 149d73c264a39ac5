"""One offline page with a strip of thumbnails for each class, as the model will see them."""

import base64
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from drod._utils.errors import DrodError, printable
from drod._utils.files import write_text
from drod.data.checks.leaks import has_copy
from drod.data.checks.signal import spread
from drod.data.dataset import Images, Integers
from drod.data.load import Loaded
from drod.data.partition import positions_of

MOST_CLASSES = 300
MOST_SETS = 24

_IN_A_STRIP = 10
_IN_A_SET = 4
_LARGEST_SIDE = 128
_MARK = b'<meta name="drod-inspection"'


def check_page(path: Path) -> None:
    """Only an earlier page may be overwritten."""
    if path.exists():
        with path.open("rb") as file:
            if _MARK not in file.read(256):
                raise DrodError(f"{path} exists already. Remove it, or name another file.")


def write_page(path: Path, inspection: object, loaded: Loaded) -> None:
    import jinja2

    dataset, decoded, copies, is_test = loaded
    by_class = positions_of(dataset.train.labels, len(dataset.classes))[:MOST_CLASSES]
    images_of_train = np.flatnonzero(~is_test)
    strips = {}
    for name, rows in zip(dataset.classes, by_class, strict=False):
        shown = spread(rows, _IN_A_STRIP)
        files = map(decoded.name, images_of_train[shown].tolist())
        strips[name] = list(zip(_uris(dataset.train.images[shown]), files, strict=True))
    row_in_split = np.where(is_test, np.cumsum(is_test), np.cumsum(~is_test)) - 1
    sets = []
    for members in _sets_to_show(copies.clusters, decoded.labels):
        images = [
            (dataset.test if is_test[one] else dataset.train).images[row_in_split[one]] for one in members
        ]
        captions = [
            (decoded.name(one), dataset.classes[decoded.labels[one]], bool(is_test[one])) for one in members
        ]
        sets.append(list(zip(_uris(images), captions, strict=True)))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
        trim_blocks=True,
    )
    template = environment.get_template("inspection.html.jinja")
    write_text(path, template.render(found=inspection, strips=strips, sets=sets))


def _sets_to_show(clusters: Integers, labels: Integers) -> Iterator[list[int]]:
    """A few images of each of some sets of copies. Sets under several labels come first, and show each."""
    _, first, inverse = np.unique(clusters, return_index=True, return_inverse=True)
    mixed = np.unique(clusters[labels != labels[first][inverse]])[:MOST_SETS]
    others = spread(np.setdiff1d(clusters[has_copy(clusters)], mixed), MOST_SETS)
    for cluster in np.concatenate([mixed, others])[:MOST_SETS]:
        members = np.flatnonzero(clusters == cluster)
        one_of_each = members[np.unique(labels[members], return_index=True)[1]]
        yield list(dict.fromkeys([*one_of_each.tolist(), *spread(members, _IN_A_SET).tolist()]))[:_IN_A_SET]


def _uris(images: Images | Sequence[Images]) -> list[str]:
    from PIL import Image

    uris = []
    for pixels in images:
        image, file = Image.fromarray(pixels), io.BytesIO()
        image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        image.save(file, "JPEG", quality=92, subsampling=0)
        uris.append(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")
    return uris
