"""Whether the scale at which deep images are read would leave them flat, or clip them."""

import json
from collections.abc import Callable

import numpy as np

from drod._utils.errors import DrodError
from drod.data.dataset import Range

_NARROW_RANGE = 1 / 4

Field = Callable[[str], np.ndarray]
"""Gives one field of the images' records, as [N]."""


def better_range(field: Field) -> Range:
    """The range that deep images fill, if their type's whole range would clip them or leave them flat."""
    white = field("white")
    if not (deep := white > 0).any():
        return ()
    low, high, top = float(field("low")[deep].min()), float(field("high")[deep].max()), white.max()
    is_narrow = high - low < _NARROW_RANGE * top and deep.mean() >= 0.5
    if not (is_narrow or _overflows(low, high, (0, top))) or low == high:
        return ()
    return float(f"{low:.8g}"), float(f"{high:.8g}")


def intensity_warnings(field: Field, chosen: Range, may_stop: bool = True) -> list[str]:
    """With `may_stop`, raises if the images would be blank or clipped."""
    deep = field("white") > 0
    if chosen and deep.any():
        lows, highs = field("low")[deep], field("high")[deep]
        low, high = np.median(lows), np.median(highs)
        if high < chosen[0] or low > chosen[1] or _overflows(low, high, chosen, margin=0.5):
            return [
                f"The images' values run from {lows.min():g} to {highs.max():g}, but data.intensity_range is "
                f"{range_text(chosen)}, so much of each turns black or white. A run keeps its range for good."
            ]
    elif better := better_range(field):
        (low, high), top = better, field("white").max()
        fault = (
            f"The images' values run from {low:g} to {high:g}, but 0 is read as black and {top:g} as white."
        )
        hint = f"Train with data.intensity_range={range_text(better)}."
        if _overflows(low, high, (0, top)) or high - low < top / 128:
            if may_stop:
                raise DrodError(f"{fault} That loses most of each image.\n{hint}")
            return [f"{fault} That loses most of each image. {hint}"]
        return [f"{fault} That leaves little contrast. {hint}"]
    return []


def _overflows(low: float, high: float, limits: Range, margin: float = 0.1) -> bool:
    room = margin * (limits[1] - limits[0])
    return low < limits[0] - room or high > limits[1] + room


def range_text(levels: Range) -> str:
    return json.dumps([int(level) if level % 1 == 0 else level for level in levels], separators=(",", ":"))
