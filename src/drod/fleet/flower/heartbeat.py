"""Tells Flower that we are alive, however long the work takes. Failures show in the other calls.

Each heartbeat states an interval, and after twice that in silence the sender counts as gone. The interval is
also all that Flower passes on to the server, so half a second on top says that a transfer is making progress.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import httpx

SHORTEST_INTERVAL = 10
"""In seconds. Flower takes no less."""
POOR_LINK_INTERVAL = 90
"""Lets a link be down for three minutes, which is as long as Flower waits for an upload's next piece."""

_LONGEST_INTERVAL = 120
_INTERVAL_SHARE = 0.125
_SLOW_PIECE_SECONDS = 3
_SECONDS_POOR = 600
_TRANSFERRING = 0.5


def says_transferring(interval: float) -> bool:
    return interval % 1 == _TRANSFERRING


class Heartbeat:
    """Chooses each heartbeat's interval: longer while idle, to save traffic, and on a poor link."""

    def __init__(self, beat: Callable[[float], object], longest: int) -> None:
        self._beat = beat
        self._longest = longest
        self._wake = threading.Event()
        self._is_stopped = False
        self._active_at = self._heard_at = time.monotonic()
        self._poor_at = -math.inf
        self._in_transfer = False
        self._stated: float = SHORTEST_INTERVAL

    def is_heard(self) -> bool:
        """Whether Flower still counts us as connected."""
        return time.monotonic() - self._heard_at < 2 * self._stated

    def note_activity(self, in_transfer: bool) -> None:
        """Call when a transfer begins, moves or ends. `in_transfer` is whether a large one goes on."""
        self._active_at = time.monotonic()
        self._in_transfer = in_transfer
        self._wake_if_changed()

    def note_poor_link(self) -> None:
        """Call when a call has failed. A slow piece has the same effect."""
        self._poor_at = time.monotonic()
        self._wake_if_changed()

    def interval(self) -> float:
        """The seconds to state in the next heartbeat."""
        quiet = time.monotonic() - self._active_at
        if self._in_transfer and quiet > _SLOW_PIECE_SECONDS:
            self._poor_at = time.monotonic()
        least = POOR_LINK_INTERVAL if time.monotonic() - self._poor_at < _SECONDS_POOR else SHORTEST_INTERVAL
        whole = min(self._longest, max(least, int(_INTERVAL_SHARE * quiet)))
        return whole + _TRANSFERRING * (self._in_transfer and quiet < 2 * POOR_LINK_INTERVAL)

    def repeat(self) -> None:
        """Send heartbeats until `stop` is called."""
        seconds = SHORTEST_INTERVAL / 2
        while True:
            self._wake.wait(seconds)
            self._wake.clear()
            if self._is_stopped:
                return
            interval = self.interval()
            seconds = SHORTEST_INTERVAL / 2
            with suppress(httpx.HTTPError, RuntimeError):  # the latter from a client that was just closed
                self._beat(interval)
                self._heard_at = time.monotonic()
                self._stated = interval
                seconds = interval if interval >= _LONGEST_INTERVAL else interval / 2
                if says_transferring(interval):
                    seconds = min(seconds, SHORTEST_INTERVAL)

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()

    def _wake_if_changed(self) -> None:
        if self.interval() != self._stated:
            self._wake.set()


@contextmanager
def heartbeats(beat: Callable[[float], object], longest: int = _LONGEST_INTERVAL) -> Iterator[Heartbeat]:
    """Call `beat` on another thread, with the interval to state, which is `longest` seconds at most."""
    heartbeat = Heartbeat(beat, longest)
    threading.Thread(target=heartbeat.repeat, name="drod-heartbeat", daemon=True).start()
    try:
        yield heartbeat
    finally:
        heartbeat.stop()
