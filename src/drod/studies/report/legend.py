"""A figure legend that wraps long labels."""

import math
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from drod.results.labels import one_line, shortened

_LONGEST_LABEL = 100


def wrapped(text: str, width: int) -> str:
    """`text` wrapped to `width`, at commas where possible, so that a setting stays with its value."""
    lines: list[str] = []
    for words in re.split(r"(?<=,) ", shortened(one_line(text), _LONGEST_LABEL)):
        if lines and len(lines[-1]) + len(words) < width:
            lines[-1] += f" {words}"
        else:
            lines += textwrap.wrap(words, width)
    return "\n".join(lines)


class Legend:
    """A legend below the axes, in as many columns as fit. `inches` is its height, known before drawing."""

    _CHARACTERS_PER_INCH = 15
    _HANDLE_CHARACTERS = 7

    def __init__(self, labels: Sequence[str], styles: Sequence[dict[str, Any]], width: float) -> None:
        room = int(width * self._CHARACTERS_PER_INCH)
        self.styles = styles
        self._labels = [wrapped(label, room - self._HANDLE_CHARACTERS) for label in labels]
        longest = max(len(line) for label in self._labels for line in label.split("\n"))
        self._columns = max(1, min(len(labels), room // (longest + self._HANDLE_CHARACTERS)))
        lines = sum(label.count("\n") + 1 for label in self._labels)
        self.inches = 0.1 + 0.17 * math.ceil(lines / self._columns) if any(labels) else 0.0

    def draw(self, figure: Figure) -> None:
        if self.inches:
            handles = [Line2D([], [], **style) for style in self.styles]
            figure.legend(
                handles, self._labels, loc="outside lower center", ncols=self._columns, columnspacing=1.2
            )
