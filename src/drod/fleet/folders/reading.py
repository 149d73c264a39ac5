"""Reads a server's or a client's folder."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from drod._utils.errors import DrodError
from drod._utils.files import private_lock, read_toml, require_format
from drod.fleet.folders import keys
from drod.fleet.folders.address import Address
from drod.runs import CONFIG_FILE
from drod.settings import Settings, load_settings

FOLDER_FORMAT = 1
MAX_CLIENTS = 1000
FLEET_TOML = "fleet.toml"
AUTHORITY_FILE = "authority.crt"
AUTHORITY_KEY_FILE = "authority.key"
CLIENT_KEY_FILE = "client.key"
SERVER_FOLDER = "server"
CLIENTS_FOLDER = "clients"


def _public_key(text: str) -> str:
    keys.read_public_key(text)
    return text


class ClientEntry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    tier: Annotated[int, Field(ge=0)]
    key: Annotated[str, AfterValidator(_public_key)]


class FleetFile(BaseModel):
    """`fleet.toml`. Only the server's lists clients."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = FOLDER_FORMAT
    address: str
    clients: Annotated[dict[str, ClientEntry], Field(max_length=MAX_CLIENTS)] = {}

    @property
    def roster(self) -> dict[str, int]:
        return {name: client.tier for name, client in self.clients.items()}


@dataclass(frozen=True)
class _Folder:
    path: Path

    def fleet_file(self) -> FleetFile:
        table = read_toml(file := self.path / FLEET_TOML)
        require_format(file, table.get("format", FOLDER_FORMAT), FOLDER_FORMAT)
        try:
            parsed = FleetFile.model_validate(table)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"]))
            raise DrodError(f"{file} is not valid: {place}: {fault['msg'][:80]}. Fix that line.") from error
        if len({client.key for client in parsed.clients.values()}) < len(parsed.clients):
            raise DrodError(f"{file} gives two clients one key. Remove one, and use drod fleet add.")
        return parsed

    def address(self) -> Address:
        return Address.parse(self.fleet_file().address)

    def certificate(self) -> str:
        """The certificate of the fleet's authority."""
        return self._pem(AUTHORITY_FILE, keys.read_certificate)

    def settings(self, overrides: Mapping[str, Any]) -> Settings:
        return load_settings(self.path / CONFIG_FILE, overrides)

    def locked(self) -> AbstractContextManager[None]:
        return private_lock(self.path / ".lock")

    def _pem(self, name: str, check: Callable[[str], object]) -> str:
        try:
            check(text := (self.path / name).read_text("utf-8-sig"))
        except OSError as error:
            raise DrodError(f"Cannot read {self.path / name}: {error.strerror}.") from error
        except (ValueError, TypeError) as error:
            raise DrodError(f"{self.path / name} is damaged. Restore it from a copy.") from error
        return text


class ServerFolder(_Folder):
    @classmethod
    def find(cls, path: Path) -> Self:
        """The server's folder: `path` itself, or the one inside the folder that `init` wrote."""
        for candidate in (path, path / SERVER_FOLDER):
            if (candidate / AUTHORITY_KEY_FILE).is_file():
                return cls(candidate)
        raise DrodError(
            f"{path} is not a fleet's server folder: it has no {AUTHORITY_KEY_FILE}. "
            f"drod fleet init FOLDER writes one as FOLDER/{SERVER_FOLDER}."
        )

    def authority(self) -> keys.Pair:
        return keys.Pair(self.certificate(), self._pem(AUTHORITY_KEY_FILE, keys.read_private_key))


class ClientFolder(_Folder):
    @classmethod
    def find(cls, path: Path) -> Self:
        if not (path / CLIENT_KEY_FILE).is_file():
            raise DrodError(
                f"{path} is not a client's folder: it has no {CLIENT_KEY_FILE}. "
                f"drod fleet init FOLDER writes them as FOLDER/{CLIENTS_FOLDER}/NAME."
            )
        return cls(path)

    def key(self) -> str:
        return self._pem(CLIENT_KEY_FILE, keys.read_private_key)

    def secret(self) -> str:
        """Known only to whoever has the key."""
        return hashlib.sha256("".join(self.key().split()).encode()).hexdigest()

    def settings(self, overrides: Mapping[str, Any]) -> Settings:
        # Until the server tells the real roster, any will do that suits every number of tiers.
        return super().settings({**overrides, "fleet.roster": {"": 0}})
