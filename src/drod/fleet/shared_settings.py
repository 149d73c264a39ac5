"""Which settings a client must share with its server, which it takes from there, and which are its own."""

from collections.abc import Mapping
from typing import Any

from drod._utils.errors import DrodError, listing
from drod.fleet.wire import Handshake
from drod.settings import Settings, load_settings
from drod.settings.data import READING_KEYS
from drod.settings.keys import BUFFER_CAP_KEY, defining, derived

_SET_BY_SERVER = (
    "data.tasks",
    "data.class_order",
    "fleet.roster",
    "fleet.clients",
    "fleet.participation",
    "train.rounds",
    BUFFER_CAP_KEY,
)
# Paths, and how a simulation splits its data. Plugins are compared by content, and never named by a peer.
_LOCAL = (
    "plugins",
    "data.source",
    "data.extends",
    "data.label_column",
    "data.partition",
    "data.alpha",
    *READING_KEYS,
)


def handshake(settings: Settings, plugin_digests: Mapping[str, str], name: str) -> Handshake:
    digests = tuple(sorted(plugin_digests.values()))
    return Handshake(name=name, settings=_shared(settings), plugin_digests=digests)


def agreed_settings(own: Settings, plugin_digests: Mapping[str, str], server: Handshake) -> Settings:
    """The client's `own` settings with the server's part filled in. Raises if the rest differs."""
    ours, theirs = _shared(own), server.settings
    taken = (*_SET_BY_SERVER, *derived(own))
    differing = [
        f"{key} ({theirs.get(key)} on the server, {ours.get(key)} on the client)"
        for key in ours | theirs
        if key not in taken and ours.get(key) != theirs.get(key)
    ]
    if tuple(sorted(plugin_digests.values())) != server.plugin_digests:
        differing.append("the source of the plugins")
    if differing:
        raise DrodError(
            f"Server and client differ in {listing(differing)}. "
            "Give both the same config.toml, --set and plugins."
        )
    return load_settings(own, {BUFFER_CAP_KEY: 0} | {key: theirs[key] for key in taken if key in theirs})


def _shared(settings: Settings) -> dict[str, Any]:
    # Version 0.1.0 has no intensity range, and its machines can join a run that sets none.
    unshared = _LOCAL if settings.data.intensity_range else (*_LOCAL, "data.intensity_range")
    return {key: value for key, value in defining(settings).items() if key not in unshared}
