"""A real server and client behind a `Relay`: `python -m benchmarks.poor_link idle`, or `slow PHOTOS`.

`idle` counts a waiting client's bytes. `slow` runs the middle tier of the `frozen` preset at 128 kbit/s, from
its first download of encoders on, over a link that drops. Each takes half an hour or more, mostly in waiting.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle
from pathlib import Path

from benchmarks.relay import Relay
from drod import fleet
from drod.fleet.folders.address import free_address

SECONDS_TO_SETTLE, SECONDS_COUNTED = 1080, 720
SECONDS_UP, SECONDS_DOWN = 180, (5, 30, 5, 200, *[5, 5, 30] * 9)


@contextmanager
def behind_relay(
    data: str, rate: float, *init: str, **clients: int
) -> Iterator[tuple[Relay, subprocess.Popen]]:
    """Starts a server that waits for all `clients`, and the one of them named `far`, which it yields."""
    with ExitStack() as stack:
        root, listener = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_address()
        relay = stack.enter_context(closing(Relay(listener, rate)))
        folders = fleet.init(
            root / "fleet",
            *init,
            data=data,
            address=str(relay.address),
            clients=clients,
            overrides={"privacy.secure_aggregation": False},
        )
        for command in (
            ["server", root / "fleet", "--listen", str(listener), "--quorum", "1", "--deadline", "86400"],
            ["client", folders["far"], "--data", data],
        ):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-m", "drod", "fleet", *command]))
            stack.callback(process.terminate)
        yield relay, process


def idle() -> None:
    with behind_relay("digits", float("inf"), "demo", far=2, absent=0) as (relay, _):
        counts = []
        for seconds in (SECONDS_TO_SETTLE, SECONDS_COUNTED):
            time.sleep(seconds)
            counts.append((sum(relay.bytes.values()), relay.header_bytes()))
    tls, headers = (
        (after - before) * 86_400 / SECONDS_COUNTED / 1e6 for before, after in zip(*counts, strict=True)
    )
    print(f"Idle: {tls + headers:.2f} MB a day, of which {headers:.2f} are the headers of TCP and IP.")
    print(f"Joining and the first {SECONDS_TO_SETTLE} s took {sum(counts[0]) / 1e6:.2f} MB.")


def slow(photos: str) -> None:
    start, gaps = time.monotonic(), cycle(SECONDS_DOWN)
    with behind_relay(photos, 128_000, "frozen", far=1) as (relay, client):
        up, down = SECONDS_UP, 0
        while True:
            try:
                status = client.wait(up)
                break
            except subprocess.TimeoutExpired:
                relay.drop(gap := next(gaps))
                up, down = gap + SECONDS_UP, down + gap
                print(f"{time.monotonic() - start:.0f} s: {relay.bytes}, and down for {gap} s.", flush=True)
        print(f"Status {status} after {time.monotonic() - start:.0f} s and {relay.bytes} bytes.")
        print(f"The link dropped {relay.drops} times, for {down} s in all.")


if __name__ == "__main__":
    {"idle": idle, "slow": slow}[sys.argv[1]](*sys.argv[2:])
