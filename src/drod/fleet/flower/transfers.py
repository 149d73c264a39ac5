"""A client's download of one request and upload of its reply, piece by piece, over a link that may drop.

A call that fails is repeated. After a longer gap the client connects anew and the server repeats its request.
Pieces are named by their content, so those that had arrived are not sent again in either direction.
"""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import httpx
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import get_object_id
from flwr.supernode.fleet_http_client import FleetHttpClient
from tenacity import Retrying, retry_if_exception_type, stop_after_delay

from drod.fleet.flower.heartbeat import POOR_LINK_INTERVAL, Heartbeat
from drod.fleet.flower.http import pause, pause_seconds
from drod.fleet.flower.messages import CutShort, Download, Upload, has_several_pieces
from drod.fleet.wire import Packet

Outcome = TypeVar("Outcome")

_LARGEST_PACKET = 8 * 2**30
_LONGEST_PAUSE = 5.0
# More pieces travel at once while they take under a second, which hides the round trips of a fast link.
_FAST_SECONDS = 1.0
_MOST_AT_ONCE = 8
_SECONDS_BEFORE_SAVING = 3.0


class Transfers:
    def __init__(self, calls: FleetHttpClient, node: Node, run_id: int, heartbeat: Heartbeat) -> None:
        self._calls = calls
        self._node = node
        self._run_id = run_id
        self._heartbeat = heartbeat
        self.retry_seconds: float = 2 * POOR_LINK_INTERVAL

    def download(self, tree: ObjectTree, incoming: Path) -> Packet:
        """Fetch a request. A slow download keeps its pieces in `incoming`, where the next one looks first."""
        download = Download(tree, self._calls.PullObject, self._node, self._run_id, _LARGEST_PACKET)
        start = time.monotonic()
        is_large = has_several_pieces(tree)
        if is_large:
            download.contents |= _stored_pieces(incoming, download.missing())
        unsaved: list[str] = []

        def save(names: list[str]) -> None:
            unsaved.extend(names)
            if is_large and time.monotonic() - start > _SECONDS_BEFORE_SAVING:
                with suppress(OSError):  # a full disk only means that more is fetched again
                    incoming.mkdir(exist_ok=True)
                    while unsaved:
                        name = unsaved.pop()
                        (incoming / name).write_bytes(download.contents[name])

        self._move(download.missing(), download.fetch, is_large, after_step=save)
        packet = download.advance()
        assert packet is not None
        if is_large:  # this frees its memory sooner than the reply would
            confirmation = ConfirmMessageReceivedRequest(
                node=self._node, run_id=self._run_id, message_object_id=tree.object_id
            )
            self._retrying(lambda: self._calls.ConfirmMessageReceived(confirmation))
        return packet

    def upload(self, upload: Upload) -> None:
        announcement = PushMessagesRequest(
            node=self._node, messages_list=[upload.envelope], message_object_trees=[upload.tree]
        )
        pushed = self._retrying(lambda: self._calls.PushMessages(announcement))
        if not pushed.objects_to_push:
            raise CutShort("is no longer awaited")
        tried: set[str] = set()

        def push(name: str) -> bool:
            # Flower refuses a piece that it has, as it may if only the answer to an earlier try was lost.
            is_repeated = name in tried
            tried.add(name)
            stored = self._calls.PushObject(upload.request(name, self._node, pushed.session_id)).stored
            if not (stored or is_repeated):
                raise CutShort("was cut short")
            return True

        self._move(upload.in_order(pushed.objects_to_push), push, has_several_pieces(upload.tree))

    def _move(
        self,
        names: list[str],
        move: Callable[[str], bool],
        is_large: bool,
        after_step: Callable[[list[str]], None] = lambda names: None,
    ) -> None:
        """Call `move` on each of `names` until it returns true."""
        left = dict.fromkeys(names)
        at_once = 1
        moved_at = time.monotonic()

        def attempt(name: str) -> None:
            if move(name):
                del left[name]

        def step() -> None:
            """Move the next `at_once` pieces. If that fails, the next try moves one."""
            nonlocal at_once
            # A single call stays on this thread, where Ctrl-C reaches it.
            if at_once == 1:
                attempt(next(iter(left)))
                return
            calls = [threads.submit(attempt, name) for name in list(left)[:at_once]]
            at_once = 1
            for call in wait(calls).done:
                call.result()

        self._heartbeat.note_activity(is_large)
        with ThreadPoolExecutor(_MOST_AT_ONCE) as threads:
            while left:
                batch = list(left)[:at_once]
                start = time.monotonic()
                self._retrying(step)
                is_fast = time.monotonic() - start < _FAST_SECONDS
                done = len(names) - len(left)
                # The first objects may be tiny, and then say nothing of the link.
                at_once = max(1, min(2 * len(batch), done // 2, _MOST_AT_ONCE)) if is_fast else 1
                if moved := [name for name in batch if name not in left]:
                    moved_at = time.monotonic()
                    self._heartbeat.note_activity(is_large)
                    after_step(moved)
                else:
                    pause(time.monotonic() - moved_at, _LONGEST_PAUSE)
        self._heartbeat.note_activity(in_transfer=False)

    def _retrying(self, call: Callable[[], Outcome]) -> Outcome:
        """Repeat `call` while the link is down, for `retry_seconds` at most."""
        retrying = Retrying(
            retry=retry_if_exception_type(httpx.TransportError),
            stop=stop_after_delay(self.retry_seconds),
            wait=lambda state: pause_seconds((state.seconds_since_start or 0) + 2, _LONGEST_PAUSE),
            before_sleep=lambda _: self._heartbeat.note_poor_link(),
            reraise=True,
        )
        return retrying(call)


def _stored_pieces(folder: Path, wanted: Iterable[str]) -> dict[str, bytes]:
    """Read the `wanted` pieces that `folder` has whole, and delete the rest, which are of past requests."""
    names = set(wanted)
    found = {}
    for path in folder.glob("*"):
        if path.name in names and get_object_id(content := path.read_bytes()) == path.name:
            found[path.name] = content
        else:
            path.unlink()
    return found
