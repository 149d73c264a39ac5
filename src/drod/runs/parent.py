"""The finished run that an extension goes on from."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from drod._utils.errors import DrodError
from drod._utils.files import as_path
from drod.results.schema import read_results
from drod.runs import CHECKPOINT_FILE
from drod.runs.extension.settings import check_outside, check_unchanged
from drod.runs.learner import State
from drod.settings import Settings

OwnState = TypeVar("OwnState", bound=State)


def read_parent(
    settings: Settings, out: Path, read_checkpoint: Callable[[Path], OwnState | None]
) -> OwnState | None:
    """The final state of the run that `data.extends` names, if any. `settings` must suit it."""
    if not settings.data.extends:
        return None
    folder = as_path(settings.data.extends)
    check_outside(folder, out)
    check_unchanged(read_results(folder).config, settings)
    state = read_checkpoint(folder)
    if state is None or state.task != len(state.history.tasks):
        raise DrodError(
            f"{folder} lacks its final {CHECKPOINT_FILE}, which an extension goes on from. "
            "Restore it from a copy."
        )
    return state
