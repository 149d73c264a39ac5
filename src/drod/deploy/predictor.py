"""A model that stays loaded, and takes up each new version of its file."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, overload

import numpy as np
from PIL import Image

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import Source, as_path
from drod.answers.output import UNCHECKED
from drod.data.catalog import Picture
from drod.data.pixels import UnreadableError, square_of
from drod.deploy.opening import OpenedModel, file_to_open
from drod.deploy.pictures import as_picture, is_one_image
from drod.deploy.prediction import as_predictions
from drod.deploy.return_types import Prediction
from drod.runs.model import Floats, load_backbones

_SECONDS_BEFORE_RETRY = 5.0


class LoadedTier:
    """One tier of one version. Threads may share it."""

    def __init__(self, path: Path, tier: int) -> None:
        model = OpenedModel(path)
        self._inputs = model.description
        self._answerer = model.tier(tier)
        self.classes = model.description.classes
        self.version = model.version
        self.checks = self._answerer.checks
        self.examine(np.zeros((1, 1, 3), np.uint8))  # so that every file is read while it is still there

    def examine(self, picture: Picture) -> tuple[Prediction, Floats, Floats]:
        """The prediction, the logits [classes] and the features [D]. Raises `UnreadableError`."""
        inputs = self._inputs
        square = square_of(picture, inputs.image_size, inputs.resize, inputs.intensity_range)
        answers, features = self._answerer.answers(square[np.newaxis], cache=False)
        path = picture if isinstance(picture, Path) else None
        (prediction,) = as_predictions(answers, [path], self.classes, self.checks)
        return prediction, answers.logits[0], features[0]


class ModelWatch:
    """The newest version of a model that loads. With `may_wait`, there need be none yet."""

    def __init__(self, model: Path, tier: int, display: Display, may_wait: bool = False) -> None:
        self._model = model.absolute()
        self._tier = tier
        self._display = display
        self._loading = threading.Lock()
        self._loaded: LoadedTier | None = None
        self._stamp = self._look()
        self._failed: tuple[object, float] = None, 0
        """The stamp of a file that did not load, and when to try it again."""

        if self._stamp or not may_wait:
            self._loaded = self._load(model)
        else:
            display.note(f"{model} has no model yet. One is taken up as soon as it is there.")

    def current(self) -> LoadedTier | None:
        """One caller loads a new version, while any others go on with the old."""
        stamp = self._look()
        failed, retry_at = self._failed
        is_new = stamp and stamp != self._stamp and (stamp != failed or time.monotonic() >= retry_at)
        if is_new and self._loading.acquire(blocking=False):
            try:
                self._loaded = self._load(self._model)
                self._stamp = stamp
                self._display.note(f"Took up the new model in {self._model}.")
            except (DrodError, OSError) as error:  # it may be half copied
                self._failed = stamp, time.monotonic() + _SECONDS_BEFORE_RETRY
                if stamp != failed:
                    self._display.warn(f"The new model cannot be used yet, so any earlier one stays. {error}")
            finally:
                self._loading.release()
        return self._loaded

    def _load(self, model: Path) -> LoadedTier:
        path = file_to_open(model)
        # A link such as a service's `current` may move on while the files behind it are read.
        loaded = LoadedTier(path.resolve() if model.is_symlink() else path, self._tier)
        if not loaded.checks:
            self._display.warn(UNCHECKED)
        return loaded

    def _look(self) -> tuple[int, ...] | None:
        with suppress(DrodError, OSError):
            status = file_to_open(self._model).stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return None


class Predictor:
    """Classifies images with `model`: a run's folder, a client's folder or an exported ONNX file.

    It stays loaded, and takes up a new version of the model between calls. Threads may share it.
    """

    def __init__(
        self,
        model: Source,
        *,
        tier: int = 0,
        plugins: Source | Iterable[Source] = (),
        display: Display | None = None,
    ) -> None:
        load_backbones(plugins)
        self._watch = ModelWatch(as_path(model), tier, display or Display())

    @property
    def classes(self) -> tuple[str, ...]:
        return self._tier().classes

    @property
    def version(self) -> int:
        """The model's number in a fleet that stays up, or else 0."""
        return self._tier().version

    @overload
    def predict(self, images: Source | bytes | Image.Image) -> Prediction: ...
    @overload
    def predict(self, images: list[Any] | tuple[Any, ...]) -> list[Prediction]: ...
    @overload
    def predict(self, images: Any) -> Any: ...

    def predict(self, images: Any) -> Prediction | list[Prediction]:
        """The `Prediction` for one image, or a list for several, all from one version.

        An image is a file's path or bytes, a PIL image, or an RGB or grey array: [H, W], [H, W, C] or
        [C, H, W], as uint8 or as floats from 0 to 1. An array with four axes is several images.
        """
        tier = self._tier()
        if is_one_image(images):
            return _predict(tier, images, "The image")
        return [_predict(tier, image, f"Image {place}") for place, image in enumerate(images)]

    __call__ = predict

    def _tier(self) -> LoadedTier:
        tier = self._watch.current()
        assert tier
        return tier


def _predict(tier: LoadedTier, image: Any, name: str) -> Prediction:
    picture = as_picture(image, name)
    try:
        return tier.examine(picture)[0]
    except UnreadableError as error:
        if isinstance(picture, Path) and picture.is_dir():
            raise DrodError(f"{picture} is a folder. Give its files, or use drod.predict.") from error
        raise DrodError(f"{picture if isinstance(picture, Path) else name} is {error.fault}.") from error
