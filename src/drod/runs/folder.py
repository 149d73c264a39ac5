"""Checks that a folder is new or holds the same run, and locks it against other processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from drod._utils.errors import DrodError, listing
from drod._utils.files import locked, remove_partial_files, write_text
from drod.results.schema import REPORT_FILE, RESULTS_FILE
from drod.runs import CHECKPOINT_FILE, CONFIG_FILE, MODEL_FILE
from drod.runs.learner import learner_for
from drod.runs.round_log import ROUNDS_FILE
from drod.settings import Settings, load_settings, to_toml
from drod.settings.data import READING_KEYS
from drod.settings.keys import differences

FLEET_FILE = Path("checkpoint", "fleet.json")
"""Present while the clients' buffers are on their own disks, and not in the checkpoint."""
_LOCK_FILE = ".lock"


def check_folder(folder: Path, settings: Settings) -> None:
    if folder.exists() and not folder.is_dir():
        raise DrodError(f"{folder} is a file. --out names a folder.")
    if (config := folder / CONFIG_FILE).exists():
        try:
            stored = load_settings(config)
        except DrodError as error:
            raise DrodError(
                f"{config} is not a run's that this drod can read. Choose another --out.\n{error}"
            ) from error
        check_same_settings(folder, stored, settings)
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


def check_same_settings(folder: Path, stored: Settings, settings: Settings) -> None:
    differing = differences(stored, settings)
    if differing and all(key.startswith("options.") for key in differing):
        # An option that is newer than the run stands at its default. The plugins are the caller's own.
        differing = differences(learner_for(stored).resolve(stored)[0], settings)
    # These only decide which images are read, and the fingerprint says whether those are the same.
    differing = {key: values for key, values in differing.items() if key not in READING_KEYS}
    if differing:
        changes = listing(f"{key} ({there} there, {here} here)" for key, (there, here) in differing.items())
        raise DrodError(f"{folder} holds a run with other settings: {changes}. Choose another --out.")


@contextmanager
def claim_folder(folder: Path, settings: Settings) -> Iterator[None]:
    with locked(folder / _LOCK_FILE, "Wait for it, or choose another --out."):
        check_folder(folder, settings)
        for inside in (folder, (folder / CHECKPOINT_FILE).parent):
            remove_partial_files(inside)
        if not (folder / CONFIG_FILE).exists():
            write_text(folder / CONFIG_FILE, to_toml(settings))
        yield
