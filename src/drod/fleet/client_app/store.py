"""A client's state in one run, on its disk, with enough history to repeat the last rounds."""

import re
from pathlib import Path
from typing import NamedTuple

import torch

from drod._utils.files import remove_partial_files
from drod.federated.client import ClientState
from drod.fleet.client_app.app import RUNS_FOLDER
from drod.runs.tensor_file import read_tensors, snapshot, write_tensors

STATE_FORMAT = 1

_FILE_NAME = re.compile(r"state-(\d+)-(\d+)\.safetensors")
# The server writes a round's checkpoint during the next round, so it may go back to the start of the last.
_ROUNDS_BACK = 1


class Version(NamedTuple):
    """The request after which a state was saved."""

    round: int
    """Counted from 1 over all tasks. The state that a run starts with is of round 0."""
    step: int


START = Version(0, 0)


class StateStore:
    """Each file holds the state after one request. A repeated request starts from the file before its own."""

    def __init__(self, client_folder: Path, run: str) -> None:
        self.folder = client_folder / RUNS_FOLDER / run
        remove_partial_files(self.folder)

    def is_empty(self) -> bool:
        return not self._versions()

    def latest(self) -> ClientState:
        return self._read(self._versions()[-1])

    def before(self, version: Version) -> ClientState:
        """Later states are of an attempt that the server has given up, and are deleted."""
        for later in reversed([other for other in self._versions()[1:] if other >= version]):
            self._path(later).unlink()
        return self.latest()

    def save(self, version: Version, state: ClientState) -> None:
        write_tensors(self._path(version), STATE_FORMAT, {}, snapshot(state.to_tensors()))
        settled = [other for other in self._versions() if other.round < version.round - _ROUNDS_BACK]
        for other in settled[:-1]:
            self._path(other).unlink()

    def forget_history(self) -> None:
        for version in self._versions()[:-1]:
            self._path(version).unlink()

    def _versions(self) -> list[Version]:
        matches = (_FILE_NAME.fullmatch(path.name) for path in self.folder.glob("state-*"))
        return sorted(Version(int(match[1]), int(match[2])) for match in matches if match)

    def _path(self, version: Version) -> Path:
        return self.folder / f"state-{version.round}-{version.step}.safetensors"

    def _read(self, version: Version) -> ClientState:
        hint = "Delete it, and the client goes on from an earlier replay buffer, or an empty one."
        return ClientState.from_tensors(read_tensors(self._path(version), STATE_FORMAT, hint)[1])


def same_state(first: ClientState, second: ClientState) -> bool:
    ours, theirs = first.to_tensors(), second.to_tensors()
    return ours.keys() == theirs.keys() and all(
        ours[name] is theirs[name] or torch.equal(ours[name], theirs[name]) for name in ours
    )
