"""A poor link on loopback: a TCP relay that throttles, drops its connections, and counts what passes."""

import socket
import struct
import threading
import time
from contextlib import suppress

from drod.fleet.folders.address import LOOPBACK, Address

_CHUNK = 4096
_TCP_IP_HEADER = 52


class Relay:
    def __init__(self, target: Address, bits_per_second: float = float("inf")) -> None:
        """The rate holds in each direction, for all connections together."""
        self._target, self._listener = target, socket.create_server((LOOPBACK, 0))
        self.address, self.bits_per_second = (
            Address(LOOPBACK, self._listener.getsockname()[1]),
            bits_per_second,
        )
        self.bytes, self.drops = {"up": 0, "down": 0}, 0
        self._turns = {"up": threading.Lock(), "down": threading.Lock()}
        self._open: dict[socket.socket, socket.socket] = {}
        self._down_until, self._closed_segments = 0.0, 0
        threading.Thread(target=self._accept, daemon=True).start()

    def drop(self, seconds: float) -> None:
        """Cut every connection, and each new one for so long."""
        self._down_until, self.drops = time.monotonic() + seconds, self.drops + 1
        for near in list(self._open):
            self._cut(near)

    def header_bytes(self) -> int:
        """Those of TCP and IP, from Linux's count of segments."""
        return _TCP_IP_HEADER * (self._closed_segments + sum(map(_segments, list(self._open.values()))))

    def close(self) -> None:
        self.drop(float("inf"))
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    if time.monotonic() < self._down_until:
                        raise ConnectionError
                    self._open[near] = far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                for way, source, sink in (("up", near, far), ("down", far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=(way, source, sink, near), daemon=True).start()

    def _copy(self, way: str, source: socket.socket, sink: socket.socket, near: socket.socket) -> None:
        with suppress(OSError):
            while chunk := source.recv(_CHUNK):
                with self._turns[way]:
                    time.sleep(8 * len(chunk) / self.bits_per_second)
                    self.bytes[way] += len(chunk)
                sink.sendall(chunk)
        self._cut(near)

    def _cut(self, near: socket.socket) -> None:
        if far := self._open.pop(near, None):
            self._closed_segments += _segments(far)
            for end in (near, far):
                with suppress(OSError), end:
                    end.shutdown(socket.SHUT_RDWR)


def _segments(connection: socket.socket) -> int:
    return sum(struct.unpack_from("II", connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 144), 136))
