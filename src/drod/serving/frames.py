"""Keeps the frames that the model was not sure of, so that a person can label them."""

import hashlib
import os
import threading
from pathlib import Path

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import replacing
from drod.data.pixels import suffix_of

UNSORTED_FOLDER = "unsorted"
"""No reader of drod takes this name for a class."""

_PREFIX = "frame-"


class FrameKeeper:
    """At most `cap` frames wait in the folder. Labelling one makes room for another."""

    def __init__(self, photos: Path, cap: int, display: Display) -> None:
        self._folder = photos / UNSORTED_FOLDER
        self._cap = cap
        self._display = display
        self._lock = threading.Lock()
        self._has_warned = False

    def keep(self, content: bytes) -> None:
        """`content` is an image file. It is dropped while another is being written, so none pile up."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._write(content)
            self._has_warned = False
        except (DrodError, OSError) as error:
            if not self._has_warned:
                self._display.warn(f"Frames are not being kept in {self._folder}: {error}")
            self._has_warned = True
        finally:
            self._lock.release()

    def _write(self, content: bytes) -> None:
        names = os.listdir(self._folder) if self._folder.exists() else []  # noqa: PTH208 (far quicker)
        if sum(name.startswith(_PREFIX) for name in names) >= self._cap:
            return
        if (name := f"{_PREFIX}{hashlib.sha256(content).hexdigest()[:16]}{suffix_of(content)}") not in names:
            with replacing(self._folder / name) as partial:
                partial.write_bytes(content)
