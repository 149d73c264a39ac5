"""`activity.json`: what the server last knew of its devices. Only `status` depends on it."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from drod._utils.errors import DrodError
from drod._utils.files import read_json, write_text
from drod.fleet.wire import Report

ACTIVITY_FORMAT = 1
ACTIVITY_FILE = "activity.json"


class Device(BaseModel):
    last_contact: float | None = None
    is_connected: bool = False
    report: Report = Report()
    missed: int = 0
    """How many updates in a row it has missed a deadline in."""
    fault: str = ""
    """Why it was turned away, if it was."""


class Activity(BaseModel):
    format: int = ACTIVITY_FORMAT
    doing: str = ""
    devices: dict[str, Device] = {}

    def write(self, folder: Path) -> None:
        write_text(folder / ACTIVITY_FILE, self.model_dump_json() + "\n")


def read_activity(folder: Path) -> Activity:
    with suppress(DrodError):  # the devices report again as they connect
        return read_json(folder / ACTIVITY_FILE, ACTIVITY_FORMAT, Activity, "")
    return Activity()
