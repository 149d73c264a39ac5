"""Secure aggregation for an honest-but-curious server: Bonawitz et al. (CCS 2017), Figure 4.

| The paper's round | A client | The server | Those who are left |
|---|---|---|---|
| 0, AdvertiseKeys | `Member.keys` | `Group` | U1, `Group.keys` |
| 1, ShareKeys | `Member.share` | `route` | U2, `MaskedTotal.sharers` |
| 2, MaskedInputCollection | `Member.mask` | `MaskedTotal.add` | U3, `MaskedTotal.contributors` |
| 4, Unmasking | `HeldShares.reveal` | `MaskedTotal.open` | U5 |

Round 3 and the signatures serve only against a server that lies, and are left out.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag

from drod.privacy.fixed_point import INTEGERS, Arrays, Form, Slot, decode, encode, form_bytes
from drod.privacy.primitives import (
    SECRET_DIGITS,
    KeyPair,
    apply_mask,
    combine,
    decrypt,
    derive_key,
    encrypt,
    new_secret,
    split,
)
from drod.settings.privacy import MAX_GROUP

KEY_BYTES = 32
SHARE_BYTES = 16
ENCRYPTED_SHARES_BYTES = 48
"""Of the two shares that one client sends another."""

_CHECK = "(check)"
"""Each client masks a zero under this name. If their total is not zero, a key or a share was wrong."""


class ProtocolError(Exception):
    """The sum cannot go on. Its text says why, and holds no secret."""


class PublicKeys(NamedTuple):
    encrypting: str
    masking: str


class Quota(NamedTuple):
    """At least `fewest` of `names` must be among the contributors, or the total would lack some noise."""

    names: list[str]
    fewest: int

    def is_met(self, contributors: Collection[str]) -> bool:
        return len(set(self.names).intersection(contributors)) >= self.fewest


@dataclass(frozen=True)
class Group:
    """The clients of one try at a sum."""

    keys: dict[str, PublicKeys]
    fewest: int
    """No total of fewer contributors is opened."""

    @property
    def names(self) -> list[str]:
        return sorted(self.keys)

    @property
    def threshold(self) -> int:
        """The shares that rebuild a secret. It is over half, so both of a client's cannot be had."""
        return len(self.keys) // 2 + 1

    @property
    def needed(self) -> int:
        """The clients that must be left until the masked arrays are in."""
        return max(self.fewest, self.threshold)


@dataclass
class HeldShares:
    """All that a client needs for the last round. It can be stored, to outlast a restart."""

    owner: str
    needed: int
    of_seeds: dict[str, str]
    of_keys: dict[str, str]
    """By the client whose secret it is: the seed of its own mask, and the key of its pairwise masks."""
    contributors: list[str] | None = None
    """Set once shares have been given."""
    quotas: list[Quota] = field(default_factory=list)

    def reveal(self, contributors: Collection[str]) -> dict[str, str]:
        """A share of each contributor's seed, and of each other client's key. The rest are destroyed."""
        names = sorted(set(contributors))
        if self.contributors not in (None, names):
            raise ProtocolError("it has given shares for other contributors")
        if self.owner not in names or not self.of_seeds.keys() >= set(names):
            raise ProtocolError("those contributors are not of its group")
        _require(len(names), self.needed)
        if not all(quota.is_met(names) for quota in self.quotas):
            raise ProtocolError("the total of those contributors would lack some of its noise")
        self.contributors = names
        self.of_seeds = {name: self.of_seeds[name] for name in names}
        self.of_keys = {name: share for name, share in self.of_keys.items() if name not in names}
        return self.of_seeds | self.of_keys


class Member:
    """One client in one try at a sum. Its secrets come from the operating system, and each is used once."""

    def __init__(self, name: str, minimum: int) -> None:
        """It helps to open no total of fewer than `minimum` clients, whatever the server asks."""
        self._name = name
        self._minimum = minimum
        self._seed = new_secret()
        self._encrypting = KeyPair(new_secret())
        self._masking = KeyPair(new_secret())
        self.keys = PublicKeys(self._encrypting.public, self._masking.public)
        self.group: Group | None = None
        self._has_masked = False

    def share(self, group: Group) -> dict[str, str]:
        """For each client of `group`, itself included, a share of both its secrets, encrypted."""
        if self.group:
            raise ProtocolError("it has shared its secrets already")
        publics = {key for pair in group.keys.values() for key in pair}
        if group.keys.get(self._name) != self.keys or len(publics) != 2 * len(group.keys):
            raise ProtocolError("the group lacks its keys, or has a key twice")
        if len(group.keys) > MAX_GROUP:
            raise ProtocolError(f"the group has more than {MAX_GROUP} clients")
        _require(group.fewest, self._minimum)
        _require(len(group.keys), group.needed)
        self.group = group
        try:
            self._agreed = {
                name: self._encrypting.agree(keys.encrypting) for name, keys in group.keys.items()
            }
        except ValueError as error:
            raise ProtocolError("a key of the group is not valid") from error
        seeds, keys = (
            split(secret, group.threshold, group.names) for secret in (self._seed, self._masking.secret)
        )
        return {
            name: encrypt(derive_key(agreed, "shares", self._name, name), seeds[name] + keys[name])
            for name, agreed in self._agreed.items()
        }

    def mask(self, encrypted: Mapping[str, str], arrays: Arrays) -> tuple[Arrays, HeldShares]:
        """Mask the encoded `arrays`, in place. `encrypted` is what the clients that shared have sent it."""
        if not (group := self.group) or self._has_masked:
            raise ProtocolError("it has not shared its secrets, or has used them already")
        if self._name not in encrypted or not encrypted.keys() <= group.keys.keys():
            raise ProtocolError("those shares are not of its group")
        _require(len(encrypted), group.needed)
        self._has_masked = True
        masked = arrays | {_CHECK: np.zeros(1, INTEGERS.dtype)}
        try:
            both = {
                name: decrypt(derive_key(self._agreed[name], "shares", name, self._name), text)
                for name, text in encrypted.items()
            }
            apply_mask(masked, derive_key(self._seed, "own mask"), 1)
            _add_pairwise_masks(masked, self._name, self._masking, group, encrypted.keys() - {self._name})
        except (InvalidTag, ValueError) as error:
            raise ProtocolError("a share or a key of the group is not valid") from error
        of_seeds = {name: text[:SECRET_DIGITS] for name, text in both.items()}
        of_keys = {name: text[SECRET_DIGITS:] for name, text in both.items()}
        return masked, HeldShares(self._name, group.needed, of_seeds, of_keys)


def route(encrypted: Mapping[str, Mapping[str, str]]) -> dict[str, dict[str, str]]:
    """Turn shares by sender and recipient into shares by recipient and sender, among the senders."""
    return {
        recipient: {sender: encrypted[sender][recipient] for sender in encrypted} for recipient in encrypted
    }


def masked_form(form: Form) -> Form:
    """The arrays that a client sends for a sum of that `form`."""
    return {**form, _CHECK: Slot((1,), INTEGERS)}


def bytes_per_client(form: Form, clients: int) -> tuple[int, int]:
    """What each of so many `clients` sends and receives for one sum, with keys and shares as hex digits."""
    keys = 2 * 2 * KEY_BYTES
    shares = 2 * clients * ENCRYPTED_SHARES_BYTES
    revealed = 2 * clients * SHARE_BYTES
    return keys + shares + form_bytes(masked_form(form)) + revealed, clients * keys + shares


@dataclass
class MaskedTotal:
    """The server's side. It can be stored between `add` and `open`."""

    group: Group
    sharers: list[str]
    contributors: list[str] = field(default_factory=list)
    arrays: Arrays = field(default_factory=dict)

    def add(self, name: str, masked: Arrays) -> None:
        for key, array in masked.items():
            if self.contributors:
                np.add(self.arrays[key], array, out=self.arrays[key])
            else:
                self.arrays[key] = array.copy()
        self.contributors.append(name)

    def open(self, revealed: Mapping[str, Mapping[str, str]]) -> Arrays:
        """The contributors' encoded total, from what some of them `reveal`."""
        group = self.group
        total = {name: array.copy() for name, array in self.arrays.items()}
        _require(len(revealed), group.threshold)
        helpers = sorted(revealed)[: group.threshold]
        for name in self.sharers:
            secret = combine({helper: revealed[helper][name] for helper in helpers}, group.names)
            if name in self.contributors:
                apply_mask(total, derive_key(secret, "own mask"), -1)
            else:  # what it would have added cancels the masks that the contributors have for it
                _add_pairwise_masks(total, name, KeyPair(secret), group, self.contributors)
        if total.pop(_CHECK).any():
            raise ProtocolError("the masks do not cancel, so a client sent a wrong key or share")
        return total


def _add_pairwise_masks(
    arrays: Arrays, name: str, own: KeyPair, group: Group, peers: Collection[str]
) -> None:
    for peer in peers:
        key = derive_key(own.agree(group.keys[peer].masking), "pairwise mask")
        apply_mask(arrays, key, 1 if name > peer else -1)


def _require(clients: int, needed: int) -> None:
    if clients < needed:
        raise ProtocolError(f"that is {clients} clients, where it takes {needed}")


def secure_sum(names: Sequence[str], values: Callable[[str], Arrays], form: Form, fewest: int) -> Arrays:
    """The decoded total of `values(name)`, which is called once for each client and then dropped."""
    members = {name: Member(name, fewest) for name in names}
    group = Group({name: member.keys for name, member in members.items()}, fewest)
    encrypted = route({name: member.share(group) for name, member in members.items()})
    total = MaskedTotal(group, list(names))
    revealed = {}
    for name in names:
        masked, held = members[name].mask(encrypted[name], encode(values(name), form, len(names)))
        total.add(name, masked)
        revealed[name] = held.reveal(names)
    return decode(total.open(revealed), form)
