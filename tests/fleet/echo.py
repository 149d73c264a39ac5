"""A client that sends back each body reversed, in a module that a new process imports quickly."""

import time

from drod import Display
from drod.fleet.flower.client_end import FlowerNode
from drod.fleet.folders.reading import ClientFolder


def echo(folder):
    class Echo:
        is_done = False

        def has_news(self):
            return False

        def answer(self, packet):
            if packet.header == "slowly":
                (folder / "working").touch()
                while (folder / "working").exists():
                    time.sleep(0.1)
            return packet._replace(body=packet.body[::-1])

    FlowerNode(ClientFolder(folder), Display()).serve(Echo())
