"""A real client that runs frozen encoders. It needs NumPy and ONNX Runtime, and no PyTorch."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import ValidationError
from threadpoolctl import threadpool_limits

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.extras import require_extra
from drod._utils.files import replacing
from drod.answers.evidence import Labelled
from drod.answers.review import LoadedTier
from drod.answers.rule import Rule
from drod.data import Scenario
from drod.data.dataset import Integers
from drod.data.digests import as_digests
from drod.exchange.messages import BadMessage, Plan, Question
from drod.exchange.transport import Contribution, Response
from drod.frozen.features import (
    ENCODERS,
    Encoder,
    Extractor,
    encoder_file,
    keep_encoder,
    read_encoder,
    thread_count,
    tier_widths,
)
from drod.frozen.head import Head
from drod.frozen.model import FrozenModel, read_model, write_model
from drod.frozen.photos import EncodedImages, counted_keys, twinned
from drod.frozen.records import NoisyReply, batch_records, noisy_replies
from drod.frozen.responder import Responder
from drod.frozen.stores import DatasetStore, InboxStore, PhotoStore
from drod.inbox.database import keys_with_noise
from drod.inbox.photos import StoredPhotos
from drod.privacy.fixed_point import Arrays
from drod.privacy.noise import require_opendp
from drod.results.scoring import Logits
from drod.runs import ENCODERS_FOLDER, MODEL_FILE
from drod.runs.client_data import ClientData
from drod.runs.client_folder import begin_run, run_folder, saving_final_model
from drod.runs.learner import HeldOutLabels
from drod.settings import Settings
from drod.settings.privacy_checks import basis_of_noise


@contextmanager
def open_client(folder: Path, settings: Settings, display: Display) -> Iterator["FrozenClient"]:
    require_extra("onnxruntime", "A frozen encoder")
    require_opendp(settings.privacy)
    with threadpool_limits(thread_count(settings), "blas"):
        yield FrozenClient(folder, settings, display)


class FrozenClient:
    """The `Client` of this learner."""

    def __init__(self, folder: Path, settings: Settings, display: Display) -> None:
        self.settings = settings
        self.plugin_digests: dict[str, str] = {}
        self._folder = folder
        self._display = display
        self._records = batch_records(folder)
        self._replies = noisy_replies(folder)
        self._extractor = Extractor((), folder / ENCODERS_FOLDER, thread_count(settings))

    def join(self, name: str, settings: Settings, plan: Plan, data: ClientData) -> None:
        try:
            encoders = ENCODERS.validate_python(plan.ladder.get("encoders"))
        except ValidationError as error:
            raise BadMessage("cannot be read") from error
        tiers = settings.fleet.members()
        self._plan = plan
        self._tier = tiers[name]
        self._encoders = encoders[self._tier :]
        self._extractor = Extractor(
            self._encoders,
            self._folder / ENCODERS_FOLDER,
            thread_count(settings),
            settings.privacy.adds_noise,
        )
        self._missing = [encoder for encoder in self._encoders if not self._has(encoder)]
        self._scenario: Scenario | None = None
        store = (
            self._open_inbox(data) if isinstance(data, StoredPhotos) else self._open_dataset(data, settings)
        )
        widths = tier_widths(encoders)
        self._responder = Responder(name, store, tiers, widths, plan.classes, plan.tasks, settings)
        if isinstance(store, DatasetStore) and settings.privacy.adds_noise:
            self._check_unspent(store)
        self._display.note(f"Joined as {name}, in tier {self._tier}.")

    def missing_file(self) -> str | None:
        return encoder_file(Path(), self._missing[0]).name if self._missing else None

    def store_file(self, content: bytes) -> None:
        encoder = self._missing.pop(0)
        if hashlib.sha256(content).hexdigest() != encoder.sha256:
            raise DrodError(
                f"The server's file of {encoder.name} does not have the hash that its run records. "
                f"Restore the folder {ENCODERS_FOLDER} of that run."
            )
        with replacing(encoder_file(self._extractor.folder, encoder)) as partial:
            partial.write_bytes(content)
        self._display.note(f"Received the encoder {encoder.name}.")

    def respond(self, question: Question, arrays: Arrays) -> Response:
        return self._responder.respond(question, arrays)

    def contribution(self, question: Question, arrays: Arrays) -> Contribution | None:
        return self._responder.contribution(question, arrays)

    def held_out(self) -> HeldOutLabels:
        return HeldOutLabels(self._held_out.labels, self._held_out_by_task)

    def logits(self, tier: int, classes: int, model: Arrays) -> Logits:
        return self._held_out.logits_by(Head.from_arrays(model))

    def outputs(self, tier: int, classes: int, model: Arrays) -> Iterable[Labelled]:
        return self._held_out.outputs_by(Head.from_arrays(model))

    def save_final_model(self, model: Arrays) -> None:
        """Each run's own folder has a copy."""
        data = self.settings.data
        own = FrozenModel(
            self._encoders,
            self._extractor.folder,
            (Head.from_arrays(model),),
            (Rule.from_arrays(model),),
            self._plan.classes,
            data.image_size,
            data.resize,
            data.intensity_range,
            first_tier=self._tier,
        )
        run = run_folder(self._folder, self._plan.run)
        for encoder in self._encoders:
            keep_encoder(own.folder, run / ENCODERS_FOLDER, encoder)
        write_model(run, own)
        with saving_final_model(self._folder, self._scenario, self.installed, self._display):
            write_model(self._folder, own)

    def installed(self) -> LoadedTier:
        model = read_model(self._folder / MODEL_FILE)
        (head,) = model.heads
        extractor = replace(self._extractor, encoders=model.encoders)  # which shares the open sessions
        return LoadedTier(
            model.classes,
            model.rules[0],
            lambda images: head.outputs(extractor.features_of(head.width, images)),
        )

    def sent_keys(self, batches: Sequence[str]) -> dict[int, bool]:
        records = [self._records[batch] for batch in batches]
        in_fit = {key for record in records for key in record.in_fit.view(np.uint64).tolist()}
        return {key: key in in_fit for key in counted_keys(records).view(np.uint64).tolist()}

    def spent_keys(self) -> set[int]:
        return {key for keys in self._spent() for key in keys.view(np.uint64).tolist()}

    def _spent(self, except_in: Sequence[str] = ()) -> list[Integers]:
        """The shares of secure totals in the runs `except_in` were opened only if their server says so."""
        shared = (self._records[batch] for batch in self._records if batch.partition("-")[0] not in except_in)
        watched = as_digests(keys_with_noise(self._folder, self.settings, self._display))
        return [
            *(reply.keys for reply in self._replies.values()),
            *(record.keys for record in shared if not record.width),
            watched[:, 0].view(np.int64),
        ]

    def _repeatable_replies(self) -> dict[str, NoisyReply]:
        """Those in the clear that fit this run, whichever run they were for."""
        if self.settings.privacy.secure_aggregation:
            return {}
        basis = basis_of_noise(self.settings)
        return {
            name: reply
            for name, reply in self._replies.items()
            if reply.basis in ("", basis) and reply.sums.shape[1] == self._responder.widths[0]
        }

    def _open_inbox(self, stored: StoredPhotos) -> PhotoStore:
        places = stored.class_places(self._plan, None)
        store = InboxStore(stored, self._extractor, self._records, places, self._replies)
        held_out = stored.load_held_out(store.width)
        self._held_out = store.photos(held_out)
        self._held_out_by_task = stored.by_task(held_out)
        return store

    def _open_dataset(self, data: ClientData, settings: Settings) -> PhotoStore:
        plan = self._plan
        self._scenario = scenario = begin_run(self._folder, plan, data, self._display)
        scored = EncodedImages(scenario.scored_images, scenario.scored_labels, plan.classes, self._extractor)
        self._held_out = scored.photos
        self._held_out_by_task = scenario.scored_by_task
        privacy = settings.privacy
        images = EncodedImages(
            scenario.images,
            scenario.labels,
            plan.classes,
            self._extractor,
            privacy.adds_noise,
            twinned(scenario),
        )

        def encode(task: int, rows: Integers) -> None:
            self._display.note(f"Task {task + 1}: {len(rows):,} new images.")
            images.encode(rows, self._encoders, self._display)

        return DatasetStore(
            images,
            [rows for (rows,) in scenario.shards],
            plan.tasks,
            tier_widths(self._encoders)[0],
            privacy.secure_aggregation,
            self._records,
            self._replies,
            self._repeatable_replies,
            partial(self._spent, except_in=(plan.run, *plan.ancestors)),
            encode,
            self._display.warn,
        )

    def _check_unspent(self, store: DatasetStore) -> None:
        """Name the photos that had their noise in another run, and whose sums cannot be repeated here."""
        runs = (self._plan.run, *self._plan.ancestors)
        own = [self._records[batch].keys for batch in self._records if batch.partition("-")[0] in runs]
        own += [reply.keys for reply in self._repeatable_replies().values()]
        rows = store.images.uncounted(np.concatenate(store.shards), own)
        if not (lost := len(rows) - len(store.images.uncounted(rows, store.spent()))):
            return
        text = (
            f"{lost:,} of this client's photos were sent with noise in another run, and fresh noise would "
            "spend their privacy a second time."
        )
        if lost == sum(map(len, store.shards)):
            raise DrodError(
                f"{text} Go on from that run, with --extend on the server, or bring other photos."
            )
        self._display.warn(f"{text} They are left out.")

    def _has(self, encoder: Encoder) -> bool:
        try:
            return bool(read_encoder(self._extractor.folder, encoder))
        except DrodError:
            return False
