"""A client as a node of Flower's fleet. It opens no port, fetches no app, and reconnects for ever."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
from flwr.app import Metadata
from flwr.proto.fleet_pb2 import (
    ActivateNodeRequest,
    DeactivateNodeRequest,
    PullMessagesRequest,
    PushMessagesRequest,
)
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, Metadata as Envelope, PullObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.fleet.client_app.app import ClientApp
from drod.fleet.flower.http import HEARTBEAT_SECONDS, heartbeats, open_client, pause
from drod.fleet.flower.messages import Download, Upload
from drod.fleet.folders.keys import read_private_key
from drod.fleet.folders.reading import FLEET_TOML, ClientFolder
from drod.fleet.wire import BadPacket, Packet

# Flower refuses an unknown key just as it does one whose last connection has not yet timed out.
_SECONDS_OF_REFUSAL = 2 * HEARTBEAT_SECONDS + 5
_SECONDS_FOR_LAST_REPLY = 30
_LONGEST_PAUSE, _LONGEST_RETRY = 2.0, 5.0
_LARGEST_PACKET = 8 * 2**30


class FlowerNode:
    def __init__(self, folder: ClientFolder, display: Display) -> None:
        self._folder, self._address, self._display = folder, folder.address(), display
        key = read_private_key(folder.key())
        self._public_key = public_key_to_bytes(key.public_key())
        signing = NodeAuthHttpInterceptor(key, key.public_key())
        self._calls = open_client(FleetHttpClient, self._address, folder.certificate(), signing)
        self._node = Node()
        self._cut_off_since: float | None = None

    def serve(self, app: ClientApp) -> None:
        """After any fault we connect anew, which makes the server send again what it was waiting for."""
        with self._calls:
            while not app.is_done:
                try:
                    with self._connected():
                        while not app.is_done:
                            self._answer_one(app)
                except (httpx.HTTPError, ObjectPushError, BadPacket) as error:
                    if not app.is_done:
                        self._wait_for_server(error)

    def _wait_for_server(self, error: Exception) -> None:
        if self._cut_off_since is None:
            self._cut_off_since = time.monotonic()
            cause = f": {error}" if isinstance(error, httpx.ConnectError) else ""
            self._display.note(f"Waiting for the server at {self._address}{cause}.")
        pause(time.monotonic() - self._cut_off_since + 2, _LONGEST_RETRY)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        self._disconnect()
        self._node, self._cut_off_since = Node(node_id=self._activate()), None
        beat = SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=HEARTBEAT_SECONDS)
        try:
            with heartbeats(lambda: self._calls.SendNodeHeartbeat(beat)):
                yield
        finally:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._node.node_id:
            with suppress(httpx.HTTPError):
                self._calls.DeactivateNode(DeactivateNodeRequest(node_id=self._node.node_id))
                self._node = Node()

    def _activate(self) -> int:
        request = ActivateNodeRequest(public_key=self._public_key, heartbeat_interval=HEARTBEAT_SECONDS)
        for attempt in range(_SECONDS_OF_REFUSAL):
            try:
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
                    f"that passes within {2 * HEARTBEAT_SECONDS} s."
                )
            time.sleep(1)
        raise DrodError(
            "The server refuses this client's key: it is revoked or unknown, or in use on another machine. "
            "drod fleet add, on the server, makes a folder with a new key."
        )

    def _answer_one(self, app: ClientApp) -> None:
        envelope, packet = self._next()
        reply = self._reply(envelope, app.answer(packet))
        if app.is_done:
            # Flower drops the reply of a node that has left.
            request = PullObjectRequest(node=self._node, run_id=envelope.run_id, object_id=reply)
            start = time.monotonic()
            while (waited := time.monotonic() - start) < _SECONDS_FOR_LAST_REPLY:
                if not self._calls.PullObject(request).object_found:
                    break
                pause(waited, _LONGEST_PAUSE)

    def _next(self) -> tuple[Envelope, Packet]:
        start = time.monotonic()
        while not (pulled := self._calls.PullMessages(PullMessagesRequest(node=self._node))).messages_list:
            pause(time.monotonic() - start, _LONGEST_PAUSE)
        envelope = pulled.messages_list[0].metadata
        tree = pulled.message_object_trees[0]
        start = time.monotonic()
        download = Download(tree, self._calls.PullObject, self._node, envelope.run_id, _LARGEST_PACKET)
        while (packet := download.advance()) is None:
            pause(time.monotonic() - start, _LONGEST_PAUSE)
        self._calls.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(
                node=self._node, run_id=envelope.run_id, message_object_id=tree.object_id
            )
        )
        return envelope, packet

    def _reply(self, asked: Envelope, packet: Packet) -> str:
        ends = (self._node.node_id, asked.src_node_id)
        # The request's own times, which keeps this machine's clock out of Flower's checks.
        times = (asked.created_at, asked.ttl)
        upload = Upload(packet, Metadata(asked.run_id, "", *ends, asked.message_id, "", *times, "query"))
        pushed = self._calls.PushMessages(
            PushMessagesRequest(
                node=self._node, messages_list=[upload.envelope], message_object_trees=[upload.tree]
            )
        )
        upload.push(self._calls.PushObject, self._node, pushed.session_id, pushed.objects_to_push)
        return upload.id
