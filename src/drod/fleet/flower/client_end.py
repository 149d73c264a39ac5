"""A client as a node of Flower's fleet. It opens no port, fetches no app, and reconnects for ever."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
from flwr.app import Metadata
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest, PullMessagesRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import Metadata as Envelope, ObjectTree, PullObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import write_text
from drod.fleet.client_app.app import ClientApp
from drod.fleet.flower.heartbeat import SHORTEST_INTERVAL, heartbeats
from drod.fleet.flower.http import LONGEST_POLL, open_client, pause
from drod.fleet.flower.messages import Upload
from drod.fleet.flower.transfers import Transfers
from drod.fleet.folders.keys import read_private_key
from drod.fleet.folders.reading import FLEET_TOML, ClientFolder
from drod.fleet.wire import BadPacket

INCOMING_FOLDER = "incoming"
"""Holds the pieces of the last slow download, in case it is cut off or repeated."""

# Flower's id of this client while it is connected, with which a client that was killed ends that connection.
_NODE_FILE = ".node"
# Flower refuses an unknown key just as it does one whose last connection has not yet timed out.
_SECONDS_OF_REFUSAL = 2 * SHORTEST_INTERVAL + 5
_SECONDS_FOR_LAST_REPLY = 30
# A new TLS connection costs as much as several polls. Caddy keeps an unused one for five minutes.
_IDLE_SECONDS = 2 * LONGEST_POLL


class FlowerNode:
    def __init__(self, folder: ClientFolder, display: Display) -> None:
        self._folder, self._address, self._display = folder, folder.address(), display
        key = read_private_key(folder.key())
        self._public_key = public_key_to_bytes(key.public_key())
        signing = NodeAuthHttpInterceptor(key, key.public_key())
        self._calls = open_client(
            FleetHttpClient, self._address, folder.certificate(), signing, idle_seconds=_IDLE_SECONDS
        )
        self._node, self._node_file = Node(), folder.path / _NODE_FILE
        with suppress(OSError, ValueError):
            self._node = Node(node_id=int(self._node_file.read_bytes()))
        self._cut_off_since: float | None = None

    def serve(self, app: ClientApp) -> None:
        """After any fault we connect anew, which makes the server send again what it was waiting for."""
        with self._calls:
            while not app.is_done:
                try:
                    with self._connected():
                        while not app.is_done and (asked := self._next(app)):
                            self._answer(app, *asked)
                except (httpx.HTTPError, BadPacket) as error:
                    if not app.is_done:
                        self._wait_for_server(error)
        shutil.rmtree(self._folder.path / INCOMING_FOLDER, ignore_errors=True)

    def _wait_for_server(self, error: Exception) -> None:
        if self._cut_off_since is None:
            self._cut_off_since = time.monotonic()
            cause = f": {error}" if isinstance(error, httpx.ConnectError) else ""
            self._display.note(f"Waiting for the server at {self._address}{cause}.")
        pause(time.monotonic() - self._cut_off_since + 2, LONGEST_POLL)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        self._node, self._cut_off_since = Node(node_id=self._activate()), None
        node = self._node

        def beat(interval: float) -> None:
            self._calls.SendNodeHeartbeat(SendNodeHeartbeatRequest(node=node, heartbeat_interval=interval))

        try:
            write_text(self._node_file, str(node.node_id))
            with heartbeats(beat) as self._heartbeat:
                yield
        finally:
            with suppress(httpx.HTTPError):
                self._disconnect()

    def _disconnect(self) -> None:
        if self._node.node_id:
            try:
                self._calls.DeactivateNode(DeactivateNodeRequest(node_id=self._node.node_id))
            except httpx.HTTPStatusError as error:
                if error.response.is_server_error:  # otherwise Flower knows of no such connection
                    raise
            self._node_file.unlink(missing_ok=True)

    def _activate(self) -> int:
        request = ActivateNodeRequest(public_key=self._public_key, heartbeat_interval=SHORTEST_INTERVAL)
        for attempt in range(_SECONDS_OF_REFUSAL):
            try:
                self._disconnect()  # each time, because a delayed heartbeat revives the last connection
                return self._calls.ActivateNode(request).node_id
            except httpx.ConnectError as error:
                if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                    raise
                raise DrodError(
                    f"What answers at {self._address} has no valid certificate of this fleet for that name. "
                    f"Check the address in {self._folder.path / FLEET_TOML}, and this machine's date."
                ) from error
            except httpx.HTTPStatusError as error:
                if error.response.status_code == httpx.codes.UNAUTHORIZED:
                    raise DrodError(
                        "The server refuses this client's signature, which happens when this machine's clock "
                        "is 5 s ahead of the server's, or 5 minutes behind. Set both clocks."
                    ) from error
                if error.response.status_code != httpx.codes.PRECONDITION_FAILED:
                    raise
            if not attempt:
                self._display.warn(
                    "The server refuses this client's key. If the client was cut off just now, "
                    f"that passes within {2 * SHORTEST_INTERVAL} s."
                )
            time.sleep(1)
        raise DrodError(
            "The server refuses this client's key: it is revoked or unknown, or in use on another machine. "
            "drod fleet add, on the server, makes a folder with a new key."
        )

    def _answer(self, app: ClientApp, envelope: Envelope, tree: ObjectTree) -> None:
        transfers = Transfers(self._calls, self._node, envelope.run_id, self._heartbeat)
        answer = app.answer(transfers.download(tree, self._folder.path / INCOMING_FOLDER))
        ends = (self._node.node_id, envelope.src_node_id)
        # The request's own times, which keeps this machine's clock out of Flower's checks.
        times = (envelope.created_at, envelope.ttl)
        upload = Upload(
            answer, Metadata(envelope.run_id, "", *ends, envelope.message_id, "", *times, "query")
        )
        del answer  # the upload has a copy
        if app.is_done:
            transfers.retry_seconds = _SECONDS_FOR_LAST_REPLY
        transfers.upload(upload)
        if app.is_done:
            # Flower drops the reply of a node that has left.
            request = PullObjectRequest(node=self._node, run_id=envelope.run_id, object_id=upload.id)
            start = time.monotonic()
            while (waited := time.monotonic() - start) < _SECONDS_FOR_LAST_REPLY:
                if not self._calls.PullObject(request).object_found:
                    break
                pause(waited, LONGEST_POLL)

    def _next(self, app: ClientApp) -> tuple[Envelope, ObjectTree] | None:
        """None if the client has news, which it can only tell on a new connection."""
        start = time.monotonic()
        while True:
            try:
                pulled = self._calls.PullMessages(PullMessagesRequest(node=self._node))
            except (httpx.ConnectError, httpx.ConnectTimeout):
                # After any other fault the answer may have been lost, and Flower gives a message only once.
                if not self._heartbeat.is_heard():
                    raise
            else:
                if pulled.messages_list:
                    return pulled.messages_list[0].metadata, pulled.message_object_trees[0]
                if app.has_news():
                    return None
            pause(time.monotonic() - start, LONGEST_POLL)
