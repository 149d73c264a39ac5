"""Version 0.1.0 read some data otherwise. Its runs go on with the images that they began with."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import read_toml
from drod.data import Scenario
from drod.settings.data import DataSettings


def predates_checks(config_file: Path) -> bool:
    """Whether a run's `config.toml` is from before near-copies were held out together."""
    with suppress(DrodError, KeyError, TypeError):
        return "near_copies" not in read_toml(config_file)["data"]
    return False


def without_grouping(data: DataSettings) -> DataSettings:
    return data.model_copy(update={"near_copies": "ignore"})


def read_as_begun(
    data: DataSettings,
    read: Callable[[DataSettings, Display], Scenario],
    is_as_begun: Callable[[Scenario], bool],
) -> DataSettings:
    """The way of reading `data` that gives a run the scenario that it began with, or else `data` itself."""
    ungrouped = without_grouping(data)
    for way in (data, ungrouped, ungrouped.model_copy(update={"layout": "folders"})):
        with suppress(DrodError):
            if is_as_begun(read(way, _Silent())):
                return way
    return data


class _Silent(Display):
    def note(self, text: str) -> None:
        pass

    warn = note
