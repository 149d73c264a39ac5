"""Parses a tier's limit, such as `2 MB`, `30M macs` or `600 MB memory`."""

import re
from typing import Literal, NamedTuple

Unit = Literal["ratio", "bytes", "multiply-adds", "parameters", "memory"]

_LIMIT = re.compile(
    r"(\d+\.?\d*(?:e[-+]?\d{1,2})?|\.\d+) *([kmg]i?)? *"
    r"(?:(b|bytes|macs?|multiply-adds|params|parameters)|(?:b|bytes)? *(?:of +)?(memory|ram))?"
)
_FACTORS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_UNITS: dict[str, Unit] = {"": "ratio", "b": "bytes", "m": "multiply-adds", "p": "parameters"}


class Limit(NamedTuple):
    amount: float
    unit: Unit


def parse_limit(text: str) -> Limit:
    if match := _LIMIT.fullmatch(text.strip().lower()):
        number, factor, unit, memory = match.groups("")
        limit = Limit(float(number) * _FACTORS[factor], "memory" if memory else _UNITS[unit[:1]])
        if limit.amount > 0 and (unit or memory or limit.amount <= 1):
            return limit
    raise ValueError(
        f"fleet.limits cannot take {text!r}. Give a size, a count or a ratio, as in 2MB, 30M macs, "
        "500k params, 600MB memory or 0.25"
    )
