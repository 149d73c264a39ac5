"""The server's side of a run on frozen encoders: its files, its state and its scoring."""

import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import JsonValue
from threadpoolctl import threadpool_limits

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.extras import require_extra
from drod._utils.files import as_path, make_private_folder
from drod.answers.likeness import blank_frames
from drod.answers.output import Outputs
from drod.answers.rule import Rule
from drod.data import Scenario
from drod.data.aliases import Aliases
from drod.data.dataset import Images
from drod.exchange.rounds import Exchange, RoundRecord
from drod.frozen import encoders as encoder_files, revision
from drod.frozen.checkpoint import FrozenState, kept_encoders, read_checkpoint, write_checkpoint
from drod.frozen.features import (
    ENCODERS,
    Encoder,
    Extractor,
    keep_encoder,
    thread_count,
    tier_widths,
)
from drod.frozen.head import Head
from drod.frozen.model import write_model
from drod.frozen.photos import EncodedImages, twinned
from drod.frozen.plan import check_size, describe_tiers, require_within_limits
from drod.frozen.records import batch_records
from drod.frozen.rounds import run_round
from drod.frozen.rules import propose_rules
from drod.frozen.simulation import SimulatedClients, uncounted_part, without_repeats
from drod.frozen.sums import SplitSums
from drod.privacy.fixed_point import Arrays
from drod.privacy.noise import require_opendp
from drod.results.schema import TierPlan
from drod.results.scoring import NEVER, Score, count_answers
from drod.runs import CHECKPOINT_FILE, ENCODERS_FOLDER
from drod.runs.folder import check_folder
from drod.runs.history import History
from drod.runs.learner import ClientSource, Forgetting
from drod.runs.parent import read_parent
from drod.settings import Settings
from drod.settings.privacy_checks import check_groups

# A checkpoint can take longer to write than a task to repeat, so they get only this share of the time.
_SHARE_FOR_CHECKPOINTS = 0.02


def resolve(settings: Settings) -> tuple[Settings, dict[str, str]]:
    return settings, {}


def check_setup(settings: Settings, out: Path, display: Display) -> None:
    _check(settings, out)
    check_groups(settings)
    if not settings.data.extends:
        _prepare_encoders(settings, display)


def open_server(settings: Settings, out: Path, source: ClientSource, display: Display) -> "FrozenServer":
    parent = read_parent(settings, out, read_checkpoint)
    _check(settings, out)
    return FrozenServer(settings, out, source, parent, display)


class FrozenServer:
    """The `Server` of this learner."""

    state: FrozenState

    def __init__(
        self,
        settings: Settings,
        out: Path,
        source: ClientSource,
        parent: FrozenState | None,
        display: Display,
    ) -> None:
        self.settings = settings
        self.plugin_digests: dict[str, str] = {}
        self.parent = parent
        self._out = out
        self._update = source.update
        self._display = display
        self._checkpoint: FrozenState | None = None
        self._encoders, self._origin = self._find_encoders()
        self._extractor = Extractor(
            self._encoders, out / ENCODERS_FOLDER, thread_count(settings), settings.privacy.adds_noise
        )
        if parent:
            parent.inherit_records()

    def edit_classes(self, aliases: Aliases) -> None:
        assert self.parent
        revision.edit_classes(self.parent, aliases)

    def forget(self, photos: Images) -> Forgetting:
        assert self.parent
        return revision.forget_in_run(self.parent, photos, self._parents_extractor())

    def lay_out(self, scenario: Scenario) -> Scenario:
        classes = scenario.classes
        check_size(len(classes), self._encoders)
        require_within_limits(self.settings, self._encoders, len(classes))
        has_noise = self.settings.privacy.adds_noise
        self._images = EncodedImages(
            scenario.images, scenario.labels, classes, self._extractor, has_noise, twinned(scenario)
        )
        self._scored = EncodedImages(scenario.scored_images, scenario.scored_labels, classes, self._extractor)
        if self.parent and self.parent.inherited and not has_noise:
            images = replace(self._images, extractor=self._parents_extractor())
            scenario = revision.with_corrections(scenario, images, self.parent)
        self.scenario = without_repeats(scenario, self._images, self.parent.inherited if self.parent else [])
        return self.scenario

    def read_checkpoint(self) -> FrozenState | None:
        self._checkpoint = read_checkpoint(self._out)
        return self._checkpoint

    def start(self) -> None:
        make_private_folder((self._out / CHECKPOINT_FILE).parent)
        for encoder in self._encoders:
            keep_encoder(self._origin, self._extractor.folder, encoder)
        self.state = self._checkpoint or (self._grown(self.parent) if self.parent else self._empty_state())
        # An older checkpoint has this run's own earlier tasks among the records that no client answers for.
        self.scenario = uncounted_part(self.scenario, self._images, self.state.inherited)
        in_use = self._encoders[min(self.settings.fleet.members().values()) :]
        self._scored.encode(self._scored.photos.rows, in_use, self._display)

    def describe_tiers(self) -> tuple[tuple[TierPlan, ...], list[str]]:
        return describe_tiers(self.settings, self._encoders, len(self.scenario.classes)), []

    def working(self) -> AbstractContextManager[object]:
        limits: AbstractContextManager[object] = threadpool_limits(self._extractor.threads, "blas")
        return limits

    def simulated_clients(self) -> SimulatedClients:
        return SimulatedClients(self.state, self.scenario, self._images, self._display)

    def network(self) -> dict[str, JsonValue]:
        return {"encoders": list(ENCODERS.dump_python(self._encoders))}

    @contextmanager
    def checkpoints(self) -> Iterator[Callable[[], None]]:
        due = 0.0

        def save() -> None:
            nonlocal due
            # Under privacy a task that is repeated could put its photos in a second total.
            is_needed = not self.rounds_left() or self.settings.privacy.is_on
            if (start := time.monotonic()) >= due or is_needed:
                write_checkpoint(self._out, self.state)
                due = start + (time.monotonic() - start) / _SHARE_FOR_CHECKPOINTS

        yield save

    def rounds_left(self) -> int:
        return len(self.scenario.tasks) - self.state.task

    def rounds(self, exchange: Exchange) -> Iterator[RoundRecord]:
        while self.rounds_left():
            yield run_round(self.state, exchange, self._update)

    def propose_rules(self, exchange: Exchange) -> list[Rule]:
        frames = blank_frames(self.settings.data.image_size)
        blanks = self._extractor.features_of(self.state.heads[0].width, frames)
        return propose_rules(self.state, exchange, blanks)

    def outputs(self, tier: int, images: Images) -> Outputs:
        head = self.state.heads[tier]
        return head.outputs(self._extractor.features_of(head.width, images))

    def keep_rules(self, arrays: Arrays) -> None:
        self.state.rules = arrays

    def score(self, of_parent: bool) -> list[Score]:
        scenario = self.scenario
        return [
            count_answers(
                self._scored.photos.logits_by(head),
                scenario.scored_labels,
                scenario.scored_by_task,
                scenario.tasks[: self.state.task],
                scenario.scored_clients,
            ).score()
            for head in self._heads(of_parent)
        ]

    def model_payload(self, tier: int, of_parent: bool) -> Arrays:
        return self._heads(of_parent)[tier].to_arrays()

    def score_warnings(self, scores: Sequence[Score]) -> list[str]:
        return []

    def write_model(self) -> None:
        write_model(self._out, self.state.model(self._out))

    def describe_hardware(self) -> dict[str, str]:
        return {"device": "cpu", "machine": platform.machine(), "threads": str(self._extractor.threads)}

    def hand_over(self, folders: Mapping[str, Path], run: str, is_resumed: bool) -> None:
        if self.state.simulated:  # the simulator began this run, and its clients missed nothing
            self.state.first_task = self.state.task
        for (client, batch), record in self.state.accepted_records().items():
            batch_records(folders[client])[batch] = record
        self.state.simulated = {}

    def take_back(self, folders: Mapping[str, Path], run: str) -> None:
        for client, batches in self.state.accepted.items():
            records = batch_records(folders[client])
            self.state.simulated[client] = {batch: records[batch] for batch in batches}
        write_checkpoint(self._out, self.state)

    def _find_encoders(self) -> tuple[tuple[Encoder, ...], Path]:
        """The encoders, and the folder that has their files.

        A run goes on with the files that it began with, so it needs neither the cache nor the network.
        """
        if encoders := kept_encoders(self._out):
            run = self._out
        elif self.parent:
            encoders = self.parent.encoders
            run = as_path(self.settings.data.extends)
        else:
            return _prepare_encoders(self.settings, self._display), encoder_files.cache_folder()
        if changed := [encoder.name for encoder in encoders if encoder_files.has_changed(encoder)]:
            raise DrodError(
                f"{listing(changed)} has changed since {run} began, and sums from two "
                "encoders cannot be mixed. Restore or remove that file, or start a new run in another folder."
            )
        return encoders, run / ENCODERS_FOLDER

    def _parents_extractor(self) -> Extractor:
        """For work before `start`, when the run's own folder may lack the encoders."""
        return replace(self._extractor, folder=self._origin)

    def _heads(self, of_parent: bool) -> list[Head]:
        if of_parent and self.parent:
            return [head.with_classes(len(self.scenario.classes), NEVER) for head in self.parent.heads]
        return self.state.heads

    def _empty_state(self) -> FrozenState:
        classes = len(self.scenario.classes)
        widths = tier_widths(self._encoders)
        state = FrozenState(self.settings, History.empty(self.scenario, len(widths), {}), self._encoders, [])
        if self.settings.privacy.adds_noise:
            state.noisy = np.zeros((classes, widths[0]), np.int64)
        else:
            state.totals = [SplitSums.zeros(classes, width) for width in widths]
        return state

    def _grown(self, parent: FrozenState) -> FrozenState:
        """The parent's state, with room for the new classes."""
        classes = len(self.scenario.classes)
        history = History.empty(self.scenario, len(self._encoders), {})
        history.continue_from(parent.history, parent.elapsed)
        totals = [total.with_classes(classes) for total in parent.totals]
        state = replace(
            parent, settings=self.settings, history=history, totals=totals, first_task=parent.task
        )
        parent.totals.clear()  # or they would stay in memory to the end
        if parent.noisy is not None:
            state.noisy = np.pad(parent.noisy, ((0, classes - len(parent.noisy)), (0, 0)))
        return state


def _check(settings: Settings, out: Path) -> None:
    require_extra("onnx", "Preparing a frozen encoder")
    require_opendp(settings.privacy)
    check_folder(out, settings, resolve)


def _prepare_encoders(settings: Settings, display: Display) -> tuple[Encoder, ...]:
    encoders = encoder_files.prepare_all(settings.model.encoders, settings.data.image_size, display)
    check_size(2, encoders)
    return encoders
