"""A whole fleet with a list in place of Flower, and a clock that moves only when the server waits."""

from contextlib import nullcontext

import tiny
from fleet.sites import SETTINGS

from drod import fleet
from drod.fleet.coordinator.patience import Patience
from drod.fleet.coordinator.run import FleetRun
from drod.fleet.coordinator.settings import server_settings
from drod.fleet.device.device import Device
from drod.fleet.device.holdings import OwnImages
from drod.fleet.folders.reading import ClientFolder, ServerFolder
from drod.fleet.wire import Work, unpack
from drod.methods.experiment import assemble
from drod.nn.engine import Workers, choose_runtime

LONGEST_RUN = 5000


class StillWaiting(Exception):
    pass


class MemoryFleet:
    def __init__(self, folder, data, overrides=None):
        """`data` has a source for each client that is switched on."""
        self.root, self.out = folder, folder / "run"
        self.folders = fleet.init(folder / "fleet", "demo", overrides=SETTINGS | (overrides or {}))
        self.server = ServerFolder.find(folder / "fleet")
        self.devices, self.notes, self.traffic = {}, {}, []
        self.meddle = lambda name, request, reply: reply
        """Sees each reply, and returns what the server gets."""
        self.slow = lambda name, letter: 0
        self.on_pause = lambda: None
        self._time, self._connections, self._replies = 0.0, {}, {}
        for name, source in data.items():
            self.switch_on(name, source)

    def switch_on(self, name, source, overrides=None):
        folder, self.notes[name] = ClientFolder.find(self.folders[name]), tiny.Notes()
        settings = folder.settings({"data.source": source} | (overrides or {}))
        runtime, holdings = choose_runtime(settings), OwnImages(settings.data, self.notes[name])
        self.devices[name] = Device(
            folder.path, assemble(settings), holdings, runtime, Workers(runtime), self.notes[name]
        )
        self._connections[name] = self._connections.get(name, 0) + 1
        self._replies.pop(name, None)

    def switch_off(self, name):
        del self.devices[name]
        self._replies.pop(name, None)

    def run(self, *, out=None, data=None, extend=None, overrides=None, stop_after=None, **patience):
        out, self.said = out or self.out, tiny.Notes(stop_after)
        self._replies.clear()
        settings = server_settings(self.server, out, data and str(data), extend, overrides or {})
        return FleetRun(settings, out, Patience(**patience), lambda: nullcontext(self), self.said).run()

    def keyed(self):
        return self.server.listing().clients.keys()

    def online(self):
        return {
            name: str(self._connections[name])
            for name, device in self.devices.items()
            if not device.is_done or name in self._replies
        }

    def send(self, name, parcel, reply_limit):
        request, reply = unpack(parcel), self.devices[name].answer(parcel)
        self.traffic.append((name, request, unpack(reply)))
        assert len(reply.header) + len(reply.body) <= reply_limit
        self._replies[name] = (
            self._time + self.slow(name, request.letter),
            self.meddle(name, request, reply),
        )

    def receive(self):
        # Backwards, because the order of arrival must not matter.
        for name, (due, reply) in sorted(self._replies.items(), key=lambda item: item[0], reverse=True):
            if due <= self._time:
                del self._replies[name]
                yield name, reply

    def withdraw(self, name):
        self._replies.pop(name, None)

    def pause(self, idle_seconds):
        self._time += max(1, idle_seconds / 4)
        if self._time > LONGEST_RUN:
            raise StillWaiting
        self.on_pause()

    def now(self):
        return self._time


def is_training(letter, elapsed):
    return isinstance(letter, Work) and (letter.kind, letter.clock.elapsed) == ("train", elapsed)
