"""The simulator's transport for clients that train: each request is a job on a worker thread."""

from collections.abc import Iterable, Iterator

from drod.data import Scenario
from drod.federated.client import Client, ClientState, Shard
from drod.federated.messages import Reply, Request
from drod.nn.engine import Runtime, Workers
from drod.nn.preprocessing import resident


class LocalTransport:
    def __init__(
        self,
        client: Client,
        states: list[ClientState],
        scenario: Scenario,
        runtime: Runtime,
        workers: Workers,
    ) -> None:
        """`states` is kept up to date in place."""
        self._client, self._states, self._scenario, self._workers = client, states, scenario, workers
        self._images = resident(scenario.images, runtime.device)

    def __call__(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Reply]]:
        for request, reply, state in self._workers.map(self._deliver, requests):
            self._states[request.client] = state
            yield request, reply

    def _deliver(self, request: Request) -> tuple[Request, Reply, ClientState]:
        rows = self._scenario.shards[request.clock.task][request.client]
        shard = Shard(self._images, rows, self._scenario.labels[rows])
        return request, *self._client.handle(request, shard, self._states[request.client])
