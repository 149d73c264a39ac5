"""Puts a client together, for a single run or for `--watch`, and has it answer until it is done."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import as_path, make_private_folder, write_text
from drod.data.dataset import Mask
from drod.exchange.messages import ClassList, Plan
from drod.fleet import wire
from drod.fleet.client_app.app import CannotTakePart, ClientApp
from drod.fleet.client_app.publishing import prepare_to_publish, publish
from drod.fleet.client_app.watcher import Watcher
from drod.fleet.flower.client_end import FlowerNode
from drod.fleet.folders.reading import ClientFolder
from drod.inbox.scanner import Scanner
from drod.learners import learner_for
from drod.privacy.fixed_point import Arrays
from drod.runs.client_data import ClientData, OwnDataset, Partition
from drod.runs.client_folder import PRIVATE_FOLDERS, run_folder
from drod.runs.learner import HeldOutLabels
from drod.settings import Settings
from drod.settings.learners import data_as_used

FINGERPRINT_FILE = "data.fingerprint"


class _WarningsOnly(Display):
    """Passes on no notes, since a line for every round would fill a service's log."""

    def __init__(self, display: Display) -> None:
        self._display = display

    def warn(self, text: str) -> None:
        self._display.warn(text)


def serve(folder: ClientFolder, opening_app: AbstractContextManager[ClientApp], display: Display) -> None:
    """Answer the server until the app is done. Raises if either side refuses the other."""
    with folder.locked():
        for name in PRIVATE_FOLDERS:  # so that the folder itself can be opened for model.onnx
            make_private_folder(folder.path / name)
        node = FlowerNode(folder, display)
        with opening_app as app:
            node.serve(app)
    if app.refusal:
        raise app.refusal


@contextmanager
def single_run_app(
    folder: Path, settings: Settings, display: Display, partition: Partition | None = None
) -> Iterator[ClientApp]:
    """With the images that `settings` name, or in a local fleet with its `partition` of the server's."""
    with learner_for(settings).open_client(folder, settings, display) as client:
        # The data comes last, since it takes longest.
        data = partition or OwnDataset(data_as_used(settings), display, settings.privacy.classes)
        yield ClientApp(folder, client, FixedPhotos(folder, data), display)


@contextmanager
def watching_app(
    folder: Path,
    settings: Settings,
    display: Display,
    clock: Callable[[], float] = time.monotonic,
    published: Path | None = None,
) -> Iterator[ClientApp]:
    if not (root := as_path(settings.data.source)).is_dir():
        raise DrodError(
            f"{root} is not a folder. Under --watch, --data has a folder of photos for each class."
        )
    if published:
        prepare_to_publish(folder, published)
    on_install = partial(publish, folder, published) if published else lambda: None
    learner = learner_for(settings)
    scanner = Scanner(data_as_used(settings), root, display, clock)
    with (
        learner.open_client(folder, settings, _WarningsOnly(display)) as client,
        closing(Watcher(folder, client, learner.KEEPS_SUMS, scanner, display, on_install)) as watcher,
    ):
        yield ClientApp(folder, client, watcher, display)


class FixedPhotos:
    """The `PhotoSource` of a single run."""

    watches = False

    def __init__(self, folder: Path, data: OwnDataset | Partition) -> None:
        self._folder = folder
        self._data = data

    def introduce(self, handshake: wire.Handshake, settings: Settings) -> ClassList:
        """As much of the class list as the privacy settings allow."""
        whole = self._data.class_list
        if settings.privacy.adds_noise:
            return ClassList()
        return ClassList(classes=whole.classes, tasks=whole.tasks) if settings.privacy.is_on else whole

    def data_for(self, plan: Plan) -> tuple[Plan, ClientData]:
        if fingerprint := self._data.class_list.fingerprint:
            self._require_same_data(run_folder(self._folder, plan.run) / FINGERPRINT_FILE, fingerprint)
        self._first_task = plan.first_task
        return plan, self._data

    def are_held_out_new(self, held_out: HeldOutLabels) -> Mask:
        is_new = np.ones(len(held_out.labels), bool)
        for rows in held_out.by_task[: self._first_task]:
            is_new[rows] = False
        return is_new

    def has_photos_in_model(self) -> bool:
        return False

    def may_repeat(self, sum_name: str) -> bool:
        return False

    def on_final_model(self, message: wire.FinalModel, arrays: Arrays) -> None:
        """Nothing is left to do."""

    def has_news(self) -> bool:
        return False

    def explaining_errors(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _require_same_data(self, path: Path, fingerprint: str) -> None:
        """`path` keeps the fingerprint of the data with which the client first joined the run."""
        if not path.exists():
            write_text(path, fingerprint)
        if path.read_bytes() != fingerprint.encode():
            raise CannotTakePart(
                "This client joined the run with other images or labels. Give it the same --data, and "
                f"keep new images for an extension.\nTo go on with these all the same, delete {path}.",
                "Its images are not those with which it joined this run.",
            )
