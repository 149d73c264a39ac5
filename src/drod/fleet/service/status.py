"""What `drod fleet status`, the page and the metrics show. It is read from files, so no server need run."""

from contextlib import suppress
from datetime import UTC, datetime

from pydantic import BaseModel

from drod._utils.errors import DrodError
from drod._utils.files import locked
from drod.fleet.server_app.client_manager import KnownClient
from drod.fleet.service import advice
from drod.fleet.service.activity import read_activity
from drod.fleet.service.record import LOCK_FILE, Batch, ServiceFolder, ServiceRecord, Version
from drod.results.schema import read_results

PRIVATE_COUNTS = ("waiting", "learnt", "set_aside", "unusable")


class DeviceStatus(BaseModel):
    name: str
    tier: int
    is_connected: bool
    last_contact: datetime | None
    version: int | None
    """Of its `model.onnx`."""
    waiting: int | None
    """Under privacy the server knows none of these four counts."""
    learnt: int | None
    """Its photos in the version in service, with those held out."""
    set_aside: int | None
    unusable: int | None
    """Files that cannot be read, or have no one class."""
    missed: int
    """How many updates in a row it has missed a deadline in."""
    offers: bool = False
    """Whether it has photos for an update: under privacy, enough of them."""

    erasure_waits: bool = False
    holds_withdrawn: bool = False
    """Whether its model was rolled back, or has photos that were forgotten or removed."""


class NextStep(BaseModel):
    reason: str
    command: str


class Status(BaseModel):
    """The JSON of `drod fleet status --json`."""

    is_running: bool
    doing: str
    version: int | None
    """The one in service."""
    kept: list[int]
    devices: list[DeviceStatus]
    versions: dict[int, Version]
    batches: dict[int, Batch]
    warnings: list[str]
    is_private: bool = False
    notes: list[str] = []
    next_steps: list[NextStep] = []
    classes: list[str] = []
    """Those that the version in service can answer with."""

    classes_without_photos: list[str] = []
    former_names: dict[str, str | None] = {}
    """Each with the present name of its class, or None if that is retired."""

    owed_erasure: list[str] = []
    """The sites whose forgotten photos a restore may have put back in the version in service."""


def read_status(folder: ServiceFolder) -> Status:
    record = folder.read()
    activity = read_activity(folder.path)
    is_running = _is_running(folder)
    roster = record.roster()
    known = {name: activity.devices.get(name, KnownClient()) for name in roster}
    classes: tuple[str, ...] = ()
    with suppress(DrodError):  # there is no version yet, or it has just been replaced
        classes = read_results(folder.version(record.in_service)).classes
    without_photos = record.kept[record.in_service].without_photos if record.kept else []
    steps = advice.next_steps(record, roster, known, str(folder.path.absolute()))
    return Status(
        is_running=is_running,
        doing=activity.doing if is_running else "The server is not running.",
        version=record.in_service or None,
        kept=sorted(record.kept),
        devices=[_device(name, tier, known[name], record, is_running) for name, tier in roster.items()],
        versions=record.versions,
        batches=record.batches,
        warnings=list(advice.warnings(record, roster, known)),
        is_private=record.privacy.is_on,
        notes=list(advice.notes(record, known)),
        next_steps=[NextStep(**step._asdict()) for step in steps],
        classes=sorted(set(classes) - set(without_photos)),
        classes_without_photos=sorted(without_photos),
        former_names=record.memo.aliases,
        owed_erasure=record.owed_erasure(roster),
    )


def _device(
    name: str, tier: int, device: KnownClient, record: ServiceRecord, is_running: bool
) -> DeviceStatus:
    report = device.report
    batches = record.batches_of(name)
    aside = {number: batch.photos for number, batch in batches.items() if batch.is_pending}
    learnt = sum(batch.photos for batch in batches.values() if batch.is_in_model)
    status = DeviceStatus(
        name=name,
        tier=tier,
        is_connected=is_running and device.is_connected,
        last_contact=datetime.fromtimestamp(round(device.last_contact), UTC) if device.last_contact else None,
        version=report.version or None,
        waiting=sum(report.waiting.values()),
        learnt=learnt if report.learnt is None else report.learnt,
        set_aside=sum(report.set_aside.get(number, photos) for number, photos in aside.items()),
        unusable=report.unusable,
        missed=device.missed,
        offers=bool(report.ready),
        erasure_waits=bool(report.erasing) or "erasures" in report.waits,
        holds_withdrawn=advice.holds_withdrawn(record, device),
    )
    return status.model_copy(update=dict.fromkeys(PRIVATE_COUNTS)) if record.privacy.is_on else status


def _is_running(folder: ServiceFolder) -> bool:
    try:
        with locked(folder.path / LOCK_FILE, "", seconds=0.2):  # another status may have it for a moment
            return False
    except DrodError as error:
        if not isinstance(error.__cause__, TimeoutError):
            raise
        return True
