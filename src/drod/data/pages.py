"""What the offline pages of photos share: inline thumbnails, and templates that keep text as text."""

import base64
import io
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from drod._utils.errors import printable
from drod.data.dataset import Images

if TYPE_CHECKING:
    import jinja2

_LARGEST_SIDE = 128


def render(package: str, template: str, **values: object) -> str:
    return _environment(package).get_template(template).render(**values)


def data_uris(images: Images | Sequence[Images]) -> list[str]:
    from PIL import Image

    uris = []
    for pixels in images:
        image = Image.fromarray(pixels)
        image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        file = io.BytesIO()
        image.save(file, "JPEG", quality=92, subsampling=0)
        uris.append(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")
    return uris


@cache
def _environment(package: str) -> "jinja2.Environment":
    import jinja2

    def finalize(value: object) -> object:
        return printable(value) if type(value) is str else value  # a macro's result is a subclass, and safe

    return jinja2.Environment(
        loader=jinja2.PackageLoader(package, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=finalize,
        trim_blocks=True,
    )
