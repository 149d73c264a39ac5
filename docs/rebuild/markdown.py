"""Tables and their entries as text."""

import math
from collections.abc import Iterable, Sequence

from docs.rebuild.runs import Score, Seeds, by_seed, class_il
from drod.reports.study.estimates import mean_and_sd

NOT_RUN = "not run"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    rules = ["---" if column < text_columns else "--:" for column in range(len(headers))]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (headers, rules, *rows))


def spread(runs: Seeds, score: Score = class_il) -> str:
    """The mean, and the sd if there are several seeds."""
    if not runs:
        return NOT_RUN
    mean, sd = mean_and_sd(by_seed(runs, score))
    return f"{mean:.1f}" if math.isnan(sd) else f"{mean:.1f} ± {sd:.1f}"
