"""The shared Matplotlib style, and rendering a chart as SVG, PDF or PNG."""

import io
import threading
import warnings
from collections.abc import Mapping
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from drod.results.document import REPORT_FORMAT, Chart

PAGE_INCHES = 6.5
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#808080")
"""Okabe and Ito's palette, which colour-blind readers can tell apart, with grey for its faint yellow."""
MARKERS = "osD^vPX<>*hp"

_STYLE: dict[Any, Any] = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "errorbar.capsize": 2,
    "text.parse_math": False,  # a dollar sign in a user's label is a dollar sign
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",  # the browser has fonts for scripts that Matplotlib's font lacks
    "svg.hashsalt": "drod",
    "savefig.dpi": 200,
}
_CREATOR = f"drod report, format {REPORT_FORMAT}"
# No dates, so that the same runs give the same bytes.
_METADATA: Mapping[str, dict[str, str | None]] = {
    "svg": {"Creator": None, "Date": None, "Format": None, "Type": None},
    "pdf": {"Creator": _CREATOR, "CreationDate": None},
    "png": {"Software": _CREATOR},
}
# Matplotlib reads its style from one table for the whole process.
_style_lock = threading.Lock()


def render(chart: Chart, *formats: str) -> list[bytes]:
    """Draw a chart once and save it in each format, whatever style the user's own figures have."""
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with _style_lock, matplotlib.rc_context(defaults | _STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
        figure = Figure(figsize=chart.inches, layout="constrained")
        chart.draw(figure)
        return [_saved(figure, kind) for kind in formats]


def _saved(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, metadata=_METADATA[kind])
    return buffer.getvalue()
