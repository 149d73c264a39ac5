"""Which settings a client must share with its server, which it takes from there, and which are its own."""

from collections.abc import Mapping

from pydantic import JsonValue

from drod._utils.errors import DrodError, listing
from drod.exchange.orders import Orders
from drod.fleet.wire import Handshake
from drod.settings import Settings, load_settings
from drod.settings.data import READING_KEYS
from drod.settings.keys import BUFFER_CAP_KEY, defining, derived
from drod.settings.scenarios import SCENARIO_KEYS

_SET_BY_SERVER = (
    "data.tasks",
    "data.class_order",
    "fleet.roster",
    "fleet.clients",
    "fleet.participation",
    "train.rounds",
    "privacy.classes",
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
    *SCENARIO_KEYS,
)


def handshake(
    settings: Settings, plugin_digests: Mapping[str, str], name: str, orders: Orders | None = None
) -> Handshake:
    digests = tuple(sorted(plugin_digests.values()))
    return Handshake(name=name, settings=_shared(settings), plugin_digests=digests, orders=orders)


def agreed_settings(own: Settings, plugin_digests: Mapping[str, str], server: Handshake) -> Settings:
    """The client's `own` settings with the server's part filled in. Raises if the rest differs."""
    ours = _shared(own)
    theirs = server.settings
    taken = {*_SET_BY_SERVER, *derived(own)}
    if server.orders:  # each update has a seed of its own, or all would draw the same numbers
        taken.add("seed")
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
    return load_settings(own, {BUFFER_CAP_KEY: 0} | {key: theirs[key] for key in theirs if key in taken})


def _shared(settings: Settings) -> dict[str, JsonValue]:
    return {key: value for key, value in defining(settings).items() if key not in _LOCAL}
