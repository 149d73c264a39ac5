"""`checkpoint/fleet.json`: what the server needs, beside the checkpoint, to resume with real clients."""

import hashlib
import secrets
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from drod._utils.files import read_json, write_text
from drod.fleet.wire import Plan
from drod.runs.client_source import Run
from drod.runs.folder import FLEET_FILE

RECORD_FORMAT = 1


class FleetRecord(BaseModel):
    format: int = RECORD_FORMAT
    plan: Plan
    pooled_tasks: int = 1
    fingerprint: str = ""
    """Of the clients' data when the run began."""
    delivered: list[str] = []
    """The clients that have their final tier."""

    def write(self, out: Path) -> None:
        write_text(out / FLEET_FILE, self.model_dump_json() + "\n")


def new_plan(
    run: Run[Any],
    network: dict[str, Any],
    ancestors: tuple[str, ...] = (),
    first_task: int = 0,
    task_names: tuple[str, ...] = (),
) -> Plan:
    return Plan(
        run=secrets.token_hex(8),
        ancestors=ancestors,
        classes=run.scenario.classes,
        tasks=run.scenario.tasks,
        first_task=first_task,
        task_names=task_names,
        budgets=run.settings.fleet.budgets,
        ladder=network,
    )


def digest(*parts: bytes | memoryview) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part)
    return hashed.hexdigest()[:16]


def read_record(out: Path) -> FleetRecord | None:
    if not (path := out / FLEET_FILE).exists():
        return None
    return read_json(path, RECORD_FORMAT, FleetRecord, "Restore it from a copy, or start in another folder.")
