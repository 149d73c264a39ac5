"""`checkpoint/`: the server, every client and the history, as of the last whole round.

Replay buffers can be far larger than the model and seldom change, so each has a file of its own.
"""

import secrets
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from drod.nn.engine import Choice
from drod.nn.ladder import Ladder
from drod.nn.tensors import Tensors, by_prefix, prefixed, under
from drod.runs import CHECKPOINT_FILE
from drod.runs.array_file import read_header
from drod.runs.history import History
from drod.settings import Settings, stored
from drod.trained.local import ClientState
from drod.trained.rounds import ServerState
from drod.trained.tensor_file import read_tensors, snapshot, write_tensors

CHECKPOINT_FORMATS = (1, 3, 5)
"""The last is written. 3 gave buffers their own files, and 5 added `Shape.side`. 2 and 4 are frozen runs'."""
_BUFFERS_FOLDER = CHECKPOINT_FILE.parent / "buffers"
_BUFFER_TENSORS = ("images", "labels", "logits")


@dataclass
class RunState:
    settings: Settings
    server: ServerState
    clients: list[ClientState]
    history: History

    @property
    def task(self) -> int:
        return self.server.task

    @property
    def elapsed(self) -> int:
        return self.server.elapsed

    def pool_tasks(self) -> None:
        self.history.pool_tasks()
        self.server.task = 1

    def to_stored(self) -> tuple[dict[str, Any], Tensors]:
        header = {
            "settings": stored.to_stored(self.settings),
            "ladder": TypeAdapter(Ladder).dump_python(self.server.model.ladder, mode="json"),
            "ledger": self.history.model_dump(mode="json"),
        }
        tensors = prefixed("server", self.server.to_tensors())
        for client, state in enumerate(self.clients):
            tensors |= prefixed(f"clients/{client}", state.to_tensors())
        return header, tensors

    @classmethod
    def from_stored(cls, header: dict[str, Any], tensors: Tensors) -> Self:
        clients = by_prefix(under("clients", tensors))
        return cls(
            stored.from_stored(header["settings"]),
            ServerState.from_tensors(
                TypeAdapter(Ladder).validate_python(header["ladder"]), under("server", tensors)
            ),
            [ClientState.from_tensors(clients[str(client)]) for client in range(len(clients))],
            History.model_validate(header["ledger"]),
        )

    def to(self, device: torch.device) -> Self:
        header, tensors = self.to_stored()
        return self.from_stored(header, {name: tensor.to(device) for name, tensor in tensors.items()})


def read_checkpoint(folder: Path) -> RunState | None:
    if not (path := folder / CHECKPOINT_FILE).exists():
        return None
    hint = "Restore it from a copy, or start again in another folder."
    header, tensors = read_tensors(path, CHECKPOINT_FORMATS, hint)
    for client, token in header.get("buffers", {}).items():
        _, buffer = read_tensors(_buffer_file(folder, int(client), token), CHECKPOINT_FORMATS, hint)
        tensors |= prefixed(f"clients/{client}", buffer)
    return RunState.from_stored(header, tensors)


def earlier_choice(folder: Path) -> Choice | None:
    """What `runtime.*` came to before the run in `folder` was interrupted, if that was recorded."""
    with suppress(ValidationError):
        return TypeAdapter(Choice).validate_python(read_header(folder / CHECKPOINT_FILE).get("runtime"))
    return None


def _buffer_file(folder: Path, client: int, token: int) -> Path:
    return folder / _BUFFERS_FOLDER / f"{client:d}-{token:08x}.safetensors"


class CheckpointWriter:
    """Writes while the next round runs. A failure is raised by the next save, or on leaving."""

    def __init__(self, folder: Path, choice: Choice | None = None) -> None:
        self._folder = folder
        self._choice = choice
        self._thread = ThreadPoolExecutor(1, "drod-checkpoint")
        self._writing: Future[None] | None = None
        self._written: dict[int, tuple[list[weakref.ref[Tensor]], int]] = {}
        """The tensors in each client's file, and the token in its name."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if error_type is None:
            self._wait()

    def save(self, state: RunState) -> None:
        self._wait()
        header, tensors = state.to_stored()
        tokens = {}
        changed = {}
        for client in (index for index, own in enumerate(state.clients) if len(own.labels)):
            keys = {name: f"clients/{client}/{name}" for name in _BUFFER_TENSORS}
            buffer = {name: tensors.pop(key) for name, key in keys.items() if key in tensors}
            # A client's state is never changed in place, so the same tensors hold the same values.
            known, token = self._written.get(client, ([], 0))
            if [id(tensor()) for tensor in known] != list(map(id, buffer.values())):
                token = secrets.randbits(32)
                self._written[client] = list(map(weakref.ref, buffer.values())), token
                changed[_buffer_file(self._folder, client, token)] = buffer
            tokens[client] = token
        header |= {"buffers": {str(client): token for client, token in tokens.items()}}
        header |= {"runtime": self._choice and asdict(self._choice)}
        self._writing = self._thread.submit(self._write, header, snapshot(tensors), changed)

    def _write(self, header: dict[str, Any], tensors: Tensors, buffers: dict[Path, Tensors]) -> None:
        """New buffers have new names, so the last checkpoint is whole until its main file is replaced."""
        while buffers:
            path, buffer = buffers.popitem()
            on_cpu = {name: tensor.cpu().contiguous() for name, tensor in buffer.items()}
            write_tensors(path, CHECKPOINT_FORMATS[-1], {}, on_cpu)
        write_tensors(self._folder / CHECKPOINT_FILE, CHECKPOINT_FORMATS[-1], header, tensors)
        kept = {_buffer_file(self._folder, int(client), token) for client, token in header["buffers"].items()}
        for path in set((self._folder / _BUFFERS_FOLDER).glob("*.safetensors*")) - kept:
            path.unlink()

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()
