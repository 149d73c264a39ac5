"""The protocol's primitives, each from a library. Keys, secrets and shares are hexadecimal text.

A secret has 128 bits, which is the strength of X25519 and what pycryptodome's Shamir scheme shares at once.
"""

import json
import secrets
from collections.abc import Mapping, Sequence

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from drod.privacy.fixed_point import Arrays

SECRET_DIGITS = 32

_ZEROS = memoryview(bytes(2**17))  # a mask is made in pieces that stay in the cache


def new_secret() -> str:
    return secrets.token_hex(SECRET_DIGITS // 2)


def derive_key(secret: str, *purpose: str) -> bytes:
    """32 bytes, by HKDF-SHA256, that are independent for each `purpose`."""
    info = json.dumps(["drod secure sum 1", *purpose]).encode()
    return HKDF(SHA256(), 32, salt=None, info=info).derive(bytes.fromhex(secret))


class KeyPair:
    """An X25519 key that can be rebuilt from its `secret`."""

    def __init__(self, secret: str) -> None:
        self.secret = secret
        self._private = X25519PrivateKey.from_private_bytes(derive_key(secret, "key pair"))
        self.public = self._private.public_key().public_bytes_raw().hex()

    def agree(self, public: str) -> str:
        """The secret that it has in common with the owner of `public`."""
        return self._private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public))).hex()


def encrypt(key: bytes, text: str) -> str:
    """The nonce is fixed, so a key must encrypt one message only."""
    return ChaCha20Poly1305(key).encrypt(bytes(12), bytes.fromhex(text), None).hex()


def decrypt(key: bytes, text: str) -> str:
    return ChaCha20Poly1305(key).decrypt(bytes(12), bytes.fromhex(text), None).hex()


def split(secret: str, threshold: int, holders: Sequence[str]) -> dict[str, str]:
    """A share for each of `holders`. Any `threshold` of them give the secret, and fewer say nothing of it."""
    shares = Shamir.split(threshold, len(holders), bytes.fromhex(secret), ssss=False)
    return {holder: share.hex() for holder, (_, share) in zip(holders, shares, strict=True)}


def combine(shares: Mapping[str, str], holders: Sequence[str]) -> str:
    """The secret, from just the threshold of `shares`. `holders` are as they were for `split`."""
    points = [(holders.index(holder) + 1, bytes.fromhex(share)) for holder, share in shares.items()]
    return Shamir.combine(points, ssss=False).hex()


def apply_mask(arrays: Arrays, key: bytes, sign: int) -> None:
    """Add or subtract ChaCha20's stream, in place. The arrays are unsigned and contiguous, and wrap."""
    stream = Cipher(ChaCha20(key, bytes(16)), mode=None).encryptor()
    operation = np.add if sign > 0 else np.subtract
    piece = bytearray(len(_ZEROS))
    for name in sorted(arrays):
        flat = arrays[name].reshape(-1)
        size = len(piece) // flat.itemsize
        for start in range(0, len(flat), size):
            part = flat[start : start + size]
            stream.update_into(_ZEROS[: part.nbytes], piece)
            operation(part, np.frombuffer(piece, flat.dtype, len(part)), out=part)
