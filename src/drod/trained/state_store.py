"""A client's state in one run, on its disk, with enough history to repeat the last rounds."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import BaseModel

from drod._utils.files import read_json, remove_partial_files, write_text
from drod.runs.client_folder import run_folder
from drod.trained.local import ClientState
from drod.trained.tensor_file import read_tensors, snapshot, write_tensors

STATE_FORMAT = 1
NOTES_FORMAT = 1
_NOTES_FILE = "notes.json"

_FILE_NAME = re.compile(r"state-(\d+)-(\d+)\.safetensors")
# The server writes a round's checkpoint during the next round, so it may go back to the start of the last.
_ROUNDS_BACK = 1


class Position(NamedTuple):
    """The request after which a state was saved."""

    round: int
    """Counted from 1 over all tasks. The state that a run starts with is of round 0."""
    step: int


START = Position(0, 0)


class RunNotes(BaseModel):
    format: int = NOTES_FORMAT
    classes: tuple[str, ...]
    """What the states' labels mean."""

    tier: int
    tasks: list[int] = []
    """Those in which the client has trained."""


class StateStore:
    """Each file holds the state after one request. A repeated request starts from the file before its own."""

    def __init__(self, client_folder: Path, run: str) -> None:
        self.folder = run_folder(client_folder, run)
        remove_partial_files(self.folder)

    def is_empty(self) -> bool:
        return not self._positions()

    def latest(self) -> ClientState:
        return self._read(self._positions()[-1])

    def before(self, position: Position) -> ClientState:
        """Later states are of an attempt that the server has given up, and are deleted."""
        for later in reversed([other for other in self._positions()[1:] if other >= position]):
            self._path(later).unlink()
        return self.latest()

    def save(self, position: Position, state: ClientState) -> None:
        write_tensors(self._path(position), STATE_FORMAT, {}, snapshot(state.to_tensors()))
        settled = [other for other in self._positions() if other.round < position.round - _ROUNDS_BACK]
        for other in settled[:-1]:
            self._path(other).unlink()

    def rewrite(self, change: Callable[[ClientState], ClientState]) -> None:
        for position in self._positions():
            if (changed := change(state := self._read(position))) is not state:
                write_tensors(self._path(position), STATE_FORMAT, {}, snapshot(changed.to_tensors()))

    def read_notes(self) -> RunNotes | None:
        """None for a run that 0.1.1 or the simulator began."""
        path = self.folder / _NOTES_FILE
        return read_json(path, NOTES_FORMAT, RunNotes, "Delete it.") if path.exists() else None

    def write_notes(self, notes: RunNotes) -> None:
        write_text(self.folder / _NOTES_FILE, notes.model_dump_json() + "\n")

    def forget_history(self) -> None:
        for position in self._positions()[:-1]:
            self._path(position).unlink()

    def _positions(self) -> list[Position]:
        matches = (_FILE_NAME.fullmatch(path.name) for path in self.folder.glob("state-*"))
        return sorted(Position(int(match[1]), int(match[2])) for match in matches if match)

    def _path(self, position: Position) -> Path:
        return self.folder / f"state-{position.round}-{position.step}.safetensors"

    def _read(self, position: Position) -> ClientState:
        hint = "Delete it, and the client goes on from an earlier replay buffer, or an empty one."
        return ClientState.from_tensors(read_tensors(self._path(position), STATE_FORMAT, hint)[1])


def same_state(first: ClientState, second: ClientState) -> bool:
    ours = first.to_tensors()
    theirs = second.to_tensors()
    return ours.keys() == theirs.keys() and all(
        ours[name] is theirs[name] or torch.equal(ours[name], theirs[name]) for name in ours
    )
