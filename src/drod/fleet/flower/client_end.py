"""A client as a node of Flower's fleet. It opens no port, fetches no app, and reconnects for ever."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import httpx
from flwr.app import Metadata
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest, PullMessagesRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import Metadata as Envelope, ObjectTree, PullObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supernode.fleet_http_client import FleetHttpClient
from tenacity import RetryCallState, RetryError, Retrying, retry_if_exception, stop_after_attempt, wait_fixed

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import write_text
from drod.exchange.messages import BadMessage
from drod.fleet.flower.heartbeat import SHORTEST_INTERVAL, heartbeats
from drod.fleet.flower.http import LONGEST_POLL, open_client, pause
from drod.fleet.flower.messages import Upload
from drod.fleet.flower.signing import Signer
from drod.fleet.flower.transfers import Transfers
from drod.fleet.folders.keys import read_private_key
from drod.fleet.folders.reading import FLEET_TOML, ClientFolder
from drod.fleet.wire import Packet

INCOMING_FOLDER = "incoming"
"""Holds the pieces of the last slow download, in case it is cut off or repeated."""

# Flower's id of this client while it is connected, with which a client that was killed ends that connection.
_NODE_FILE = ".node"
# Flower refuses an unknown key just as it does one whose last connection has not yet timed out.
_SECONDS_OF_REFUSAL = 2 * SHORTEST_INTERVAL + 5
_SECONDS_FOR_LAST_REPLY = 30
# A new TLS connection costs as much as several polls. Caddy keeps an unused one for five minutes.
_IDLE_SECONDS = 2 * LONGEST_POLL


class KeyRefused(DrodError):
    """Starting again would not help, which the status tells a supervisor such as systemd."""

    exit_status = 3


class App(Protocol):
    """What answers the server's requests."""

    @property
    def is_done(self) -> bool: ...

    def answer(self, packet: Packet) -> Packet: ...

    def has_news(self) -> bool: ...


class FlowerNode:
    def __init__(self, folder: ClientFolder, display: Display) -> None:
        self._folder = folder
        self._address = folder.address()
        self._display = display
        signing = Signer(read_private_key(folder.key()))
        self._public_key = signing.public_key
        self._calls = open_client(
            FleetHttpClient, self._address, folder.certificate(), signing, idle_seconds=_IDLE_SECONDS
        )
        self._node = Node()
        self._node_file = folder.path / _NODE_FILE
        with suppress(OSError, ValueError):
            self._node = Node(node_id=int(self._node_file.read_bytes()))
        self._cut_off_since: float | None = None

    def serve(self, app: App) -> None:
        """Answer requests until `app` is done. After a fault, a new connection makes the server ask again."""
        with self._calls:
            while not app.is_done:
                try:
                    with self._connected():
                        while not app.is_done and (asked := self._next_request(app)):
                            self._answer(app, *asked)
                except (httpx.HTTPError, BadMessage) as error:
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
        self._node = Node(node_id=self._activate())
        self._cut_off_since = None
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
        """Connect, and return Flower's id for this client. A refused key is tried again for a while."""
        request = ActivateNodeRequest(public_key=self._public_key, heartbeat_interval=SHORTEST_INTERVAL)

        def activate() -> int:
            self._disconnect()  # each time, because a delayed heartbeat revives the last connection
            return self._calls.ActivateNode(request).node_id

        def warn_once(state: RetryCallState) -> None:
            if state.attempt_number == 1:
                self._display.warn(
                    "The server refuses this client's key. If the client was cut off just now, "
                    f"that passes within {2 * SHORTEST_INTERVAL} s."
                )

        retrying = Retrying(
            retry=retry_if_exception(lambda error: _status(error) == httpx.codes.PRECONDITION_FAILED),
            stop=stop_after_attempt(_SECONDS_OF_REFUSAL),
            wait=wait_fixed(1),
            before_sleep=warn_once,
        )
        try:
            return retrying(activate)
        except RetryError as error:
            raise KeyRefused(
                "The server refuses this client's key: it is revoked or unknown, or in use on another "
                "machine. drod fleet add, on the server, makes a folder with a new key."
            ) from error
        except httpx.ConnectError as error:
            # A device without a battery starts with a wrong date, and is waited for until that is set.
            is_of_the_date = "not yet valid" in str(error) or "has expired" in str(error)
            if "CERTIFICATE_VERIFY_FAILED" in str(error) and not is_of_the_date:
                raise DrodError(
                    f"What answers at {self._address} has no valid certificate of this fleet for that name. "
                    f"Check the address in {self._folder.path / FLEET_TOML}."
                ) from error
            raise

    def _answer(self, app: App, envelope: Envelope, tree: ObjectTree) -> None:
        transfers = Transfers(self._calls, self._node, envelope.run_id, self._heartbeat)
        answer = app.answer(transfers.download(tree, self._folder.path / INCOMING_FOLDER))
        metadata = Metadata(
            run_id=envelope.run_id,
            message_id="",
            src_node_id=self._node.node_id,
            dst_node_id=envelope.src_node_id,
            reply_to_message_id=envelope.message_id,
            group_id="",
            # The request's own times, which keeps this machine's clock out of Flower's checks.
            created_at=envelope.created_at,
            ttl=envelope.ttl,
            message_type="query",
        )
        # A server of another release is refused in the last reply, and reads only the long form.
        upload = Upload(answer, metadata, may_be_short=not app.is_done)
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

    def _next_request(self, app: App) -> tuple[Envelope, ObjectTree] | None:
        """Wait for a request. None if the client has news, which it can only tell on a new connection."""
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


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
