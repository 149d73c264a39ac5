"""What the frozen learner asks of its clients, and which replies it takes.

The server says which of a client's batches are in the totals, and the client sums the photos that those lack.
So a repeated request counts nothing twice, and a client that missed a task brings it with the next.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from drod._utils.errors import listing
from drod.answers.rule import Rule
from drod.data.aliases import ClassMap, places_among
from drod.data.dataset import Integers
from drod.exchange.messages import CalibrationRequest, NoisySumsRequest, SumsRequest
from drod.exchange.payload import has_shapes, prefixed, to_arrays
from drod.exchange.query import CountsQuery, Query
from drod.exchange.rounds import Exchange, Part
from drod.exchange.transport import Instruction, Response, SecureTotal
from drod.frozen.checkpoint import FrozenState
from drod.frozen.factored import expanded
from drod.frozen.features import STEPS, tier_widths
from drod.frozen.head import Head
from drod.frozen.noisy import plan_noise
from drod.frozen.sums import SplitSums, Sums, reply_bytes
from drod.privacy.fixed_point import INTEGERS, Arrays, Form, Slot
from drod.privacy.protocol import Quota
from drod.privacy.thresholds import FEWEST_IN_ROW, is_hidden
from drod.runs.calibration import evidence_query

_MOST_IMAGES = 2**25
_ROUNDING = 0.05  # of features that a restored client has computed anew


def ask_for_sums(state: FrozenState, exchange: Exchange, counts_first: bool) -> dict[int, SplitSums]:
    """By tier, what the state's totals lack of the images up to this round's task.

    With `counts_first`, a secure total of counts says which rows of the sums would have too few images.
    """
    totals: dict[int, SplitSums] = {}
    clients = list(exchange.tiers)
    for attempt in count():
        query = _SumsQuery(state, exchange, clients)
        if counts_first:
            query.leave_out_thin_rows(exchange.total(_PhotoCountsQuery(query, attempt)))
        # Each reply is added as it comes, and dropped. Sums are exact, so their order does not matter.
        for part in exchange.total(query):
            if part.reply:
                sums = SplitSums.from_integers(part.reply)
                totals[part.tier] = totals[part.tier] + sums if part.tier in totals else sums
                query.accept(part.clients)
        if not (clients := query.to_count_again):
            break
    return totals


def ask_for_noisy_sums(state: FrozenState, exchange: Exchange) -> Integers:
    """[classes, the largest tier's features]: the class sums of the same images, with their noise."""
    query = _NoisySumsQuery(state, exchange)
    total = np.zeros(query.shape, np.int64)
    for part in exchange.total(query):
        if part.reply:
            total += part.reply["sums"]
            query.accept(part.clients)
    return total


def ask_for_calibration(
    state: FrozenState, exchange: Exchange, heads: Sequence[Head], rules: Sequence[Rule]
) -> Integers:
    """The clients' total of `count_calibration`, each with the `heads` that it can run."""
    usable: list[Arrays] = [{} for _ in heads]
    for own, width in enumerate(tier_widths(state.encoders)):
        for tier, (head, rule) in enumerate(zip(heads, rules, strict=True)):
            if head.width <= width:
                usable[own] |= prefixed(str(tier), head.to_arrays() | rule.to_arrays())
            else:  # the client answers with a smaller head in its place, on this tier's scale
                usable[own] |= prefixed(str(tier), Rule(rule.calibration).to_arrays())
    asked = {
        name: (CalibrationRequest(accepted=tuple(accepted)), usable[tier])
        for name, tier in exchange.tiers.items()
        if (accepted := state.accepted.get(name))
    }
    query = evidence_query("calibration", asked, len(heads))
    return np.asarray(sum((part.reply["counts"] for part in exchange.total(query)), query.zeros["counts"]))


class _BatchQuery(Query[Arrays]):
    """Asks each client for one batch of photos. A reply is empty if the client has none to send."""

    sent_once = True

    def __init__(self, state: FrozenState, exchange: Exchange) -> None:
        self._state = state
        self._record = exchange.record
        self._task = exchange.record.clock.task
        self._batch = f"{exchange.transport.run}-{self._task}"
        self._classes = state.history.classes
        self._widths = tier_widths(state.encoders)
        self.label = f"task {self._task + 1}"
        self.is_last = self._task + 1 == len(state.history.tasks)

    def accept(self, clients: Iterable[str]) -> None:
        """Note that the batch of those `clients` is spent, so that they do not send its photos again."""
        for name in clients:
            self._state.accepted.setdefault(name, []).append(self._batch)
            self._record.clients += 1

    def read(self, tier: int, response: Response) -> Arrays:
        return to_arrays(response.payload)

    def read_total(self, tier: int, total: SecureTotal) -> Arrays:
        """With a row for each of this run's classes, since the total may have been kept from another run."""
        rows = ClassMap(
            self._classes, places_among(total.classes, self._classes, self._state.history.aliases)
        )
        arrays = total.arrays.items()
        return {name: array if name.endswith("triangle") else rows.add_up(array) for name, array in arrays}

    def row_names(self) -> tuple[str, ...]:
        return self._classes

    def on_unopened(self, tier: int | None, total: SecureTotal) -> None:
        if total.is_lost:
            self.accept(total.contributors)
            self._record.warnings.append(total.describe_loss())
            return
        whose = "The clients' total" if tier is None else f"The total of tier {tier}"
        when = "the last task" if self.is_last else "some tasks"
        fate = "Their photos are not in the model" if self.is_last else "Their photos waited for a later task"
        self._record.warnings.append(
            f"{whose} was not opened in {when}: too few clients had photos and stayed to the end. {fate}."
        )

    def _accepted(self, client: str) -> tuple[str, ...]:
        return tuple(self._state.accepted.get(client, ()))


class _SumsQuery(_BatchQuery):
    def __init__(self, state: FrozenState, exchange: Exchange, clients: Iterable[str]) -> None:
        super().__init__(state, exchange)
        self._tiers = {name: exchange.tiers[name] for name in clients}
        self.to_count_again: list[str] = []
        """The rest of each tier that lost a counted client in the last task."""
        self.instructions = {
            name: Instruction(
                SumsRequest(task=self._task, batch=self._batch, accepted=self._accepted(name)),
                {},
                reply_bytes(len(self._classes), self._widths[tier]),
            )
            for name, tier in self._tiers.items()
        }

    def on_unopened(self, tier: int | None, total: SecureTotal) -> None:
        stayed = [
            name for name in self.instructions if self._tiers[name] == tier and name not in total.missed
        ]
        if self.needs_all and self.is_last and total.missed and stayed and not total.is_lost:
            self.to_count_again += stayed
        else:
            super().on_unopened(tier, total)

    def read(self, tier: int, response: Response) -> Arrays:
        return expanded(super().read(tier, response), len(self._classes), self._widths[tier])

    def leave_out_thin_rows(self, counts: Iterable[Part[Arrays]]) -> None:
        """Ask only the clients that were counted, and need them all, so that the counts hold."""
        instructions = {}
        for part in counts:
            rows = part.reply["counts"].tolist()
            withheld = tuple(label for label, row in enumerate(rows) if not is_hidden(sum(row)))
            unsplit = tuple(label for label, row in enumerate(rows) if not all(map(is_hidden, row)))
            for name in part.clients:
                asked = self.instructions[name]
                question = asked.question.model_copy(update={"withheld": withheld, "unsplit": unsplit})
                instructions[name] = asked._replace(question=question)
            if withheld and self.is_last:
                self._record.warnings.append(
                    f"Tier {part.tier} has under {FEWEST_IN_ROW} new photos of "
                    f"{listing(self._classes[label] for label in withheld)}. A secure total would show "
                    "those, so they are not in the model. An extension with more of those classes can "
                    "bring them."
                )
        self.instructions = {name: instructions[name] for name in self.instructions if name in instructions}
        self.needs_all = True

    def form(self, tier: int) -> Form:
        shapes = SplitSums.shapes(len(self._classes), self._widths[tier])
        return {name: Slot(shape, INTEGERS) for name, shape in shapes.items()}

    def fault(self, tier: int, reply: Arrays) -> str | None:
        if not reply:
            return None
        if not has_shapes(reply, {name: (slot.shape, "int64") for name, slot in self.form(tier).items()}):
            return "has sums of the wrong shape"
        encoders = len(self._widths) - tier
        change = SplitSums.from_integers(reply)
        total = self._state.totals[tier]
        pairs = ((change.fit, total.fit), (change.calibration, total.calibration))
        has_retired = None in self._state.history.aliases.values()
        is_possible = all(_is_possible(*pair, encoders, has_retired) for pair in pairs)
        return None if is_possible else "has impossible sums"


def _is_possible(change: Sums, total: Sums, encoders: int, has_retired: bool) -> bool:
    """Whether some photos could make that `change`, by coming, by moving, or by leaving `total`."""
    counts = total.counts + change.counts
    if not ((counts >= 0) & (counts <= _MOST_IMAGES) & (counts == np.rint(counts))).all():
        return False
    # Each encoder's features of an image have length 1, up to rounding. A retired class's are in no row.
    before = total.trace()
    # Totals that are made anew bring those back too, and nothing says how many there are.
    uncounted = _MOST_IMAGES if has_retired and total.is_zero else before / encoders
    most = 1.01 * (counts.sum() + uncounted)
    return bool(
        (np.abs(total.class_sums + change.class_sums) <= counts[:, None] + _ROUNDING).all()
        and -most <= change.triangle.min() <= change.triangle.max() <= most
        and -before - _ROUNDING <= change.trace() <= encoders * most
    )


class _PhotoCountsQuery(CountsQuery):
    """How many images each row of the totals of `sums` would have."""

    def __init__(self, sums: _SumsQuery, attempt: int) -> None:
        counts = np.zeros((len(sums.row_names()), 2), np.int64)
        instructions = {
            name: Instruction(asked.question.model_copy(update={"counts_only": True}), {}, counts.nbytes)
            for name, asked in sums.instructions.items()
        }

        def counts_fault(arrays: Arrays) -> str | None:
            return "has impossible counts" if (arrays["counts"] < 0).any() else None

        super().__init__(f"{sums.label}, counting", instructions, {"counts": counts}, counts_fault, True)
        self._sums = sums
        self.tag = f"counts{attempt or ''}"

    def on_unopened(self, tier: int | None, total: SecureTotal) -> None:
        self._sums.on_unopened(tier, replace(total, contributors=[]))


class _NoisySumsQuery(_BatchQuery):
    across_tiers = True  # so that the noise is added once for all

    def __init__(self, state: FrozenState, exchange: Exchange) -> None:
        super().__init__(state, exchange)
        self._tiers = exchange.tiers
        self.shape = (len(self._classes), self._widths[0])
        first_missed = {name: self._first_missed(name, exchange.transport.run) for name in self._tiers}
        present = first_missed.keys() & {
            *exchange.transport.present(),
            *exchange.transport.awaited(self._task),
        }
        since = min((first_missed[name] for name in present), default=self._task)
        self.instructions = {
            name: Instruction(
                NoisySumsRequest(
                    task=self._task, batch=self._batch, accepted=self._accepted(name), since=since
                ),
                {},
                8 * self.shape[0] * self.shape[1],
            )
            for name, task in first_missed.items()
            if task >= since  # a client that is away, and further behind, would pass over some tasks
        }

    def form(self, tier: int) -> Form:
        return {"sums": Slot(self.shape, INTEGERS)}

    def quotas(self, clients: Sequence[str]) -> list[Quota]:
        tiers = {name: self._tiers[name] for name in clients}
        return [block.quota for block in plan_noise(tiers, self._state.settings.privacy, self._widths)]

    def fault(self, tier: int, reply: Arrays) -> str | None:
        if not reply:
            return None
        if not has_shapes(reply, {"sums": (self.shape, "int64")}):
            return "has sums of the wrong shape"
        largest = _MOST_IMAGES * STEPS
        is_possible = -largest <= reply["sums"].min() <= reply["sums"].max() <= largest
        return None if is_possible else "has impossible sums"

    def _first_missed(self, client: str, run: str) -> int:
        """The first task of this run whose photos the totals lack from `client`."""
        batches = (batch.split("-") for batch in self._accepted(client))
        return max([self._state.first_task, *(int(task) + 1 for own, task in batches if own == run)])
