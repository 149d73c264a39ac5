"""Tables and their entries as text."""

from collections.abc import Iterable, Mapping, Sequence

from docs.rebuild.runs import FLEET_AND_TIERS, SEEDS, Changes, Score, Seeds, by_seed, class_il, seeds_of
from drod.studies.report.seed_statistics import mean_and_sd

NOT_RUN = "not run"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    rules = ["---" if column < text_columns else "--:" for column in range(len(headers))]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (headers, rules, *rows))


def spread(runs: Seeds, score: Score = class_il) -> str:
    """The mean, with the sd of several seeds, and their number if it is not the usual one."""
    if not runs:
        return NOT_RUN
    mean, sd = mean_and_sd(by_seed(runs, score))
    if len(runs) == 1:
        return f"{mean:.1f}"
    return f"{mean:.1f} ± {sd:.1f}" + ("" if len(runs) == len(SEEDS) else f" ({len(runs)} seeds)")


def score_table(
    heading: str, arms: Mapping[str, Changes], scores: Mapping[str, Score] = FLEET_AND_TIERS
) -> str:
    rows = (
        [title, *(spread(seeds_of(arm), score) for score in scores.values())] for title, arm in arms.items()
    )
    return table([heading, *scores], rows)
