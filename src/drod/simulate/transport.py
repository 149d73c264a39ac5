"""The simulator's transport: every client is a job on a worker thread."""

from collections.abc import Iterable, Iterator

from drod.client import Client, ClientState, Shard
from drod.data import Stream
from drod.engine import Runtime, Workers
from drod.messages import Reply, Request
from drod.pixels import resident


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
