"""Transfers through Flower and the proxy, over a relay on loopback that throttles and drops."""

import multiprocessing
import time
from contextlib import closing

import numpy as np
import pytest
import tiny
from fleet.commands import GIVE_UP_SECONDS
from fleet.echo import echo
from fleet.sites import IN_CLEAR
from flwr.proto.message_pb2 import PullObjectRequest
from flwr.proto.node_pb2 import Node

from benchmarks.relay import Relay
from drod import fleet
from drod.fleet.flower.messages import PIECE_BYTES
from drod.fleet.flower.server_end import public_link
from drod.fleet.folders.address import free_address
from drod.fleet.folders.reading import ServerFolder
from drod.fleet.wire import Packet

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("caddy")]

SIZE = 16 * PIECE_BYTES


class Pair:
    """A server's link, and a client that sends back each body reversed."""

    def __init__(self, link, relay, folder):
        self.link, self.relay, self.folder, self._connection = link, relay, folder, None
        self.start_client()

    def start_client(self):
        self.client = multiprocessing.get_context("spawn").Process(target=echo, args=[self.folder])
        self.client.start()

    def kill_client(self):
        self.client.kill()
        self.client.join()

    def exchange(self, body, meanwhile=lambda: None):
        """As the server does it, asking again on each new connection. Returns how often it asked."""
        asked, end = 0, time.monotonic() + GIVE_UP_SECONDS
        while time.monotonic() < end:
            connection = self.link.online().get("far")
            if connection != self._connection or not asked:
                self.link.withdraw("far")
                if connection:
                    self.link.send("far", Packet(f"attempt {asked}", body), 2 * len(body) + 2**20)
                    asked += 1
            self._connection = connection
            for _, reply in self.link.receive():
                if reply:
                    assert reply.body == body[::-1]
                    return asked
            meanwhile()
            time.sleep(0.1)
        raise TimeoutError


@pytest.fixture
def pair(tmp_path):
    listener = free_address()
    with closing(Relay(listener)) as relay:
        folders = fleet.init(
            tmp_path / "fleet", "demo", address=str(relay.address), clients={"far": 0}, overrides=IN_CLEAR
        )
        with public_link(ServerFolder.find(tmp_path / "fleet"), listener, tiny.Notes()) as link:
            pair = Pair(link, relay, folders["far"])
            yield pair
            pair.kill_client()


def noise(size):
    return np.random.default_rng(0).bytes(size)


def at_each_share(relay, shares, action):
    """Calls `action` once as each direction passes each share of `SIZE`."""
    due = [(way, share * SIZE) for way in ("down", "up") for share in shares]

    def check():
        if due and relay.bytes[due[0][0]] > due[0][1]:
            due.pop(0)
            action()

    return check, due


def test_at_128_kbit_a_dropped_link_costs_a_piece_and_the_server_sees_progress(pair):
    pair.relay.bits_per_second, seen = 128_000, set()
    drop, due = at_each_share(pair.relay, [1.5 / 16], lambda: pair.relay.drop(25))

    def meanwhile():
        drop()
        if "far" in pair.link.transferring():
            seen.add("up" if pair.relay.bytes["up"] > PIECE_BYTES else "down")

    assert pair.exchange(noise(3 * PIECE_BYTES), meanwhile) == 1
    assert (due, seen) == ([], {"down", "up"})
    assert max(pair.relay.bytes.values()) < 4.5 * PIECE_BYTES


def test_a_client_that_is_killed_resumes_its_download_and_its_upload(pair):
    def restart():
        pair.kill_client()
        pair.start_client()

    pair.relay.bits_per_second = 800_000
    check, due = at_each_share(pair.relay, [0.6], restart)
    assert pair.exchange(noise(SIZE), check) == 3
    assert not due
    assert max(pair.relay.bytes.values()) < 1.35 * SIZE


def test_a_reply_is_read_only_once_the_server_knows_that_its_client_has_restarted(pair, monkeypatch):
    pair.exchange(b"first")
    link, before = pair.link, pair.link.online()["far"]
    monkeypatch.setattr("drod.fleet.flower.server_end._SECONDS_BETWEEN_LISTS", GIVE_UP_SECONDS)
    pair.kill_client()
    link.send("far", Packet("for the old connection", b""), SIZE)
    pair.start_client()
    end = time.monotonic() + GIVE_UP_SECONDS
    while time.monotonic() < end and link.online().get("far") == before:
        assert not list(link.receive())
        time.sleep(0.1)
    assert time.monotonic() < end


def test_late_replies_do_not_stay_in_the_superlink(pair):
    pair.exchange(b"first")
    link, trees, pull = pair.link, [], pair.link._calls.PullMessages

    def noting(request):
        trees.extend((pulled := pull(request)).message_object_trees)
        return pulled

    link._calls.PullMessages = noting
    for late in range(1, 4):
        link.send("far", Packet("slowly", noise(late * 2 * PIECE_BYTES)), SIZE)
        while not (pair.folder / "working").exists():
            time.sleep(0.1)
        link.withdraw("far")
        (pair.folder / "working").unlink()
        end = time.monotonic() + 60
        while len(trees) < late and time.monotonic() < end:
            assert not list(link.receive())
            time.sleep(0.1)

    def is_stored(tree):
        request = PullObjectRequest(node=Node(node_id=1), run_id=link._run_id, object_id=tree.object_id)
        return link._calls.PullObject(request).object_found

    # The last is kept for the client's next attempt, and goes with that.
    assert list(map(is_stored, trees)) == [False, False, True]
    pair.exchange(noise(SIZE))
    assert not any(map(is_stored, trees))
