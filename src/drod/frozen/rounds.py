"""A round of the frozen learner: one exchange of sums for a task, and the heads that follow from them."""

import numpy as np

from drod.exchange.rounds import Exchange, RoundRecord
from drod.frozen.checkpoint import FrozenState
from drod.frozen.features import tier_widths
from drod.frozen.noisy import columns, nearest_mean_heads
from drod.frozen.queries import ask_for_noisy_sums, ask_for_sums
from drod.frozen.ridge import solve_heads
from drod.frozen.sums import SplitSums
from drod.methods.clock import Clock
from drod.runs.learner import Update


def run_round(state: FrozenState, exchange: Exchange, update: Update | None) -> RoundRecord:
    """Learn the next task, in place."""
    record = exchange.begin_round(Clock(state.task, round=0, rounds=1, elapsed=state.task))
    is_last = state.task + 1 == len(state.history.tasks)
    if state.noisy is None:
        _learn_exact(state, exchange, update, is_last)
    else:
        _learn_noisy(state, exchange, update)
    widths = tier_widths(state.encoders)
    for tier, head in enumerate(state.heads if is_last else ()):
        if (used := widths.index(head.width)) != tier:
            record.warnings.append(
                f"The totals lack tier {tier}'s encoder, so it is the same as tier {used}."
            )
    state.task += 1
    return record


def _learn_exact(state: FrozenState, exchange: Exchange, update: Update | None, is_last: bool) -> None:
    if update and (tier := update.rebuilt_tier) is not None:
        state.totals[tier] = SplitSums.zeros(*state.totals[tier].fit.class_sums.shape)
    counts_first = state.settings.privacy.secure_aggregation and not update
    by_tier = ask_for_sums(state, exchange, counts_first) if not update or update.has_changes else {}
    for tier, sums in by_tier.items():
        state.totals[tier] += sums
        exchange.record.examples += max(0, sums.images)
    # The heads of earlier tasks only fill the accuracy matrix, for which float32 is ample and faster.
    dtype = np.float64 if is_last else np.float32
    whole = [total.fit + total.calibration for total in state.totals]
    state.heads = solve_heads(whole, state.settings.model.penalty, dtype)


def _learn_noisy(state: FrozenState, exchange: Exchange, update: Update | None) -> None:
    assert state.noisy is not None
    widths = tier_widths(state.encoders)
    warnings = exchange.record.warnings
    added = ask_for_noisy_sums(state, exchange) if not update or update.has_changes else 0 * state.noisy
    largest = min(exchange.tiers.values())
    if added.any() and not added[:, columns(widths)[largest]].any():
        warnings.append(
            f"Some totals lack tier {largest}'s encoder, which too few of their clients ran. "
            "That tier is weaker on their classes."
        )
    state.noisy = state.noisy + added
    state.heads = nearest_mean_heads(state.noisy, widths)
