"""A real client's side of secure sums.

Its secrets and its reply are in memory alone, so a restart before it has sent the masked reply drops it from
that try. The shares that it holds of others' secrets are on disk, with whether it has given any.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import read_json, write_private
from drod.exchange.messages import NoisySumsRequest, Question
from drod.exchange.transport import Contribution
from drod.fleet import wire
from drod.fleet.wire import Result
from drod.privacy.fixed_point import Arrays, OutOfRange, encode, form_of
from drod.privacy.protocol import Group, HeldShares, Member, ProtocolError, PublicKeys
from drod.settings.privacy import PrivacySettings

SHARES_FOLDER = "shares"
SHARES_FORMAT = 1


class _SharesFile(BaseModel):
    format: int = SHARES_FORMAT
    held: HeldShares


class _Begun(NamedTuple):
    sum: str
    member: Member
    minimum: int
    contribution: Contribution


def privacy_fault(message: wire.AnyMessage, privacy: PrivacySettings) -> str | None:
    """What the server does wrong in sending `message`, by this client's own settings."""
    question = message.question if isinstance(message, wire.Contribute) else message
    if not isinstance(question, Question):
        return None
    if privacy.adds_noise and not isinstance(question, NoisySumsRequest):
        return "asks for counts that privacy.epsilon does not cover"
    if not privacy.adds_noise and isinstance(question, NoisySumsRequest):
        return "asks for noisy sums, without privacy.epsilon"
    is_in_clear = question is message
    if privacy.secure_aggregation and is_in_clear and question.has_reply:
        return "asks for a reply in the clear, under privacy.secure_aggregation"
    if not privacy.secure_aggregation and not is_in_clear:
        return "asks for a secure sum, without privacy.secure_aggregation"
    return None


@dataclass
class SecureSteps:
    _folder: Path
    _display: Display
    _begun: _Begun | None = None
    _last: tuple[wire.SecureStep, Arrays] | None = None
    """A step is repeated if the connection drops, and must then get the same reply."""

    def begin(
        self,
        sum_name: str,
        name: str,
        minimum: int,
        contribute: Callable[[], Contribution | None],
        may_repeat: bool = False,
    ) -> tuple[Result, Arrays]:
        self._begun = self._last = None
        if (held := self._read(sum_name)) and held.contributors and not may_repeat:
            raise DrodError(
                "The server asks again for a total that was opened, and the difference could give a client "
                "away. It has lost its record of that: restore its --out."
            )
        if not (contribution := contribute()):
            return Result(abstains="no images"), {}
        member = Member(name, minimum)
        self._begun = _Begun(sum_name, member, minimum, contribution)
        return Result(), {"keys": np.stack([_as_array(key) for key in member.keys])}

    def step(self, message: wire.SecureStep) -> tuple[Result, Arrays]:
        if self._last and self._last[0] == message:
            return Result(), self._last[1]
        try:
            if isinstance(message, wire.Unmask):
                arrays = self._unmask(message)
            elif not (begun := self._begun) or begun.sum != message.sum:
                return Result(abstains="restarted"), {}
            elif isinstance(message, wire.ShareSecrets):
                keys = {name: PublicKeys(*pair) for name, pair in message.keys.items()}
                arrays = _as_arrays(begun.member.share(Group(keys, begun.minimum)))
            else:
                arrays = self._mask(begun, message)
        except OutOfRange as error:
            self._display.warn(f"This client's reply is left out of a secure sum: {error}.")
            return Result(abstains="out of range"), {}
        except ProtocolError as error:
            self._display.warn(f"This client refuses a step of a secure sum: {error}.")
            return Result(abstains="refuses"), {}
        self._last = message, arrays
        return Result(), arrays

    def _mask(self, begun: _Begun, message: wire.SendMasked) -> Arrays:
        self._begun = None
        arrays, quotas = begun.contribution(sorted(message.shares))
        masked, held = begun.member.mask(message.shares, encode(arrays, form_of(arrays), len(message.shares)))
        held.quotas = quotas
        self._write(message.sum, held)
        return masked

    def _unmask(self, message: wire.Unmask) -> Arrays:
        if not (held := self._read(message.sum)):
            raise ProtocolError("it holds no shares of it")
        shares = held.reveal(message.contributors)
        self._write(message.sum, held)
        return _as_arrays(shares)

    def _read(self, sum_name: str) -> HeldShares | None:
        if not (path := self._path(sum_name)).exists():
            return None
        return read_json(path, SHARES_FORMAT, _SharesFile, "Restore it from a copy, or delete it.").held

    def _write(self, sum_name: str, held: HeldShares) -> None:
        write_private(self._path(sum_name), _SharesFile(held=held).model_dump_json() + "\n")

    def _path(self, sum_name: str) -> Path:
        run, _, rest = sum_name.partition("-")
        return self._folder / SHARES_FOLDER / run / f"{rest}.json"


def _as_array(digits: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(digits), np.uint8)


def _as_arrays(shares: dict[str, str]) -> Arrays:
    return {f"shares/{name}": _as_array(share) for name, share in shares.items()}
