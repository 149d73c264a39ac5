"""`checkpoint/fleet.json`: what a run keeps because its clients are elsewhere."""

import hashlib
import json
import secrets
from pathlib import Path

from pydantic import BaseModel

from drod.errors import DrodError
from drod.files import write_text
from drod.fleet.wire import Plan
from drod.runs.folder import FLEET_FILE

RECORD_FORMAT = 1


class FleetRecord(BaseModel):
    format: int = RECORD_FORMAT
    plan: Plan
    pooled_tasks: int = 1
    """How many tasks' rounds each task gets, under a method that teaches them all at once."""
    fingerprint: str = ""
    """Of the clients' data when the run began."""
    delivered: list[str] = []
    """The clients that have their final tier."""

    def write(self, out: Path) -> None:
        write_text(out / FLEET_FILE, self.model_dump_json() + "\n")


def new_run_id() -> str:
    return secrets.token_hex(8)


def digest(*parts: bytes | memoryview) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part)
    return hashed.hexdigest()[:16]


def read_record(out: Path) -> FleetRecord | None:
    if not (path := out / FLEET_FILE).exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored["format"]) != RECORD_FORMAT:
            raise DrodError(
                f"{path} has format {version}, and this drod reads {RECORD_FORMAT}. Upgrade drod."
            )
        return FleetRecord.model_validate(stored)
    except OSError as error:
        raise DrodError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DrodError(f"{path} is damaged. Restore it from a copy, or start in another folder.") from error
