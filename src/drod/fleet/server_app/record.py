"""`checkpoint/fleet.json`: what the server needs, beside the checkpoint, to resume with real clients."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from drod._utils.files import read_json, write_text
from drod.exchange.messages import Plan
from drod.runs.folder import FLEET_FILE
from drod.runs.learner import Server

RECORD_FORMAT = 1


class FleetRecord(BaseModel):
    format: int = RECORD_FORMAT
    plan: Plan
    pooled_tasks: int = 1
    fingerprint: str = ""
    """Of the clients' data when the run began."""
    delivered: list[str] = []
    """The clients that have their final tier."""

    paired_counts: list[list[list[int]]] | None = None
    """The gate's, for each tier of an extension that has been judged."""

    def write(self, out: Path) -> None:
        write_text(out / FLEET_FILE, self.model_dump_json() + "\n")


def new_run_id() -> str:
    return secrets.token_hex(8)


def new_plan(server: Server, runs: Sequence[str]) -> Plan:
    """For a run that has no earlier tasks. `runs` has its id, and then those of its ancestors."""
    return Plan(
        run=runs[0],
        ancestors=tuple(runs[1:]),
        classes=server.scenario.classes,
        tasks=server.scenario.tasks,
        budgets=server.settings.fleet.budgets,
        ladder=server.network(),
    )


def read_record(out: Path) -> FleetRecord | None:
    if not (path := out / FLEET_FILE).exists():
        return None
    return read_json(path, RECORD_FORMAT, FleetRecord, "Restore it from a copy, or start in another folder.")
