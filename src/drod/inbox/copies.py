"""The copies of a client's record that the server keeps and cannot read, for when the client is restored."""

import base64
import hashlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

_LENGTH_BYTES = 4
_SMALLEST = 4096


class Lockbox:
    """Equal contents give equal copies, so a copy tells the client whether the server's is up to date."""

    def __init__(self, secret: str) -> None:
        self._cipher = AESSIV(hashlib.sha512(b"drod record" + secret.encode()).digest())

    def seal(self, content: bytes, name: str) -> str:
        """Padded to a power of two, since the size would count the photos."""
        framed = len(content).to_bytes(_LENGTH_BYTES, "little") + content
        padded = framed.ljust(max(_SMALLEST, 2 ** len(framed).bit_length()), b"\0")
        return base64.b64encode(self._cipher.encrypt(padded, [name.encode()])).decode()

    def open(self, sealed: str, name: str) -> bytes | None:
        """None if it is damaged, or was sealed under another secret or `name`."""
        try:
            padded = self._cipher.decrypt(base64.b64decode(sealed), [name.encode()])
        except (InvalidTag, ValueError):
            return None
        return padded[_LENGTH_BYTES:][: int.from_bytes(padded[:_LENGTH_BYTES], "little")]
