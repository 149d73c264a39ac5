"""How a round's time and memory follow the buffer, the data and the clients. One thing changes at a time."""

from functools import partial

from benchmarks.federation import drod_rounds
from benchmarks.race import race
from drod import Settings, load_settings
from drod.cli.terminal import print_table


def measure(settings: Settings, repeats: int) -> None:
    # A small network, since a large one would hide a cost that grows.
    small = {"model.width": 32, "data.image_size": 16, "method.scheme": "in_turn", "train.rounds": 1000}
    base = load_settings(settings, small)
    contenders = {
        "10 clients, 192 images each": partial(drod_rounds, base, 192),
        "20 times the buffer": partial(drod_rounds, load_settings(base, {"continual.buffer": 128_000}), 192),
        "10 times the images": partial(drod_rounds, base, 1920),
        "1,000 clients, 2 images each": partial(
            drod_rounds, load_settings(base, {"fleet.clients": [300, 300, 400]}), 2
        ),
    }
    times = race(contenders, repeats)
    first = next(iter(times.values()))
    rows = [
        [name, f"{time.lap:.2f}", first.against(time), f"{time.peak_bytes / 1e9:.2f}"]
        for name, time in times.items()
    ]
    [(name, long)] = race(
        {"The first, for 10 times the rounds": partial(drod_rounds, base, 192)}, 10 * repeats
    ).items()
    rows.append([name, f"{long.lap:.2f}", "", f"{long.peak_bytes / 1e9:.2f}"])
    print_table(["Round", "Seconds", "Times the first", "Peak GB"], rows)
