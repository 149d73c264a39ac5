"""The server's `Link`: a Flower run, of which this process is the ServerApp."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
from flwr.app import Metadata
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.control_pb2 import StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest
from flwr.proto.node_pb2 import Node
from flwr.proto.runtime_pb2 import (
    AcquireTaskRequest,
    GetNodesRequest,
    PullAppMessagesRequest,
    PullTaskInputRequest,
    PushAppMessagesRequest,
    SendTaskHeartbeatRequest,
)
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.fleet.flower.http import heartbeats, open_client, pause
from drod.fleet.flower.key_registry import KeyRegistry
from drod.fleet.flower.messages import Download, Upload
from drod.fleet.flower.superlink import SuperLink
from drod.fleet.folders.reading import ServerFolder
from drod.fleet.wire import BadPacket, Packet

# Flower wants an app for each run. This one has no code, and nobody loads it.
EMPTY_APP = b"""
[project]
name = "drod"
version = "1.0.0"
[tool.flwr.app]
publisher = "drod"
components = { serverapp = "none:none", clientapp = "none:none" }
"""
# The dispatcher keeps the deadlines, so a message never expires.
_LIFETIME = 10**9
_LONGEST_PAUSE = 0.5
_SERVER = Node(node_id=SUPERLINK_NODE_ID)


@dataclass
class _Awaited:
    message: str
    limit: int
    download: Download | None = None


class FlowerLink:
    def __init__(
        self, calls: RuntimeHttpClient, run_id: int, registry: KeyRegistry, watch: Callable[[], None]
    ) -> None:
        self._calls, self._run_id, self._registry, self._watch = calls, run_id, registry, watch
        self._awaited: dict[str, _Awaited] = {}

    def authorised(self) -> Collection[str]:
        return self._registry.nodes.keys()

    def online(self) -> Mapping[str, str]:
        self._watch()
        self._registry.refresh()
        since = {
            node.node_id: node.last_activated_at for node in self._calls.GetNodes(GetNodesRequest()).nodes
        }
        return {name: since[node] for name, node in self._registry.nodes.items() if node in since}

    def send(self, name: str, packet: Packet, reply_limit: int) -> None:
        node = self._registry.nodes[name]
        metadata = Metadata(
            self._run_id, "", SUPERLINK_NODE_ID, node, "", "", time.time(), _LIFETIME, "query"
        )
        upload = Upload(packet, metadata)
        pushed = self._calls.PushMessages(
            PushAppMessagesRequest(messages_list=[upload.envelope], message_object_trees=[upload.tree])
        )
        upload.push(self._calls.PushObject, _SERVER, pushed.session_id, pushed.objects_to_push)
        self._awaited[name] = _Awaited(upload.id, reply_limit)

    def receive(self) -> Iterator[tuple[str, Packet | BadPacket | None]]:
        for name in self._start_downloads():
            self.withdraw(name)
            yield name, None
        for name, awaited in list(self._awaited.items()):
            try:
                reply: Packet | BadPacket | None = awaited.download.advance() if awaited.download else None
            except BadPacket as fault:
                reply = fault
            if reply is not None:
                self.withdraw(name)
                yield name, reply

    def withdraw(self, name: str) -> None:
        """Frees both messages in the SuperLink, which also stops a transfer that is under way."""
        if awaited := self._awaited.pop(name, None):
            for message in (
                awaited.message,
                *([awaited.download.tree.object_id] if awaited.download else []),
            ):
                self._calls.ConfirmMessageReceived(
                    ConfirmMessageReceivedRequest(
                        node=_SERVER, run_id=self._run_id, message_object_id=message
                    )
                )

    def pause(self, idle_seconds: float) -> None:
        pause(idle_seconds, _LONGEST_PAUSE)

    def now(self) -> float:
        return time.monotonic()

    def _start_downloads(self) -> list[str]:
        """Start a download for each reply that is on its way, and return the clients whose reply is lost."""
        names = {awaited.message: name for name, awaited in self._awaited.items() if not awaited.download}
        if not names:
            return []
        lost, pulled = [], self._calls.PullMessages(PullAppMessagesRequest(message_ids=names))
        for envelope, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
            if (name := names.get(envelope.metadata.reply_to_message_id)) is not None:
                awaited = self._awaited[name]
                awaited.download = Download(
                    tree, self._calls.PullObject, _SERVER, self._run_id, awaited.limit
                )
                if envelope.HasField("error"):
                    lost.append(name)
        return lost


@contextmanager
def flower_link(
    folder: ServerFolder, superlink: SuperLink, watch: Callable[[], None], display: Display
) -> Iterator[FlowerLink]:
    """Every key is registered on entry. `watch` is called often, and raises if a process has died."""
    superlink.await_listener(superlink.address)
    place = (superlink.address, folder.certificate())
    signing = SuperExecAuthHttpInterceptor(
        master_secret=superlink.secret.encode(), protected_methods=["/flwr.proto.Runtime/AcquireTask"]
    )
    try:
        with (
            open_client(ControlHttpClient, *place) as control,
            open_client(RuntimeHttpClient, *place, signing) as executor,
        ):
            registry = KeyRegistry(folder, control, display)
            registry.refresh()
            app, _ = build_fab_from_files({"pyproject.toml": EMPTY_APP})
            run_id = control.StartRun(StartRunRequest(fab=Fab(content=app))).run_id
            token = executor.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])).token
            with open_client(RuntimeHttpClient, *place, RuntimeTokenHttpInterceptor(token)) as calls:
                calls.PullTaskInput(PullTaskInputRequest())
                with heartbeats(lambda: calls.SendTaskHeartbeat(SendTaskHeartbeatRequest())):
                    yield FlowerLink(calls, run_id, registry, watch)
    except httpx.HTTPError as error:
        superlink.require_running()
        raise DrodError(
            f"Flower's SuperLink stopped answering ({type(error).__name__}), as it does after a long "
            "suspension. The same command goes on from the last whole round."
        ) from error
