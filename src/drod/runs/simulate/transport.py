"""The simulator's transport: every client is a job on a worker thread."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from drod.data import Stream
from drod.federated.client import Client, ClientState, Shard
from drod.federated.evaluation import Score
from drod.federated.messages import Reply, Request, Transport
from drod.federated.server import RoundRecord
from drod.methods.experiment import Experiment
from drod.nn.engine import Runtime, Workers
from drod.nn.preprocessing import resident
from drod.runs.checkpoint import RunState


class Clients(NamedTuple):
    transport: Transport
    score: Callable[[RoundRecord], list[Score]] | None = None
    """Scores each tier on the tasks learned so far, where the held-out images are not the server's."""


Connect = Callable[[Experiment, Runtime, Stream, RunState, Workers], AbstractContextManager[Clients]]
"""Reaches the clients for as long as the rounds last. When it is left, the last checkpoint is on disk."""


@contextmanager
def simulated_clients(
    experiment: Experiment, runtime: Runtime, stream: Stream, state: RunState, workers: Workers
) -> Iterator[Clients]:
    client = Client(experiment, state.server.model.ladder, runtime, workers.stopping)
    yield Clients(LocalTransport(client, state.clients, stream, runtime, workers))


class LocalTransport:
    def __init__(
        self, client: Client, states: list[ClientState], stream: Stream, runtime: Runtime, workers: Workers
    ) -> None:
        """`states` is kept up to date in place."""
        self._client, self._states, self._stream, self._workers = client, states, stream, workers
        self._store = resident(stream.images, runtime.device)

    def __call__(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Reply]]:
        for request, reply, state in self._workers.map(self._deliver, requests):
            self._states[request.client] = state
            yield request, reply

    def _deliver(self, request: Request) -> tuple[Request, Reply, ClientState]:
        rows = self._stream.shards[request.clock.task][request.client]
        shard = Shard(self._store, rows, self._stream.labels[rows])
        return request, *self._client.handle(request, shard, self._states[request.client])
