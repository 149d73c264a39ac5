"""A real client that runs frozen encoders. It needs NumPy and ONNX Runtime, and no PyTorch."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import ValidationError
from threadpoolctl import threadpool_limits

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import replacing
from drod.fleet import wire
from drod.fleet.client_app.app import RUNS_FOLDER, ClientApp, saving_final_model
from drod.fleet.client_app.data import ClientData
from drod.fleet.wire import Arrays, BadPacket, Result
from drod.frozen.calibration import count_aside
from drod.frozen.client import Batch, LocalImages, Scorer
from drod.frozen.features import (
    Encoder,
    Extractor,
    encoder_file,
    keep_encoder,
    read_encoder,
    thread_count,
    tier_widths,
)
from drod.frozen.head import Head
from drod.frozen.model import FrozenModel
from drod.results.schema import Calibration
from drod.runs import ENCODERS_FOLDER, frozen_files
from drod.runs.held_out import has_held_out, write_held_out
from drod.settings import Settings

BATCHES_FOLDER = "batches"


def batch_file(client_folder: Path, batch: str) -> Path:
    return client_folder / BATCHES_FOLDER / f"{batch}.safetensors"


def final_arrays(model: FrozenModel, tier: int) -> Arrays:
    """What `FrozenClient.save_final_model` takes."""
    calibration = np.frombuffer(model.calibrations[tier].model_dump_json().encode(), np.uint8)
    return model.heads[tier].to_arrays() | {"calibration": calibration}


@dataclass
class FrozenClient:
    """The `RunHandler` of a client that sends sums."""

    _folder: Path
    _own_settings: Settings
    _data: ClientData
    _display: Display

    def app(self) -> ClientApp:
        return ClientApp(self._own_settings, {}, self._data.class_list, self, self._folder)

    def join(self, name: str, settings: Settings, plan: wire.Plan) -> None:
        try:
            encoders = frozen_files.ENCODERS.validate_python(plan.ladder.get("encoders"))
        except ValidationError as error:
            raise BadPacket("cannot be read") from error
        self._settings, folder, display = settings, self._folder, self._display
        self._run_folder, tier = folder / RUNS_FOLDER / plan.run, settings.fleet.members()[name]
        self._encoders, self._tiers = encoders[tier:], len(encoders)
        self._extractor = Extractor(self._encoders, folder / ENCODERS_FOLDER, thread_count(settings))
        self._missing = [encoder for encoder in self._encoders if not self._has(encoder)]

        earlier = (folder / RUNS_FOLDER / run for run in plan.ancestors)
        parent = next(filter(has_held_out, earlier), None)
        self._scenario = scenario = self._data.scenario(plan, self._run_folder, parent)
        for warning in scenario.warnings:
            display.warn(warning)
        if len(scenario.scored_labels):
            write_held_out(self._run_folder, scenario)
        self._images = LocalImages(scenario.images, scenario.labels, scenario.classes, self._extractor)
        self._scorer = Scorer(scenario, self._extractor)
        display.note(f"Joined as {name}, in tier {tier}.")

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

    def handle(self, request: wire.Work, arrays: Arrays) -> tuple[Result, Arrays]:
        with threadpool_limits(self._extractor.threads, "blas"):
            if isinstance(request, wire.SumsRequest):
                return self._sums(request)
            if isinstance(request, wire.CalibrationRequest):
                sent = (tier for tier in range(self._tiers) if f"{tier}/weights" in arrays)
                heads = {tier: Head.from_arrays(arrays, f"{tier}/") for tier in sent}
                return Result(), {"counts": count_aside(heads, self._tiers, self._batches(request.accepted))}
        raise BadPacket("is for another learner")

    def score(self, request: wire.ScoreRequest, arrays: Arrays) -> Arrays:
        return self._scorer.count(Head.from_arrays(arrays), request.tasks).to_arrays()

    def save_final_model(self, arrays: Arrays) -> None:
        """The client's folder becomes a finished run with one tier. Each run's own folder has a copy."""
        data, head = self._settings.data, Head.from_arrays(arrays)
        calibration = Calibration.model_validate(json.loads(arrays["calibration"].tobytes()))
        model = FrozenModel(
            self._encoders,
            self._extractor.folder,
            (head,),
            (calibration,),
            self._scenario.classes,
            data.image_size,
            data.resize,
            data.intensity_range,
            first_tier=self._tiers - len(self._encoders),
        )
        for encoder in self._encoders:
            keep_encoder(model.folder, self._run_folder / ENCODERS_FOLDER, encoder)
        frozen_files.write_model(self._run_folder, model)
        with saving_final_model(self._folder, self._scenario, self._display):
            frozen_files.write_model(self._folder, model)

    def _sums(self, request: wire.SumsRequest) -> tuple[Result, Arrays]:
        """The batch is on disk before the reply is sent. It counts only once the server names it."""
        so_far = np.concatenate([rows for (rows,) in self._scenario.shards[: request.task + 1]])
        rows = self._images.uncounted(so_far, list(self._batches(request.accepted)))
        self._display.note(f"Task {request.task + 1}: {len(rows):,} new images.")
        if not len(rows):
            return Result(), {}
        for encoder in self._encoders:
            self._images.encode(rows, encoder, self._display)
        total, batch = self._images.summed(rows, tier_widths(self._encoders)[0])
        frozen_files.write_batch(batch_file(self._folder, request.batch), batch)
        return Result(examples=len(rows)), total.to_arrays()

    def _batches(self, names: Sequence[str]) -> Iterable[Batch]:
        return [frozen_files.read_batch(batch_file(self._folder, name)) for name in names]

    def _has(self, encoder: Encoder) -> bool:
        try:
            return bool(read_encoder(self._extractor.folder, encoder))
        except DrodError:
            return False
