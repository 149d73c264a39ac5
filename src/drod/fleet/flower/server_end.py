"""The server's `Link`: a Flower run, of which this process is the ServerApp."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
from flwr.app import Metadata
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest, UnregisterNodeRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest
from flwr.proto.node_pb2 import Node, NodeInfo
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
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.runtime import RuntimeHttpClient

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.exchange.messages import BadMessage
from drod.fleet.flower.heartbeat import SHORTEST_INTERVAL, heartbeats, says_transferring
from drod.fleet.flower.http import LONGEST_POLL, open_client, pause
from drod.fleet.flower.messages import CutShort, Download, Upload, has_several_pieces
from drod.fleet.flower.programs import SuperLink, await_listener, require_free_port, start_proxy
from drod.fleet.folders.address import Address, free_address
from drod.fleet.folders.keys import read_public_key
from drod.fleet.folders.reading import FLEET_TOML, ServerFolder
from drod.fleet.link import Link
from drod.fleet.processes import LoggedProcess
from drod.fleet.wire import Packet

# Flower wants an app for each run. This one has no code, and nobody loads it.
EMPTY_APP = b"""
[project]
name = "drod"
version = "1.0.0"
[tool.flwr.app]
publisher = "drod"
components = { serverapp = "none:none", clientapp = "none:none" }
"""
# The dispatcher keeps the deadlines. Expiry only clears away a request that was taken and never answered.
_LIFETIME = 30 * 86_400
_SECONDS_TO_RESUME = 86_400
# A call to Flower takes several milliseconds of processor time, and none waits for an event.
_LONGEST_PAUSE = 1.0
_SECONDS_BETWEEN_LISTS = 1.0
_SERVER = Node(node_id=SUPERLINK_NODE_ID)


class KeyRegistry:
    """Keeps the keys that Flower accepts in step with the server's `fleet.toml`, while the server runs."""

    def __init__(self, folder: ServerFolder, control: ControlHttpClient, display: Display) -> None:
        self._folder = folder
        self._control = control
        self._display = display
        self._keys: dict[str, str] = {}
        self._revoked: set[str] = set()
        self._file_version: tuple[int, int] | None = None
        self.nodes: dict[str, int] = {}
        """Flower's id of each client that has a valid key."""

    def refresh(self) -> None:
        with suppress(OSError):  # an editor may be replacing the file
            status = (self._folder.path / FLEET_TOML).stat()
            if (version := (status.st_ino, status.st_mtime_ns)) != self._file_version:
                self._file_version = version
                self._read()

    def _read(self) -> None:
        try:
            keys = {name: client.key for name, client in self._folder.fleet_file().clients.items()}
        except DrodError as error:
            self._display.warn(f"{error} Until then, the earlier keys stand.")
            return
        for name in [name for name, key in self._keys.items() if keys.get(name) != key]:
            self._control.UnregisterNode(UnregisterNodeRequest(node_id=self.nodes.pop(name)))
            self._revoked.add(self._keys.pop(name))
            self._display.note(f"The key of client {name} is revoked.")
        for name in keys.keys() - self._keys.keys():
            if keys[name] in self._revoked:  # Flower never takes a key twice
                self._display.warn(f"The key of client {name} stays revoked until the server restarts.")
                continue
            request = RegisterNodeRequest(public_key=public_key_to_bytes(read_public_key(keys[name])))
            self.nodes[name] = self._control.RegisterNode(request).node_id
            self._keys[name] = keys[name]


@dataclass
class _Awaited:
    """A request to the client `name`, whose reply may have `limit` bytes."""

    name: str
    message: str
    limit: int
    sent_at: float
    download: Download | None = None
    is_lost: bool = False


class FlowerLink:
    def __init__(
        self, calls: RuntimeHttpClient, run_id: int, registry: KeyRegistry, watch: Callable[[], None]
    ) -> None:
        self._calls = calls
        self._run_id = run_id
        self._registry = registry
        self._watch = watch
        self._online: dict[str, NodeInfo] = {}
        self._awaited: dict[str, _Awaited] = {}
        self._withdrawn: dict[str, _Awaited] = {}
        """By message id. Flower keeps a request, and a late reply to it, until that reply is asked for."""
        self._unfinished: dict[str, tuple[str, float]] = {}
        """Each client's last large reply that was given up, and when. A new attempt reuses its pieces."""
        self._understood: set[str] = set()
        """The clients known to read the short form. One of another release needs the long to say so."""
        self._nodes: dict[int, NodeInfo] = {}
        self._listed_at = -math.inf

    def authorised(self) -> Collection[str]:
        return self._registry.nodes.keys()

    def online(self) -> Mapping[str, str]:
        self._watch()
        self._registry.refresh()
        if self.now() - self._listed_at >= _SECONDS_BETWEEN_LISTS:
            self._nodes = {node.node_id: node for node in self._calls.GetNodes(GetNodesRequest()).nodes}
            self._listed_at = self.now()
        nodes = self._nodes
        self._online = {name: nodes[node] for name, node in self._registry.nodes.items() if node in nodes}
        return {name: node.last_activated_at for name, node in self._online.items()}

    def transferring(self) -> Collection[str]:
        """The clients whose transfer is moving, and idle ones that may not have polled since a request."""
        sent_after = self.now() - LONGEST_POLL - 5
        recent = {name for name, awaited in self._awaited.items() if awaited.sent_at > sent_after}
        return [
            name
            for name, node in self._online.items()
            if says_transferring(node.heartbeat_interval)
            or (name in recent and node.heartbeat_interval > SHORTEST_INTERVAL)
        ]

    def send(self, name: str, packet: Packet, reply_limit: int) -> None:
        node = self._registry.nodes[name]
        metadata = Metadata(
            self._run_id, "", SUPERLINK_NODE_ID, node, "", "", time.time(), _LIFETIME, "query"
        )
        upload = Upload(packet, metadata, may_be_short=name in self._understood)
        pushed = self._calls.PushMessages(
            PushAppMessagesRequest(messages_list=[upload.envelope], message_object_trees=[upload.tree])
        )
        for part in upload.in_order(pushed.objects_to_push):
            self._calls.PushObject(upload.request(part, _SERVER, pushed.session_id))
        self._awaited[name] = _Awaited(name, upload.id, reply_limit, self.now())

    def receive(self) -> Iterator[tuple[str, Packet | BadMessage | None]]:
        for name, (_, since) in list(self._unfinished.items()):
            if self.now() - since > _SECONDS_TO_RESUME:
                self._free_unfinished(name)
        for name, awaited in list(self._awaited.items()):
            if not awaited.download:
                continue
            reply: Packet | BadMessage | None = None
            try:
                if not awaited.is_lost and (reply := awaited.download.advance()) is None:
                    continue
            except CutShort:
                pass
            except BadMessage as fault:
                reply = fault
            del self._awaited[name]
            if isinstance(reply, Packet) and not awaited.download.tree.children:
                self._understood.add(name)
            self._free(awaited.message)
            self._free(awaited.download.tree.object_id)
            yield name, reply
        self._start_downloads()

    def withdraw(self, name: str) -> None:
        self._understood.discard(name)
        if awaited := self._awaited.pop(name, None):
            self._free(awaited.message)
            if awaited.download:
                self._give_up(name, awaited.download)
            else:
                self._withdrawn[awaited.message] = awaited

    def pause(self, idle_seconds: float) -> None:
        if self._listed_at > -math.inf:  # otherwise a reply is ready
            pause(idle_seconds, _LONGEST_PAUSE)

    def now(self) -> float:
        return time.monotonic()

    def _start_downloads(self) -> None:
        """Note each reply that is on its way, or lost.

        It may come from a client that has restarted, so it is read only after a new list of connections.
        """
        asked = {awaited.message: awaited for awaited in self._awaited.values() if not awaited.download}
        asked |= self._withdrawn
        if not asked:
            return
        pulled = self._calls.PullMessages(PullAppMessagesRequest(message_ids=asked))
        for envelope, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
            if awaited := asked.get(envelope.metadata.reply_to_message_id):
                download = Download(tree, self._calls.PullObject, _SERVER, self._run_id, awaited.limit)
                if self._withdrawn.pop(awaited.message, None):
                    self._give_up(awaited.name, download)
                    continue
                awaited.download = download
                awaited.is_lost = envelope.HasField("error")
                self._listed_at = -math.inf
                if has_several_pieces(tree):  # Flower keeps the pieces that the two replies share
                    self._free_unfinished(awaited.name)

    def _give_up(self, name: str, reply: Download) -> None:
        if reply.is_oversized() or not has_several_pieces(reply.tree):
            self._free(reply.tree.object_id)
        else:
            self._free_unfinished(name)
            self._unfinished[name] = reply.tree.object_id, self.now()

    def _free_unfinished(self, name: str) -> None:
        if name in self._unfinished:
            self._free(self._unfinished.pop(name)[0])

    def _free(self, message: str) -> None:
        """Delete a message's objects in the SuperLink, which also stops a transfer that is under way."""
        self._calls.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(node=_SERVER, run_id=self._run_id, message_object_id=message)
        )


@contextmanager
def flower_link(
    folder: ServerFolder, superlink: SuperLink, watch: Callable[[], None], display: Display
) -> Iterator[FlowerLink]:
    """Open a `Link` with every key registered. `watch` is called often, and raises if a process has died."""
    await_listener(superlink, superlink.address)
    endpoint = (superlink.address, folder.certificate())
    signing = SuperExecAuthHttpInterceptor(
        master_secret=superlink.secret.encode(), protected_methods=["/flwr.proto.Runtime/AcquireTask"]
    )
    try:
        with (
            open_client(ControlHttpClient, *endpoint) as control,
            open_client(RuntimeHttpClient, *endpoint, signing) as executor,
        ):
            registry = KeyRegistry(folder, control, display)
            registry.refresh()
            app, _ = build_fab_from_files({"pyproject.toml": EMPTY_APP})
            run_id = control.StartRun(StartRunRequest(fab=Fab(content=app))).run_id
            token = executor.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])).token
            with open_client(RuntimeHttpClient, *endpoint, RuntimeTokenHttpInterceptor(token)) as calls:
                calls.PullTaskInput(PullTaskInputRequest())
                with heartbeats(
                    lambda _: calls.SendTaskHeartbeat(SendTaskHeartbeatRequest()), SHORTEST_INTERVAL
                ):
                    yield FlowerLink(calls, run_id, registry, watch)
    except httpx.HTTPError as error:
        superlink.require_running()
        raise DrodError(
            f"Flower's SuperLink stopped answering ({type(error).__name__}), as it does after a long "
            "suspension. The same command goes on from the last whole round."
        ) from error


@contextmanager
def public_link(folder: ServerFolder, listener: Address, display: Display) -> Iterator[Link]:
    """The `Link` of a deployed server: the SuperLink on loopback, and Caddy on `listener`."""
    require_free_port(listener)
    processes: list[LoggedProcess] = []

    def watch() -> None:
        for process in processes:
            process.require_running()

    with (
        SuperLink(folder, free_address()) as superlink,
        flower_link(folder, superlink, watch, display) as link,
        # Last, so that no client finds the port open before its key is registered.
        start_proxy(superlink, listener) as proxy,
    ):
        processes += [superlink, proxy]
        await_listener(proxy, listener)
        where = listener if listener.host else f"port {listener.port} of every interface"
        display.note(f"Listening on {where}, for clients that call {folder.address()}.")
        yield link
