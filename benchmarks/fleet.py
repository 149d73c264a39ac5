"""What a real fleet's transport costs for each tier of the paper's network: `python -m benchmarks.fleet`.

One client, in a process of its own, sends back what it gets, over TLS and through the proxy.
Nothing is trained.
"""

import multiprocessing
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from drod import Display, fleet, load_settings
from drod.cli.terminal import print_table
from drod.exchange.payload import to_arrays
from drod.fleet.flower.client_end import FlowerNode
from drod.fleet.flower.server_end import public_link
from drod.fleet.folders.address import free_address
from drod.fleet.folders.reading import ClientFolder, ServerFolder
from drod.fleet.link import Link
from drod.fleet.wire import Arrays, Packet, Result, pack, unpack
from drod.methods.experiment import assemble
from drod.nn.model import GlobalModel
from drod.nn.tensors import prefixed

CLASSES, ROUNDS = 100, 7


class Echo:
    is_done = False

    def has_news(self) -> bool:
        return False

    def answer(self, packet: Packet) -> Packet:
        unpacked = unpack(packet)
        return pack(
            unpacked.request_id, Result(), {name: array + 1 for name, array in unpacked.arrays.items()}
        )


def echo(folder: Path) -> None:
    FlowerNode(ClientFolder(folder), Display()).serve(Echo())


def exchange(link: Link, arrays: Arrays) -> Arrays:
    packet = pack("", Result(), arrays)
    link.send("echo", packet, reply_limit=2 * len(packet.body))
    sent = link.now()
    while not (replies := list(link.receive())):
        link.pause(link.now() - sent)
        link.online()
    ((_, reply),) = replies
    assert isinstance(reply, Packet)
    return unpack(reply).arrays


def counters(client: psutil.Process) -> tuple[float, float, float, float]:
    """The clock, the processor time of the server's processes and of the client's, and the proxy's bytes."""
    server = [psutil.Process(), *(one for one in psutil.Process().children(recursive=True) if one != client)]
    traffic = next(one for one in server if one.name() == "caddy").io_counters()
    return (
        time.perf_counter(),
        sum(sum(one.cpu_times()[:2]) for one in server),
        sum(client.cpu_times()[:2]),
        (traffic.read_chars + traffic.write_chars) / 2,  # it reads and writes each byte once
    )


def measure(link: Link, client: psutil.Process, arrays: Arrays) -> list[str]:
    samples = []
    for _ in range(ROUNDS):
        before = counters(client)
        arrays = exchange(link, arrays)
        samples.append([end - start for start, end in zip(before, counters(client), strict=True)])
    *seconds, wire = (median(column) for column in zip(*samples, strict=True))
    return [
        f"{2 * sum(array.nbytes for array in arrays.values()):,}",
        f"{wire:,.0f}",
        *(f"{value:.2f}" for value in seconds),
    ]


def main() -> None:
    ladder = assemble(load_settings("paper")).ladder(CLASSES)
    model, rows = GlobalModel.initial(ladder, ladder.layouts[0].initial_weights(seed=0)), []
    with tempfile.TemporaryDirectory() as scratch:
        root, address = Path(scratch, "fleet"), free_address()
        folders = fleet.init(
            root,
            "paper",
            address=str(address),
            clients={"echo": 0},
            overrides={"privacy.secure_aggregation": False},
        )
        with public_link(ServerFolder.find(root), address, Display()) as link:
            client = multiprocessing.get_context("spawn").Process(
                target=echo, args=[folders["echo"]], daemon=True
            )
            client.start()
            while not link.online():
                link.pause(1)
            for index, tier in enumerate(model.tiers):
                tensors = prefixed("weights", tier.selection.extract(model.weights))
                for smaller in range(index, len(model.tiers)):
                    tensors |= prefixed(f"statistics/{smaller}", model.tiers[smaller].statistics)
                rows.append([str(index), *measure(link, psutil.Process(client.pid), to_arrays(tensors))])
            client.kill()
    print_table(
        ["Tier", "Tensor bytes", "Bytes on the wire", "Seconds", "Server CPU s", "Client CPU s"], rows
    )


if __name__ == "__main__":
    main()
