"""Which settings a client must share with its server, which it takes from there, and which are its own."""

from typing import Any

from drod._utils.errors import DrodError, listing
from drod.fleet.wire import Greeting
from drod.methods.experiment import Experiment
from drod.settings import Settings, load_settings
from drod.settings.keys import defining, derived

_SERVERS = (
    "data.tasks",
    "data.class_order",
    "fleet.roster",
    "fleet.clients",
    "fleet.participation",
    "train.rounds",
)
# Paths, and how a simulation deals its data. Plugins are compared by content, and never named by a peer.
_EACH_SIDES = ("plugins", "data.source", "data.extends", "data.label_column", "data.partition", "data.alpha")


def greeting(experiment: Experiment, name: str) -> Greeting:
    digests = tuple(sorted(experiment.plugin_digests.values()))
    return Greeting(name=name, settings=_told(experiment.settings), plugin_digests=digests)


def agreed_settings(own: Experiment, greeted: Greeting) -> Settings:
    """The client's settings with the server's part filled in, unless the two differ on the rest."""
    ours, theirs = _told(own.settings), greeted.settings
    taken = (*_SERVERS, *derived(own.settings))
    differing = [
        f"{key} ({theirs.get(key)} on the server, {ours.get(key)} on the client)"
        for key in ours | theirs
        if key not in taken and ours.get(key) != theirs.get(key)
    ]
    if tuple(sorted(own.plugin_digests.values())) != greeted.plugin_digests:
        differing.append("the source of the plugins")
    if differing:
        raise DrodError(
            f"Server and client differ in {listing(differing)}. "
            "Give both the same config.toml, --set and plugins."
        )
    return load_settings(own.settings, {key: theirs[key] for key in taken})


def _told(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in defining(settings).items() if key not in _EACH_SIDES}
