"""The server's side of `calibration`: class means from the totals, and the clients' evidence."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drod.answers.calibration import with_scale, with_threshold
from drod.answers.evidence import Evidence
from drod.answers.likeness import Means, class_means
from drod.answers.rule import UNCALIBRATED, Rule
from drod.exchange.rounds import Exchange
from drod.frozen.calibration import UNFITTED, count_calibration, pooled
from drod.frozen.checkpoint import FrozenState
from drod.frozen.features import Features, tier_widths
from drod.frozen.head import Head
from drod.frozen.noisy import columns
from drod.frozen.queries import ask_for_calibration
from drod.frozen.ridge import solve_heads, trust
from drod.frozen.sums import Sums


def propose_rules(state: FrozenState, exchange: Exchange, blanks: Features) -> list[Rule]:
    """For the state's final heads. `blanks` are the largest head's features of the blank frames."""
    widths = tier_widths(state.encoders)
    if state.noisy is not None:
        return [Rule(UNCALIBRATED, _means(state.noisy, head, widths, blanks)) for head in state.heads]
    model = state.settings.model
    fit = [total.fit for total in state.totals]
    whole = [total.fit + total.calibration for total in state.totals]
    heads = solve_heads(fit, model.penalty, np.float32)

    def look(rules: Sequence[Rule]) -> list[Evidence]:
        counts = count_calibration(dict(enumerate(heads)), rules, state.inherited)
        counts += ask_for_calibration(state, exchange, heads, rules)
        used = (widths.index(head.width) for head in state.heads)
        return [pooled(counts[tier], trust(whole, tier)) for tier in used]

    rules = [Rule(UNFITTED, _means(_class_sums(fit), head, widths, blanks)) for head in heads]
    rules = [
        with_scale(rule, evidence, model.sure_accuracy, "training")
        for rule, evidence in zip(rules, look(rules), strict=True)
    ]
    if any(rule.checks for rule in rules):
        rules = list(map(with_threshold, rules, look(rules)))
    return [
        Rule(rule.calibration, _means(_class_sums(whole), head, widths, blanks))
        for rule, head in zip(rules, state.heads, strict=True)
    ]


def _class_sums(by_tier: Sequence[Sums]) -> NDArray[np.float64]:
    """[classes, the largest tier's features]. Each block has the images that passed through its encoder."""
    total = np.zeros_like(by_tier[0].class_sums)
    for sums in by_tier:
        total[:, : sums.features] += sums.class_sums
    return total


def _means(sums: NDArray[Any], head: Head, widths: Sequence[int], blanks: Features) -> Means:
    blocks = [sums[:, part] for part in reversed(columns(widths)) if part.stop <= head.width]
    return class_means(blocks, blanks[:, : head.width])
