"""Finds a run's folder, checks that it is new or holds the same run, and locks it for this process."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from drod import migrations
from drod._utils.errors import DrodError, listing
from drod._utils.extras import require_extra
from drod._utils.files import locked, read_toml, remove_partial_files, write_text
from drod.results.schema import REPORT_FILE, RESULTS_FILE
from drod.runs import CHECKPOINT_FILE, CONFIG_FILE, MODEL_FILE
from drod.runs.round_log import ROUNDS_FILE
from drod.settings import Settings, load_settings, to_toml
from drod.settings.data import READING_KEYS, DataSettings
from drod.settings.keys import defining, derived, differences, flatten, with_true_counts

FLEET_FILE = Path("checkpoint", "fleet.json")
"""Present while the clients' buffers are on their own disks, and not in the checkpoint."""
_LOCK_FILE = ".lock"

Resolve = Callable[[Settings], tuple[Settings, dict[str, str]]]
"""A learner's `resolve`."""


class StoredRuns:
    """The runs in some folders, to be looked up by their settings, whatever the folders are called."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._folders: dict[str, list[Path]] = {}
        for folder in sorted(folders):
            if not (settings := stored_settings(folder)):
                continue
            if is_from_first_release(folder):  # its command, which names no way of reading, is to find it
                settings = load_settings(settings, {"data.near_copies": Settings().data.near_copies})
            self._folders.setdefault(self._identity(settings), []).append(folder)

    def find(self, settings: Settings, default: Path) -> Path:
        """The folder of the run with these `settings`, options written out. Of none or copies, `default`."""
        found = self._folders.get(self._identity(settings), [])
        return found[0] if found and default not in found else default

    @staticmethod
    def _identity(settings: Settings) -> str:
        flat = defining(with_true_counts(settings))
        return json.dumps({key: flat[key] for key in flat.keys() - derived(settings)}, sort_keys=True)


def stored_settings(folder: Path) -> Settings | None:
    """The settings of the run in `folder`, or None if it has none that can be read."""
    with suppress(DrodError, OSError):
        return load_settings(folder / CONFIG_FILE)
    return None


def data_as_begun(folder: Path, data: DataSettings) -> DataSettings:
    """`data` under the reader that the run in `folder` began with, so that it keeps its held-out images."""
    stored = stored_settings(folder)
    return data.model_copy(update={"reader": stored.data.reader}) if stored else data


def is_from_first_release(folder: Path) -> bool:
    """Whether version 0.1.0 began the run in `folder`."""
    with suppress(DrodError):
        return migrations.is_from_first_release(flatten(read_toml(folder / CONFIG_FILE)))
    return False


def check_folder(folder: Path, settings: Settings, resolve: Resolve) -> None:
    """Raise unless a run of these `settings` can write its files to `folder`, or has done so."""
    if settings.runtime.tensorboard:
        require_extra("tensorboard", "runtime.tensorboard")
    if folder.exists() and not folder.is_dir():
        raise DrodError(f"{folder} is a file. --out names a folder.")
    if (config := folder / CONFIG_FILE).exists():
        try:
            stored = load_settings(config)
        except DrodError as error:
            raise DrodError(
                f"{config} is not a run's that this drod can read. Choose another --out.\n{error}"
            ) from error
        check_same_settings(folder, stored, settings, resolve)
        return
    outputs = (RESULTS_FILE, MODEL_FILE, REPORT_FILE, ROUNDS_FILE, CHECKPOINT_FILE)
    if present := [name for name in outputs if (folder / name).exists()]:
        raise DrodError(f"{folder} has no {CONFIG_FILE}, yet holds {listing(present)}. Choose another --out.")


def check_holds_buffers(folder: Path) -> None:
    if (folder / FLEET_FILE).exists():
        raise DrodError(
            f"{folder} is a fleet's run, whose batches or replay buffers are with its clients. "
            "Resume or extend it with the drod fleet command that began it."
        )


def check_same_settings(folder: Path, stored: Settings, settings: Settings, resolve: Resolve) -> None:
    differing = differences(stored, settings)
    if differing and all(key.startswith("options.") for key in differing):
        # A plugin's option that is newer than the run stands at its default. The caller named the plugins.
        differing = differences(resolve(stored)[0], settings)
    # These only decide which images are read, and the fingerprint says whether those are the same.
    differing = {key: values for key, values in differing.items() if key not in READING_KEYS}
    if differing:
        changes = listing(f"{key} ({there} there, {here} here)" for key, (there, here) in differing.items())
        message = f"{folder} holds a run with other settings: {changes}. Choose another --out."
        if not (folder / RESULTS_FILE).exists() and not (folder / FLEET_FILE).exists():
            message += f" To resume that run as it began, give drod run its {CONFIG_FILE}."
        raise DrodError(message)


def discard_progress(folder: Path) -> None:
    """Make the unfinished run in `folder` start again."""
    with locked(folder / _LOCK_FILE, "Wait for it."):
        # The checkpoint goes first, since a run resumes only if that is there.
        for name in (CHECKPOINT_FILE, ROUNDS_FILE, MODEL_FILE, REPORT_FILE, CONFIG_FILE):
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree((folder / CHECKPOINT_FILE).parent)


@contextmanager
def claim_folder(folder: Path, settings: Settings, resolve: Resolve) -> Iterator[None]:
    with locked(folder / _LOCK_FILE, "Wait for it, or choose another --out."):
        check_folder(folder, settings, resolve)
        for inside in (folder, (folder / CHECKPOINT_FILE).parent):
            remove_partial_files(inside)
        if not (folder / CONFIG_FILE).exists():
            write_text(folder / CONFIG_FILE, to_toml(settings))
        yield
