"""A document as one HTML page that loads nothing else and runs no script."""

import base64
import io
from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from drod.results.document import REPORT_FORMAT, UNDEFINED, Chart, Document, Matrices, Table, text_of
from drod.results.figures import render
from drod.results.labels import one_line

MOST_NUMBERED_TASKS = 20
"""Larger matrices become pictures: their numbers would be neither legible nor quick to write."""

_SHADE = (0, 94, 158)


def to_html(document: Document, style: str = "") -> str:
    """`style` is more CSS, of our own."""
    return _template().render(document=document, format=REPORT_FORMAT, style=style)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_legible,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"text": text_of, "chart_uri": _chart_uri, "heat_map_uri": _heat_map_uri}
    environment.tests |= {
        "table": lambda part: isinstance(part, Table),
        "chart": lambda part: isinstance(part, Chart),
        "matrices": lambda part: isinstance(part, Matrices),
    }
    environment.globals |= {
        "most_numbered": MOST_NUMBERED_TASKS,
        "shade": " ".join(map(str, _SHADE)),
        "undefined": UNDEFINED,
    }
    return environment.get_template("page.html.jinja")


def _legible(value: Any) -> Any:
    # A macro's output is a subclass of str, and has been through here already.
    return one_line(value) if type(value) is str else value


def _chart_uri(chart: Chart) -> str:
    return _data_uri("image/svg+xml", *render(chart, "svg"))


def _heat_map_uri(matrix: Sequence[Sequence[float | None]]) -> str:
    """One pixel for each entry, as opaque as the entry is high."""
    pixels = np.zeros((len(matrix), len(matrix), 4), np.uint8)
    pixels[..., :3] = _SHADE
    for task, row in enumerate(matrix):
        pixels[task, : len(row), 3] = np.nan_to_num(np.array(row, float)).clip(0, 100) * 2.55
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return _data_uri("image/png", buffer.getvalue())


def _data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
