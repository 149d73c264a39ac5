"""`activity.json`: what the server last knew of its clients. Only `status` depends on it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from drod._utils.errors import DrodError
from drod._utils.files import read_json, write_text
from drod.fleet.server_app.client_manager import KnownClient

ACTIVITY_FORMAT = 1
ACTIVITY_FILE = "activity.json"


class Activity(BaseModel):
    format: int = ACTIVITY_FORMAT
    doing: str = ""
    devices: dict[str, KnownClient] = {}

    def write(self, folder: Path) -> None:
        write_text(folder / ACTIVITY_FILE, self.to_json() + "\n")

    def to_json(self, *, with_times: bool = True) -> str:
        """Without the parts of the reports that are for the record."""
        report = {"copies", "forgotten", "lost", "lacks", "memo", "sealed"}
        own: dict[str, Any] = {"report": report} | ({} if with_times else {"last_contact": True})
        return self.model_dump_json(exclude={"devices": {"__all__": own}})


def read_activity(folder: Path) -> Activity:
    with suppress(DrodError):  # the clients report again as they connect
        return read_json(folder / ACTIVITY_FILE, ACTIVITY_FORMAT, Activity, "")
    return Activity()
