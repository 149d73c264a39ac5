"""`train.favour_own_tier`: a client gives its own tier more steps than Ordered Dropout's uniform draw."""

from collections.abc import Sequence

import numpy as np

# At most this share of a client's steps is redirected, and that adds at most this much to their cost.
_MOST_FAVOURED_STEPS, _MOST_EXTRA_COST = 1 / 3, 0.4


def favour_own_tier(
    drawn: list[int], own: int, budgets: Sequence[float], rng: np.random.Generator
) -> list[int]:
    """The `drawn` tiers, with a random share of them replaced by `own`."""
    share = own_tier_share(budgets[own:])
    return [own if rng.random() < share else tier for tier in drawn]


def own_tier_share(budgets: Sequence[float]) -> float:
    """The share of steps that go to the first of the affordable `budgets` without a uniform draw."""
    uniform = sum(budgets) / len(budgets)
    extra = budgets[0] / uniform - 1
    return min(_MOST_FAVOURED_STEPS, _MOST_EXTRA_COST / extra) if extra > 0 else 0.0
