"""`drod`, which kills itself in the secure sum of photos, after its part of the message `$DIE_AT`."""

import os
import signal

from drod.cli import main
from drod.fleet import wire
from drod.fleet.client_app.app import ClientApp
from drod.fleet.server_app.dispatcher import Dispatcher


def die_at(messages):
    if any(type(one).__name__ == os.environ["DIE_AT"] and "-counts" not in one.sum for one in messages):
        os.kill(os.getpid(), signal.SIGKILL)


def answer(self, packet, answer=ClientApp.answer):
    reply = answer(self, packet)
    die_at([wire.unpack(packet).message])
    return reply


def ask(self, label, outgoing, check, needed=(), ask=Dispatcher.ask):
    replies = list(ask(self, label, outgoing, check, needed))
    die_at(request.message for request in outgoing.values())
    yield from replies


if __name__ == "__main__":
    ClientApp.answer = answer
    Dispatcher.ask = ask
    main()
