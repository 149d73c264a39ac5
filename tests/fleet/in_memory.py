"""A whole fleet with a list in place of Flower, and a clock that moves only when the server waits."""

from contextlib import ExitStack, nullcontext

import tiny
from fleet.sites import IN_CLEAR, SETTINGS

from drod import fleet
from drod.exchange.messages import RoundRequest
from drod.fleet.client_app.start import single_run_app
from drod.fleet.folders.reading import ClientFolder, ServerFolder
from drod.fleet.server_app.settings import server_settings
from drod.fleet.server_app.single_run import run_server
from drod.fleet.server_app.waiting import WaitPolicy
from drod.fleet.wire import unpack

LONGEST_RUN = 5000


class StillWaiting(Exception):
    pass


class MemoryFleet:
    longest_run = LONGEST_RUN

    def __init__(self, folder, data, overrides=None, preset="demo"):
        """`data` has a source for each client that is switched on."""
        self.root, self.out = folder, folder / "run"
        given = (SETTINGS if preset == "demo" else IN_CLEAR) | (overrides or {})
        self.folders = fleet.init(folder / "fleet", preset, overrides=given)
        self.server = ServerFolder.find(folder / "fleet")
        self.clients, self.notes, self.traffic = {}, {}, []
        self.tamper = lambda name, request, reply: reply
        """Sees each reply, and returns what the server gets."""
        self.slow = lambda name, message: 0
        self.slow_links = set()
        """The clients whose slowness is that of a transfer which makes progress."""
        self.on_pause = lambda: None
        self._stacks = {}
        self._time, self._connections, self._replies = 0.0, {}, {}
        for name, source in data.items():
            self.switch_on(name, source)

    def switch_on(self, name, source, overrides=None):
        folder, self.notes[name] = ClientFolder.find(self.folders[name]), tiny.Notes()
        settings = folder.settings({"data.source": source} | (overrides or {}))
        self._stop(name)
        app = single_run_app(folder.path, settings, self.notes[name])
        self.clients[name] = self._stacks[name].enter_context(app)
        self._connections[name] = self._connections.get(name, 0) + 1
        self._replies.pop(name, None)

    def switch_off(self, name):
        del self.clients[name]
        self._stop(name)
        self._replies.pop(name, None)

    def run(self, *, out=None, data=None, extend=None, overrides=None, stop_after=None, margin=2, **policy):
        out, self.said = out or self.out, tiny.Notes(stop_after)
        self._replies.clear()
        settings = server_settings(self.server, out, data and str(data), extend, overrides or {})
        return run_server(settings, out, WaitPolicy(**policy), lambda: nullcontext(self), self.said, margin)

    def once(self, stage, act, site=None):
        """Call `act(name)` at the first reply to a message of that `stage`, before the server has it."""
        send = self.send

        def sending(name, packet, limit):
            send(name, packet, limit)
            if site in (None, name) and isinstance(unpack(packet).message, stage):
                self.send = send
                act(name)

        self.send = sending

    def authorised(self):
        return self.server.fleet_file().clients.keys()

    def online(self):
        return {
            name: str(self._connections[name])
            for name, client in self.clients.items()
            if not client.is_done or name in self._replies
        }

    def send(self, name, packet, reply_limit):
        request, reply = unpack(packet), self.clients[name].answer(packet)
        self.traffic.append((name, request, unpack(reply)))
        assert len(reply.header) + len(reply.body) <= reply_limit
        self._replies[name] = (
            self._time + self.slow(name, request.message),
            self.tamper(name, request, reply),
        )

    def receive(self):
        # Backwards, because the order of arrival must not matter.
        for name, (due, reply) in sorted(self._replies.items(), key=lambda item: item[0], reverse=True):
            if due <= self._time:
                del self._replies[name]
                yield name, reply

    def transferring(self):
        return [name for name in self._replies if name in self.slow_links]

    def withdraw(self, name):
        self._replies.pop(name, None)

    def pause(self, idle_seconds):
        self._time += max(1, idle_seconds / 4)
        if self._time > self.longest_run:
            raise StillWaiting
        self.on_pause()

    def now(self):
        return self._time

    def close(self):
        for stack in self._stacks.values():
            stack.close()

    def _stop(self, name):
        if name in self._stacks:
            self._stacks[name].close()
        self._stacks[name] = ExitStack()


def is_training(message, elapsed):
    return isinstance(message, RoundRequest) and (message.kind, message.clock.elapsed) == ("train", elapsed)
