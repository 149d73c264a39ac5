"""A `Status` in words and tables, which the terminal and the page share. All text here is unescaped."""

from datetime import UTC, datetime
from typing import NamedTuple

from drod._utils.errors import listing
from drod.fleet.service.record import Batch, TierScore, Version
from drod.fleet.service.status import DeviceStatus, Status
from drod.results.labels import counted, interval_text
from drod.results.metrics import percent_interval
from drod.runs.client_folder import REVIEW_FOLDER

LATEST_SHOWN = 10
_COMPARED = 5

_NONE = "–"


class StatusTable(NamedTuple):
    title: str
    caption: str
    headers: list[str]
    rows: list[list[str]]
    text_columns: int = 1


def headline(status: Status) -> str:
    return f"Version {status.version} is in service" if status.version else "No version is in service yet"


def summary(status: Status) -> str:
    doing = [status.doing, *status.notes]
    if not status.version:
        return " ".join(doing)
    version = status.versions[status.version]
    earlier = status.kept[:-1]
    back = f" A rollback can return to {listing(earlier)}." if earlier else ""
    classes = counted(version.classes, "class")
    return " ".join([f"It knows {classes}, and dates from {_date(version.time)}.{back}", *doing])


def status_tables(status: Status) -> list[StatusTable]:
    """Those that have a row."""
    tables = (
        _devices(status),
        _pending(status),
        _classes(status),
        _answers(status),
        _comparisons(status),
        _accuracy(status),
        _by_site(status),
        _decisions(status),
    )
    return [table for table in tables if table.rows]


def _devices(status: Status) -> StatusTable:
    rows = [
        [
            client.name,
            _contact(client),
            *(str(client.tier), f"{client.version or _NONE}{', withdrawn' * client.holds_withdrawn}"),
            *(
                ["yes" if client.offers else "no"]
                if status.is_private
                else [f"{client.waiting:,}", f"{client.learnt:,}"]
            ),
        ]
        for client in status.devices
    ]
    counts = ["Waiting", "Learnt"]
    caption = "Photos are counted as of the last contact."
    if status.is_private:
        counts = ["Has photos"]
        caption = "Under privacy, sites keep their counts and their accuracy to themselves."
    return StatusTable("Devices", caption, ["Device", "Contact", "Tier", "Version", *counts], rows, 2)


def steps_table(status: Status) -> StatusTable:
    rows = [[step.reason, step.command] for step in status.next_steps]
    return StatusTable("Next steps", "Run a command on the server.", ["Aim", "Command"], rows, 2)


def _pending(status: Status) -> StatusTable:
    def text(number: int, batch: Batch) -> str:
        came = f", from {_date(batch.time)}" if batch.time else ""
        classes = f" Classes: {listing(batch.classes)}." if batch.classes else ""
        is_listed = batch.state in ("held", "set aside")
        files = f" In that client's folder, {REVIEW_FOLDER}/batch-{number}.txt lists the files." * is_listed
        return f"{batch.state.capitalize()}: {batch.contents()}{came}. {batch.reason}{classes}{files}"

    rows = [
        [str(number), text(number, batch)]
        for number, batch in reversed(status.batches.items())
        if batch.is_pending or batch.state == "to remove"
    ]
    caption = "A photo that is moved to another class leaves its batch, and is learnt with no command."
    return StatusTable("Batches that wait", caption, ["Batch", "State"], rows, 2)


def _classes(status: Status) -> StatusTable:
    former = status.former_names.items()
    kinds = {
        "Known": status.classes,
        "No photos left": status.classes_without_photos,
        "Renamed": [f"{old} → {new}" for old, new in former if new],
        "Retired": [old for old, new in former if not new],
    }
    rows = [[kind, ", ".join(names)] for kind, names in kinds.items() if names]
    return StatusTable("Classes", "Folders with former names go on working.", ["Kind", "Names"], rows, 2)


def _answers(status: Status) -> StatusTable:
    tiers = status.versions[status.version].tiers if status.version else []
    rows = [
        [
            str(index),
            _percent(tier.accuracy),
            interval_text(percent_interval(round(tier.accuracy * tier.images / 100), tier.images)),
            _percent(tier.sure),
            _percent(tier.right_when_sure),
        ]
        for index, tier in enumerate(tiers)
        if tier.images and tier.accuracy is not None
    ]
    caption = "In percent, on held-out images. An uncalibrated tier is never sure, and has dashes."
    headers = ["Tier", "Accuracy", "95% interval", "Sure", "Right when sure"]
    return StatusTable("Answers of the version in service", caption, headers, rows)


def _comparisons(status: Status) -> StatusTable:
    judged = [(number, version) for number, version in _latest(status) if version.gate][:_COMPARED]
    rows = [
        [
            str(number),
            str(version.parent),
            str(tier),
            f"{old.images:,}",
            _percent(old.before),
            _percent(old.after),
        ]
        for number, version in judged
        for tier, verdict in enumerate(version.gate)
        for old in verdict.comparisons[:1]
    ]
    caption = (
        "Accuracy in percent, of both versions on the same held-out images, among the older one's classes."
    )
    headers = ["Version", "Against", "Tier", "Images", "Before", "After"]
    return StatusTable("Versions on the same images", caption, headers, rows)


def _accuracy(status: Status) -> StatusTable:
    def score(tier: TierScore) -> str:
        return _NONE if tier.accuracy is None else f"{tier.accuracy:.1f} ({tier.images:,})"

    scored = [(number, version) for number, version in _latest(status) if version.tiers]
    rows = [
        [
            f"{number}{f', without {listing(version.absent)}' * bool(version.absent)}",
            *map(score, version.tiers),
        ]
        for number, version in scored
        if version.outcome == "accepted"
    ]
    tiers = [f"Tier {tier}" for tier in range(len(scored[0][1].tiers) if scored else 0)]
    caption = (
        "In percent, of so many held-out images. The images differ between versions, so rows do not compare."
    )
    return StatusTable("Accuracy by tier", caption, ["Version", *tiers], rows)


def _by_site(status: Status) -> StatusTable:
    served = [(n, version) for n, version in _latest(status) if version.outcome == "accepted"][:4]
    rows = [
        [
            device.name,
            str(tier),
            *(_percent(version.tiers[tier].by_site.get(device.name)) for _, version in served),
        ]
        for device in status.devices
        for tier in range(len(served[0][1].tiers) if served else 0)
        if any(device.name in version.tiers[tier].by_site for _, version in served)
    ]
    caption = "Each site scores its own tier and the smaller ones, on its own held-out images."
    return StatusTable("Accuracy by site", caption, ["Site", "Tier", *(f"v{n}" for n, _ in served)], rows)


def _decisions(status: Status) -> StatusTable:
    def text(version: Version) -> str:
        parts = [f"{n} of {status.batches[n].site}" for n in version.batches or version.removed]
        what = f", {'without' if version.removed else 'with'} batch {listing(parts)}" if parts else ""
        return f"{version.outcome.capitalize()}{what}. {version.reason}"

    rows = [[str(number), text(version)] for number, version in _latest(status)]
    caption = f"The last {LATEST_SHOWN}. The JSON has the earlier ones, and every comparison."
    return StatusTable("The gate's decisions", caption, ["Version", "Decision"], rows, 2)


def _latest(status: Status) -> list[tuple[int, Version]]:
    return sorted(status.versions.items(), key=lambda item: -item[0])[:LATEST_SHOWN]


def _contact(device: DeviceStatus) -> str:
    if device.is_connected:
        return "connected"
    return f"away since {_date(device.last_contact)}" if device.last_contact else "never"


def _date(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def _percent(value: float | None) -> str:
    return _NONE if value is None else f"{value:.1f}"
