"""`checkpoint/fleet.json`: what the server needs, beside the checkpoint, to resume with real clients."""

import hashlib
import secrets
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from drod._utils.files import read_json, write_text
from drod.fleet.wire import Plan
from drod.nn.ladder import Ladder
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
    run: Run, ancestors: tuple[str, ...] = (), first_task: int = 0, task_names: tuple[str, ...] = ()
) -> Plan:
    return Plan(
        run=secrets.token_hex(8),
        ancestors=ancestors,
        classes=run.scenario.classes,
        tasks=run.scenario.tasks,
        first_task=first_task,
        task_names=task_names,
        budgets=run.experiment.settings.fleet.budgets,
        ladder=TypeAdapter(Ladder).dump_python(run.state.server.model.ladder, mode="json"),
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
