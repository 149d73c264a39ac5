"""The settings of a server's run: its folder's, plus the roster, the test set and the run to extend."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from drod._utils.errors import DrodError
from drod.fleet.folders.reading import ServerFolder
from drod.results.schema import read_results
from drod.runs import CONFIG_FILE
from drod.runs.extension.settings import NOT_INHERITED
from drod.runs.folder import FLEET_FILE
from drod.settings import Settings, load_settings
from drod.settings.keys import flatten, with_true_counts
from drod.settings.scenarios import check_real_fleet

NO_SOURCE = "The clients’ own images"
"""Stands as `data.source` where the server has no images."""

_SET_OTHERWISE = {
    "data.source": "--data",
    "data.extends": "--extend",
    "fleet.roster": "drod fleet add",
    "fleet.clients": "drod fleet add",
}


def server_settings(
    folder: ServerFolder, out: Path, data: str | None, extends: Path | None, overrides: Mapping[str, Any]
) -> Settings:
    given = flatten(overrides)
    for key, way in _SET_OTHERWISE.items():
        if any(name.startswith(key) for name in given):
            raise DrodError(f"A fleet's server does not take {key} from --set. Use {way}.")
    if data == "":
        raise DrodError("--data is empty. Name labelled images, or leave it out and the clients will score.")
    # Ids and shares of the buffer follow from the roster, so a run keeps the one that it began with.
    has_begun = (out / FLEET_FILE).exists()
    roster = load_settings(out / CONFIG_FILE).fleet.roster if has_begun else folder.fleet_file().roster
    if not roster:
        raise DrodError(f"{folder.path} lists no clients. Add one with drod fleet add.")
    own: dict[str, Any] = {
        "fleet.roster": roster,
        "data.source": data or NO_SOURCE,
        "data.partition": "natural",
    }
    if extends is not None:
        given = NOT_INHERITED | given
        own["data.extends"] = str(extends)
    settings = with_true_counts(folder.settings(given | own))
    check_real_fleet(settings)
    if settings.privacy.adds_noise and not data:
        raise DrodError(
            "Under privacy.epsilon clients send no scores, which would tell of their held-out photos. "
            "Give the server labelled images that need no protection, with --data."
        )
    if extends is not None and settings.fleet.limits:
        return load_settings(settings, {"fleet.budgets": read_results(extends).config.fleet.budgets})
    return settings
