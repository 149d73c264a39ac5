"""A round of the frozen learner: one exchange of sums for a task, and the heads that follow from them."""

from collections.abc import Sequence

import numpy as np

from drod._utils.errors import listing
from drod.exchange.rounds import Exchange, RoundRecord
from drod.frozen.calibration import FEWEST_IMAGES, calibrate, count_answers_by_temperature, shortfall
from drod.frozen.checkpoint import FrozenState
from drod.frozen.features import tier_widths
from drod.frozen.noisy import columns, nearest_mean_heads
from drod.frozen.queries import ask_for_calibration, ask_for_noisy_sums, ask_for_sums
from drod.frozen.ridge import solve_heads, trust
from drod.frozen.sums import SplitSums
from drod.methods.clock import Clock
from drod.results.schema import Calibration
from drod.results.scoring import Score
from drod.runs.learner import Update


def run_round(state: FrozenState, exchange: Exchange, update: Update | None) -> RoundRecord:
    """Learn the next task, in place."""
    record = exchange.begin_round(Clock(state.task, round=0, rounds=1, elapsed=state.task))
    is_last = state.task + 1 == len(state.history.tasks)
    if state.noisy is None:
        _learn_exact(state, exchange, update, is_last)
    else:
        _learn_noisy(state, exchange, update, is_last)
    widths = tier_widths(state.encoders)
    for tier, head in enumerate(state.heads if is_last else ()):
        if (used := widths.index(head.width)) != tier:
            record.warnings.append(
                f"The totals lack tier {tier}'s encoder, so it is the same as tier {used}."
            )
    state.task += 1
    return record


def threshold_warnings(state: FrozenState, scores: Sequence[Score]) -> list[str]:
    """Of thresholds that do not hold on the scored images, which have no say in them."""
    aim = state.settings.model.sure_accuracy
    misses = [
        f"{share:.1%} in tier {index}"
        for index, (tier, score) in enumerate(zip(state.history.tiers, scores, strict=True))
        if tier.calibration and (share := shortfall(tier.calibration, score, aim)) is not None
    ]
    if not misses:
        return []
    return [
        f"Sure answers miss their aim of {aim:.1%} right: the {state.history.scored_on} "
        f"images give {listing(misses)}. The images that set the threshold were easier, as happens "
        "with frames of one video, unlike sites, or classes that have almost no images."
    ]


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
    if is_last:
        _calibrate(state, exchange, [trust(whole, tier) for tier in range(len(whole))])


def _calibrate(state: FrozenState, exchange: Exchange, trusts: Sequence[float]) -> None:
    model = state.settings.model
    widths = tier_widths(state.encoders)
    warnings = exchange.record.warnings
    trial = solve_heads([total.fit for total in state.totals], model.penalty, np.float32)
    counts = count_answers_by_temperature(dict(enumerate(trial)), len(trial), state.inherited)
    counts += ask_for_calibration(state, exchange, trial)
    for tier, (head, history) in enumerate(zip(state.heads, state.history.tiers, strict=True)):
        used = widths.index(head.width)
        history.calibration = fitted = calibrate(counts[used], trusts[used], model.sure_accuracy)
        state.heads[tier] = head.at_temperature(fitted.temperature)
        if not fitted.calibrated:
            warnings.append(
                f"The probabilities are uncalibrated: that takes {FEWEST_IMAGES} calibration images, "
                f"a fifth of the training images, and there are {fitted.images}."
            )
        elif fitted.threshold is None:
            warnings.append(
                f"No answer of tier {tier} counts as sure: "
                f"at no threshold are {model.sure_accuracy:.1%} right."
            )


def _learn_noisy(state: FrozenState, exchange: Exchange, update: Update | None, is_last: bool) -> None:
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
    if is_last:
        for history in state.history.tiers:
            history.calibration = Calibration(calibrated=False, images=0, temperature=1, threshold=None)
        warnings.append(
            "The probabilities are uncalibrated: under privacy.epsilon, no photo is spent on fitting them."
        )
