"""The part of a run that is particular to frozen encoders: one exchange of sums for each task."""

import math
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from threadpoolctl import threadpool_limits

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.files import as_path
from drod._utils.machine import require_memory
from drod.data import Scenario
from drod.data.dataset import Integers
from drod.federated.record import RoundRecord
from drod.frozen import encoders as encoder_files
from drod.frozen.calibration import FEWEST_IMAGES, calibrate, count_aside, counts_shape, shortfall
from drod.frozen.client import Batch, LocalImages, Scorer, Total
from drod.frozen.features import Encoder, Extractor, keep_encoder, require_onnx, thread_count, tier_widths
from drod.frozen.head import Head, solve_heads, trust
from drod.frozen.model import describe_tiers, reply_bytes, require_within_limits
from drod.methods.clock import Clock
from drod.results.schema import TierPlan
from drod.results.scoring import NEVER, Score
from drod.runs import ENCODERS_FOLDER, frozen_files
from drod.runs.client_source import ClientSource
from drod.runs.folder import check_folder
from drod.runs.frozen_files import FrozenState
from drod.runs.history import History
from drod.runs.learner import Training
from drod.runs.round_log import require_tensorboard
from drod.settings import Settings

MAX_CLASSES = 4000
MAX_FEATURES = 8192

# A checkpoint can take longer to write than a task to repeat, so they get only this share of the time.
_SHARE_FOR_CHECKPOINTS = 0.02


class FrozenClients(Protocol):
    """The server sees only totals of the clients' replies."""

    def sums(self, record: RoundRecord) -> dict[int, Total]:
        """By tier, of the images up to the record's task that the state's totals lack."""

    def count_aside(self, heads: Sequence[Head], record: RoundRecord) -> Integers | int:
        """The total of `calibration.count_aside`, over the batches that the clients keep themselves."""

    @property
    def score(self) -> Callable[[Sequence[Head], RoundRecord], list[Score]] | None:
        """Scores each head on the tasks learned so far. None if the server has the held-out images."""


@dataclass(frozen=True)
class FrozenRun:
    """The `Run` of this learner."""

    settings: Settings
    scenario: Scenario
    state: FrozenState
    images: LocalImages
    folder: Path
    display: Display

    def simulated_clients(self) -> FrozenClients:
        return _SimulatedClients(self)


class FrozenLearner:
    """The `Learner` that solves a linear head."""

    settings: Settings
    plugin_digests: dict[str, str]

    @staticmethod
    def read_checkpoint(folder: Path) -> FrozenState | None:
        return frozen_files.read_checkpoint(folder)

    @staticmethod
    def resolve(settings: Settings) -> tuple[Settings, dict[str, str]]:
        return settings, {}

    @staticmethod
    def check_setup(settings: Settings, out: Path, display: Display) -> None:
        _check(settings, out)
        if not settings.data.extends:
            _prepare_encoders(settings, display)

    def __init__(
        self,
        settings: Settings,
        out: Path,
        source: ClientSource,
        parent: FrozenState | None,
        display: Display,
    ) -> None:
        _check(settings, out)
        self.settings, self._out, self._source, self._parent, self._display = (
            settings,
            out,
            source,
            parent,
            display,
        )
        self.plugin_digests = {}
        # A run goes on with the files that it began with, so it needs neither the cache nor the network.
        if kept := frozen_files.kept_encoders(out):
            self._encoders, self._origin = kept, out / ENCODERS_FOLDER
        elif parent:
            self._encoders, self._origin = parent.encoders, as_path(settings.data.extends) / ENCODERS_FOLDER
        else:
            self._encoders, self._origin = _prepare_encoders(settings, display), encoder_files.cache_folder()
        if changed := [
            one.name for one in self._encoders if (kept or parent) and encoder_files.has_changed(one)
        ]:
            raise DrodError(
                f"{listing(changed)} has changed since {self._origin.parent} began, and sums from two "
                "encoders cannot be mixed. Restore or remove that file, or start a new run in another folder."
            )
        self._extractor = Extractor(self._encoders, out / ENCODERS_FOLDER, thread_count(settings))

    def lay_out(self, scenario: Scenario) -> Scenario:
        check_size(len(scenario.classes), self._encoders)
        require_within_limits(self.settings, self._encoders, len(scenario.classes))
        self._images = LocalImages(scenario.images, scenario.labels, scenario.classes, self._extractor)
        return _without_repeats(scenario, self._images, self._parent.batches if self._parent else [])

    def start(self, scenario: Scenario, checkpoint: FrozenState | None) -> FrozenState:
        for encoder in self._encoders:
            keep_encoder(self._origin, self._extractor.folder, encoder)
        if checkpoint:
            return checkpoint
        classes, history = len(scenario.classes), History.empty(scenario, len(self._encoders), {})
        if not (parent := self._parent):
            totals = [Total.zeros(classes, width) for width in tier_widths(self._encoders)]
            return FrozenState(self.settings, history, self._encoders, totals)
        history.continue_from(parent.history, parent.elapsed)
        totals = [total.with_classes(classes) for total in parent.totals]
        parent.totals.clear()  # or the driver's reference would keep them in memory to the end
        return replace(parent, settings=self.settings, history=history, totals=totals)

    def describe_tiers(self, state: FrozenState) -> tuple[tuple[TierPlan, ...], list[str]]:
        return describe_tiers(self.settings, self._encoders, len(state.history.classes)), []

    @contextmanager
    def training(self, scenario: Scenario, state: FrozenState) -> Iterator[Training]:
        scorer, due = Scorer(scenario, self._extractor), 0.0

        def score_on_server(heads: Sequence[Head], _: RoundRecord) -> list[Score]:
            return [scorer.count(head, state.task).score() for head in heads]

        def parent_heads() -> list[Head]:
            assert self._parent
            return [head.with_classes(len(scenario.classes), NEVER) for head in self._parent.heads]

        def save() -> None:
            nonlocal due
            if (start := time.monotonic()) >= due or state.task == len(scenario.tasks):
                frozen_files.write_checkpoint(self._out, state)
                due = start + (time.monotonic() - start) / _SHARE_FOR_CHECKPOINTS

        for encoder in self._encoders[min(self.settings.fleet.members().values()) :]:
            scorer.encode(encoder, self._display)
        run = FrozenRun(self.settings, scenario, state, self._images, self._out, self._display)
        with threadpool_limits(self._extractor.threads, "blas"), self._source.connect(run) as clients:
            tasks = range(state.task, len(scenario.tasks))
            rounds = (self._round(state, clients, is_last=task == tasks[-1]) for task in tasks)
            score = clients.score or score_on_server
            yield Training(
                rounds,
                len(tasks),
                score=lambda record: self._checked(score(state.heads, record), state.history),
                score_parent=lambda record: score(parent_heads(), record),
                save=save,
            )

    def write_model(self, state: FrozenState) -> None:
        frozen_files.write_model(self._out, state.model(self._out))

    def describe_hardware(self) -> dict[str, str]:
        return {"device": "cpu", "machine": platform.machine(), "threads": str(self._extractor.threads)}

    def _checked(self, scores: list[Score], history: History) -> list[Score]:
        """Warn of thresholds that do not hold on the scored images, which have no say in them."""
        aim = self.settings.model.sure_accuracy
        misses = [
            f"{share:.1%} in tier {index}"
            for index, (tier, score) in enumerate(zip(history.tiers, scores, strict=True))
            if tier.calibration and (share := shortfall(tier.calibration, score, aim)) is not None
        ]
        if misses:
            warning = (
                f"Sure answers miss their aim of {aim:.1%} right: the {history.scored_on} "
                f"images give {listing(misses)}. The images that set the threshold were easier, as happens "
                "with frames of one video, unlike sites, or classes that have almost no images."
            )
            history.warn_once([warning], self._display)
        return scores

    def _round(self, state: FrozenState, clients: FrozenClients, is_last: bool) -> RoundRecord:
        tiers = len(state.totals)
        record = RoundRecord(
            Clock(state.task, 0, 1, state.task), sent=[0] * tiers, received=[0] * tiers, has_loss=False
        )
        for tier, total in clients.sums(record).items():
            state.totals[tier] += total
            record.examples += total.images
        # The heads of earlier tasks only fill the accuracy matrix, for which float32 is ample and faster.
        dtype = np.float64 if is_last else np.float32
        sums = [total.fit + total.aside for total in state.totals]
        state.heads = solve_heads(sums, self.settings.model.penalty, dtype)
        if is_last:
            self._calibrate(state, clients, [trust(sums, tier) for tier in range(tiers)], record)
        state.task += 1
        return record

    def _calibrate(
        self, state: FrozenState, clients: FrozenClients, trusts: Sequence[float], record: RoundRecord
    ) -> None:
        model, widths = self.settings.model, tier_widths(self._encoders)
        trial = solve_heads([total.fit for total in state.totals], model.penalty, np.float32)
        counts = count_aside(dict(enumerate(trial)), len(trial), state.batches)
        counts += clients.count_aside(trial, record)
        for tier, (head, history) in enumerate(zip(state.heads, state.history.tiers, strict=True)):
            used = widths.index(head.width)
            history.calibration = fitted = calibrate(counts[used], trusts[used], model.sure_accuracy)
            state.heads[tier] = head.at_temperature(fitted.temperature)
            if used != tier:
                record.warnings.append(
                    f"No client ran tier {tier}'s encoder, so it is the same as tier {used}."
                )
            if not fitted.calibrated:
                record.warnings.append(
                    f"The probabilities are uncalibrated: that takes {FEWEST_IMAGES} images set aside, "
                    f"a fifth of the training images, and there are {fitted.images}."
                )
            elif fitted.threshold is None:
                record.warnings.append(
                    f"No answer of tier {tier} counts as sure: "
                    f"at no threshold are {model.sure_accuracy:.1%} right."
                )


class _SimulatedClients:
    """Replies are plain sums, so a tier's total is computed as one client with all its images would."""

    score = None

    def __init__(self, run: FrozenRun) -> None:
        self._run, self._tiers = run, list(run.settings.fleet.members().values())
        for tier, encoder in enumerate(run.state.encoders):
            able = sum(
                its_tier <= tier for its_tier in self._tiers
            )  # clients come in the order of their tiers
            shards = [rows for task in run.scenario.shards for rows in task[:able]]
            run.images.encode(np.concatenate([np.zeros(0, np.int64), *shards]), encoder, run.display)

    def sums(self, record: RoundRecord) -> dict[int, Total]:
        run, totals = self._run, {}
        shards = run.scenario.shards[record.clock.task]
        for tier, width in enumerate(tier_widths(run.state.encoders)):
            own = [
                rows
                for rows, its_tier in zip(shards, self._tiers, strict=True)
                if its_tier == tier and len(rows)
            ]
            if own:
                totals[tier], batch = run.images.summed(np.concatenate(own), width)
                run.state.batches.append(batch)
                record.clients += len(own)
                record.sent[tier] += len(own) * reply_bytes(len(run.scenario.classes), width)
        return totals

    def count_aside(self, heads: Sequence[Head], record: RoundRecord) -> int:
        """Their batches are in the server's state, so only the traffic is left to count."""
        widths = tier_widths(self._run.state.encoders)
        for tier, shards in zip(self._tiers, zip(*self._run.scenario.shards, strict=True), strict=True):
            if any(map(len, shards)):
                usable = [head for head in heads if head.width <= widths[tier]]
                record.received[tier] += sum(head.weights.nbytes + head.bias.nbytes for head in usable)
                record.sent[tier] += 8 * math.prod(counts_shape(len(heads)))
        return 0


def check_size(classes: int, encoders: Sequence[Encoder]) -> None:
    widths = tier_widths(encoders)
    if classes > MAX_CLASSES:
        raise DrodError(f"There are {classes:,} classes, and frozen encoders take up to {MAX_CLASSES:,}.")
    if widths and widths[0] > MAX_FEATURES:
        raise DrodError(
            f"The encoders give {widths[0]:,} features together, over the limit of {MAX_FEATURES:,}. "
            "Choose fewer or narrower ones in model.encoders."
        )
    # The totals, a reply and their sum; and each tier's square matrix, with room to factor one.
    squares = [8 * (classes + width) ** 2 for width in widths]
    require_memory(
        2 * sum(reply_bytes(classes, width) for width in widths)
        + 2 * sum(squares)
        + 2 * max(squares, default=0),
        f"Solving heads for {classes:,} classes",
        "Choose fewer or narrower encoders.",
    )


def _check(settings: Settings, out: Path) -> None:
    require_onnx()
    if settings.runtime.tensorboard:
        require_tensorboard()
    check_folder(out, settings)


def _prepare_encoders(settings: Settings, display: Display) -> tuple[Encoder, ...]:
    encoders = encoder_files.prepare_all(settings.model.encoders, settings.data.image_size, display)
    check_size(2, encoders)
    return encoders


def _without_repeats(scenario: Scenario, images: LocalImages, counted: Sequence[Batch]) -> Scenario:
    """Each image once, and none that is `counted`. Of several clients, the first keeps it: the largest."""
    shards = [rows for client in zip(*scenario.shards, strict=True) for rows in client]
    every = np.concatenate(shards)
    is_new = np.zeros(len(scenario.labels), bool)
    is_new[images.uncounted(every, counted)] = True
    if not (repeats := len(every) - int(is_new.sum())):
        return scenario
    warning = (
        f"{repeats:,} of the training images are copies of others, or were learnt before. Each counts once."
    )
    return replace(
        scenario,
        shards=tuple(tuple(rows[is_new[rows]] for rows in task) for task in scenario.shards),
        warnings=(*scenario.warnings, warning),
    )
