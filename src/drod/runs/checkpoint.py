"""`checkpoint/state.safetensors`: the server, every client and the history, as of the last whole round."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import TypeAdapter

from drod.federated.client import ClientState
from drod.federated.server import ServerState
from drod.nn.ladder import Ladder
from drod.nn.tensors import Tensors, by_prefix, prefixed, under
from drod.runs import CHECKPOINT_FILE
from drod.runs.history import History
from drod.runs.tensor_file import read_tensors, snapshot, write_tensors
from drod.settings import Settings

CHECKPOINT_FORMAT = 1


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
            "settings": self.settings.model_dump(mode="json"),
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
            Settings.model_validate(header["settings"]),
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
    return RunState.from_stored(*read_tensors(path, CHECKPOINT_FORMAT, hint))


class CheckpointWriter:
    """Writes while the next round runs. A failure is raised by the next save, or on leaving."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / CHECKPOINT_FILE
        self._thread = ThreadPoolExecutor(1, "drod-checkpoint")
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if error_type is None:
            self._wait()

    def save(self, state: RunState) -> None:
        self._wait()
        header, tensors = state.to_stored()
        self._writing = self._thread.submit(
            write_tensors, self._path, CHECKPOINT_FORMAT, header, snapshot(tensors)
        )

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()
