"""The finished run that an extension goes on from."""

from dataclasses import dataclass
from pathlib import Path

from drod._utils.errors import DrodError
from drod._utils.files import as_path
from drod.data.stream import HeldOut
from drod.results.schema import read_results
from drod.runs.checkpoint import CHECKPOINT_FILE, RunState, read_checkpoint
from drod.runs.extension.settings import check_apart, check_unchanged
from drod.runs.held_out import read_held_out
from drod.settings import Settings


@dataclass(frozen=True)
class Parent:
    folder: Path
    state: RunState
    held_out: HeldOut


def read_parent(settings: Settings, out: Path) -> Parent:
    """The run that `data.extends` names, if `settings` can go on from it. Nothing there is written."""
    folder = as_path(settings.data.extends)
    return Parent(folder, read_final_state(folder, settings, out), read_held_out(folder))


def read_final_state(folder: Path, settings: Settings, out: Path) -> RunState:
    check_apart(folder, out)
    check_unchanged(read_results(folder).config, settings)
    state = read_checkpoint(folder)
    if state is None or state.server.task != len(state.ledger.tasks):
        raise DrodError(
            f"{folder} lacks its final {CHECKPOINT_FILE}, which holds the clients' buffers. "
            "Restore it from a copy."
        )
    return state
