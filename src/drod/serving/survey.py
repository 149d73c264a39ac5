"""Follows the folder, and has the model look at each photo, in the background while the page is open."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from drod._utils.display import Display
from drod.data.pixels import UnreadableError
from drod.deploy.predictor import LoadedTier, ModelWatch
from drod.deploy.return_types import Prediction
from drod.runs.model import Floats
from drod.serving.folder import Listing, Photo, list_photos
from drod.serving.likeness import sketch

_SECONDS_AWAKE = 600
_SECONDS_ASLEEP = 0.25
_SECONDS_BETWEEN_LISTINGS = 2.0
# Listing a large folder takes a while, and gets only this share of the time.
_SHARE_FOR_LISTING = 0.1


class Look(NamedTuple):
    """What the model makes of one photo."""

    prediction: Prediction
    logits: Floats
    """[classes]"""

    sketch: Floats
    """Of its features."""


@dataclass
class Looks:
    """One model's looks, by the photos' `content`. None stands for a file that cannot be read."""

    tier: LoadedTier | None = None
    by_content: dict[str, Look | None] = field(default_factory=dict)
    sketch_total: Floats = field(default_factory=lambda: np.zeros(1, np.float32))
    sketch_count: int = 0

    @property
    def centre(self) -> Floats:
        return self.sketch_total / np.float32(self.sketch_count)


class Survey:
    """Hold `lock` to read `listing` and `looks`, or to move a photo."""

    def __init__(self, listing: Listing, model: ModelWatch, display: Display) -> None:
        self.lock = threading.RLock()
        self.listing = listing
        self.looks = Looks(model.current())
        self._model = model
        self._display = display
        self._wanted_until = 0.0
        self._stopping = threading.Event()
        self._changes = 0
        self._last_warning = ""

    def wake(self) -> None:
        self._wanted_until = time.monotonic() + _SECONDS_AWAKE

    @contextmanager
    def changing_files(self) -> Iterator[None]:
        """Surrounds moves, so that a listing which was begun before them is not believed."""
        with self.lock:
            self._changes += 1
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, name="drod-survey", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping.set()
            thread.join()

    def step(self) -> float:
        """List the folder, and look at photos until the next listing is due. Returns the seconds left."""
        start = time.monotonic()
        self.relist()
        due = start + max(_SECONDS_BETWEEN_LISTINGS, (time.monotonic() - start) / _SHARE_FOR_LISTING)
        tier = self._model.current()
        with self.lock:
            if tier is not self.looks.tier:
                self.looks = Looks(tier)
            waiting = [
                photo for photo in self.listing.photos.values() if photo.content not in self.looks.by_content
            ]
        for photo in sorted(waiting, key=lambda photo: bool(photo.label)) if tier else ():
            if self._stopping.is_set() or time.monotonic() > due:
                break
            self._look_at(photo)
        return due - time.monotonic()

    def relist(self) -> None:
        with self.lock:  # which waits for a decision that is half done
            changes = self._changes
        listing = list_photos(self.listing.root, self.listing.settings)
        with self.lock:
            if changes == self._changes:
                self.listing = listing
                present = {photo.content for photo in listing.photos.values()}
                for content in self.looks.by_content.keys() - present:
                    del self.looks.by_content[content]

    def _run(self) -> None:
        seconds = 0.0
        while not self._stopping.wait(seconds):
            try:
                seconds = self.step() if time.monotonic() < self._wanted_until else _SECONDS_ASLEEP
            except Exception as error:  # such as an unmounted disk; the page would wait for a dead thread
                seconds = _SECONDS_BETWEEN_LISTINGS
                self._warn(f"The page cannot follow the folder for now. {error}")

    def _warn(self, text: str) -> None:
        if text != self._last_warning:
            self._display.warn(text)
        self._last_warning = text

    def _look_at(self, photo: Photo) -> None:
        looks = self.looks
        assert looks.tier
        path = self.listing.root / photo.name
        try:
            prediction, logits, features = looks.tier.examine(path)
        except Exception as error:  # or this photo would hold up all the others
            if not isinstance(error, UnreadableError):
                self._warn(f"The model fails on {path}: {error!r}")
            if path.exists():  # and not moved by a decision just now
                with self.lock:
                    looks.by_content[photo.content] = None
            return
        (own,) = sketch(features[np.newaxis])
        with self.lock:
            looks.by_content[photo.content] = Look(prediction, logits, own)
            looks.sketch_total = looks.sketch_total + own
            looks.sketch_count += 1
