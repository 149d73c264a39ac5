"""One offline page with a strip of thumbnails for each class, as the model will see them."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from drod._utils.errors import DrodError, printable
from drod._utils.files import write_text
from drod.data.checks.leaks import has_copy
from drod.data.checks.signal import spread
from drod.data.dataset import Images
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
    strips = {
        name: _uris(dataset.train.images[spread(rows, _IN_A_STRIP)])
        for name, rows in zip(dataset.classes, by_class, strict=False)
    }
    row_in_split = np.where(is_test, np.cumsum(is_test), np.cumsum(~is_test)) - 1
    sets = []
    for cluster in spread(np.unique(copies.clusters[has_copy(copies.clusters)]), MOST_SETS):
        members = spread(np.flatnonzero(copies.clusters == cluster), _IN_A_SET).tolist()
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


def _uris(images: Images | Sequence[Images]) -> list[str]:
    from PIL import Image

    uris = []
    for pixels in images:
        image, file = Image.fromarray(pixels), io.BytesIO()
        image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        image.save(file, "JPEG", quality=92, subsampling=0)
        uris.append(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")
    return uris
