"""`drod`, which kills itself in a secure sum: at the message `$DIE_AT`, once it has done its part of it."""

import os
import signal

from drod.cli import main
from drod.fleet import wire
from drod.fleet.client_app.app import ClientApp
from drod.fleet.server_app.dispatcher import Dispatcher


def die_at(messages):
    if any(type(message).__name__ == os.environ["DIE_AT"] for message in messages):
        os.kill(os.getpid(), signal.SIGKILL)


def answer(self, packet, answer=ClientApp.answer):
    reply = answer(self, packet)
    die_at([wire.unpack(packet).message])
    return reply


def ask(self, label, outgoing, check, ask=Dispatcher.ask):
    replies = list(ask(self, label, outgoing, check))
    die_at(request.message for request in outgoing.values())
    yield from replies


if __name__ == "__main__":
    ClientApp.answer = answer
    Dispatcher.ask = ask
    main()
