"""Scores a model on held-out images that stay with the clients: the question, and the reply."""

from collections.abc import Callable
from functools import partial

import numpy as np

from drod.exchange.messages import Plan, ScoreRequest
from drod.exchange.payload import Payload, is_like
from drod.exchange.query import CountsQuery
from drod.exchange.rounds import Exchange
from drod.exchange.transport import Instruction
from drod.privacy.fixed_point import Arrays
from drod.results.scoring import MOST_CONFUSIONS, Counts, Score, count_answers
from drod.runs.learner import Client, State

_LARGEST_COUNT = 10**9


def score_on_clients(exchange: Exchange, state: State, model_of: Callable[[int], Payload]) -> list[Score]:
    """Score each tier, on the tasks so far, with the clients that can run it. `model_of` takes a tier."""
    tasks = state.history.tasks[: state.task]
    zeros = Counts.zeros(len(tasks), classes=1 + max(map(max, tasks)))
    label = f"scoring task {len(tasks)}"
    scores = []
    for tier in range(len(state.history.tiers)):
        instruction = Instruction(ScoreRequest(tier=tier, tasks=len(tasks)), model_of(tier))
        asked = dict.fromkeys(exchange.able_to_run(tier), instruction)
        query = CountsQuery(label, asked, zeros.to_arrays(), partial(_counts_fault, zeros.to_arrays()))
        total = zeros
        # In the roster's order, which the scores by client keep.
        for part in sorted(exchange.total(query), key=lambda part: (part.tier, part.clients)):
            total = total.plus(Counts.from_arrays(part.reply), part.clients)
        if not total.by_class.any():
            exchange.record.warnings.append(
                f"Some scores of tier {tier} are missing: too few of its clients had images for them."
            )
        scores.append(total.score())
    return scores


def count_held_out(client: Client, plan: Plan, request: ScoreRequest, model: Arrays) -> Arrays:
    """A client's reply to `request`."""
    logits = client.logits(request.tier, len(plan.classes), model)
    labels, by_task = client.held_out()
    return count_answers(logits, labels, by_task, plan.tasks[: request.tasks]).to_arrays()


def _counts_fault(zeros: Arrays, arrays: Arrays) -> str | None:
    kinds = min(MOST_CONFUSIONS, np.size(arrays.get("confusions", ())) // 3)
    if not is_like(arrays, zeros | {"confusions": np.zeros((kinds, 3), np.int64)}):
        return "has counts of the wrong shape"
    last_class = len(zeros["by_class"]) - 1
    for name, counts in arrays.items():
        most = np.array([last_class, last_class, _LARGEST_COUNT]) if name == "confusions" else counts[:, :1]
        if not ((counts >= 0) & (counts <= most) & (counts <= _LARGEST_COUNT)).all():
            return "has impossible counts"
    return None
