"""Rounds fractional widths to whole channels, staying near them and still meeting a cost."""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations

Move = tuple[tuple[int, int], ...]

# A width that is 3% off the curve is about as bad as a cost that is a quarter of the way to its tolerance.
_CURVE_WEIGHT = 300


def round_widths(
    ideal: list[float], limits: Sequence[int], first_hidden: int, errors: Callable[[list[int]], list[float]]
) -> list[int]:
    """Round `ideal`, then nudge it until each of its `errors` is at most 1, or failing that the first.

    The streams, which come before `first_hidden`, keep their rounded widths if they can.
    """
    rounded = [round(width) for width in ideal]
    live = [index for index, limit in enumerate(limits) if limit]
    hidden = [index for index in live if index >= first_hidden]

    def attempt(free: list[int], costs: int, slack: float, strictness: float) -> list[int]:
        def penalty(widths: list[int]) -> float:
            off_target = sum(max(error - slack, 0) ** 2 for error in errors(widths)[:costs])
            off_curve = sum((widths[index] / ideal[index] - 1) ** 2 for index in live)
            return strictness * off_target + _CURVE_WEIGHT * off_curve

        return _descend(rounded, limits, free, penalty)

    for costs in range(len(errors(rounded)), 0, -1):
        for free, slack, strictness in ((hidden, 0.0, 4.0), (live, 0.9, 100.0)):
            widths = attempt(free, costs, slack, strictness)
            if max(errors(widths)[:costs]) <= 1:
                return widths
    return widths


def _descend(
    widths: list[int], limits: Sequence[int], free: Sequence[int], penalty: Callable[[list[int]], float]
) -> list[int]:
    singles = [(index, step) for index in free for step in (-1, 1)]

    def best(moves: Iterable[Move]) -> list[int]:
        neighbours = [widths]
        for move in moves:
            moved = list(widths)
            for index, step in move:
                moved[index] = min(max(moved[index] + step, 1), limits[index])
            neighbours.append(moved)
        return min(neighbours, key=penalty)

    while True:
        moved = best((single,) for single in singles)
        if moved == widths:  # one channel can be too coarse a step, where two that offset each other are not
            moved = best(combinations(singles, 2))
        if moved == widths:
            return widths
        widths = moved
