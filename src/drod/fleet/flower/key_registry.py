"""Keeps the keys that Flower accepts in step with the server's `fleet.toml`, while the server runs."""

from contextlib import suppress

from flwr.proto.control_pb2 import RegisterNodeRequest, UnregisterNodeRequest
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.fleet.folders.keys import read_public_key
from drod.fleet.folders.reading import FLEET_TOML, ServerFolder


class KeyRegistry:
    def __init__(self, folder: ServerFolder, control: ControlHttpClient, display: Display) -> None:
        self._folder, self._control, self._display = folder, control, display
        self._keys: dict[str, str] = {}
        self._revoked: set[str] = set()
        self._file_version: tuple[int, int] | None = None
        self.nodes: dict[str, int] = {}
        """Flower's id of each client that has a valid key."""

    def refresh(self) -> None:
        with suppress(OSError):  # an editor may be replacing the file
            status = (self._folder.path / FLEET_TOML).stat()
            if (version := (status.st_ino, status.st_mtime_ns)) != self._file_version:
                self._file_version = version
                self._read()

    def _read(self) -> None:
        try:
            keys = {name: client.key for name, client in self._folder.fleet_file().clients.items()}
        except DrodError as error:
            self._display.warn(f"{error} Until then, the earlier keys stand.")
            return
        for name in [name for name, key in self._keys.items() if keys.get(name) != key]:
            self._control.UnregisterNode(UnregisterNodeRequest(node_id=self.nodes.pop(name)))
            self._revoked.add(self._keys.pop(name))
            self._display.note(f"The key of client {name} is revoked.")
        for name in keys.keys() - self._keys.keys():
            if keys[name] in self._revoked:  # Flower never takes a key twice
                self._display.warn(f"The key of client {name} stays revoked until the server restarts.")
                continue
            request = RegisterNodeRequest(public_key=public_key_to_bytes(read_public_key(keys[name])))
            self.nodes[name], self._keys[name] = self._control.RegisterNode(request).node_id, keys[name]
