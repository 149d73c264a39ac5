"""What an operator should know and do, in sentences."""

import shlex
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from drod._utils.errors import listing
from drod.fleet import gate
from drod.fleet.server_app.client_manager import KnownClient
from drod.fleet.service.policy import (
    MISSES_IN_A_ROW,
    awaited_judges,
    noisy_contributors,
    photos_short_of_noise,
    rebuilds,
)
from drod.fleet.service.record import ServiceRecord
from drod.privacy.thresholds import FEWEST_FROM_CLIENT, FEWEST_IN_ROW
from drod.results.labels import counted

Clients = Mapping[str, KnownClient]
Roster = Mapping[str, int]

# A client connects anew whenever it has news, and a restart takes a moment.
_SECONDS_AWAY = 120


class Step(NamedTuple):
    reason: str
    command: str


def waits_for_clients(record: ServiceRecord, roster: Roster, clients: Clients) -> Iterator[str]:
    """A sentence for each update that cannot start yet."""
    present = {
        name: client.report for name, client in clients.items() if client.is_connected and name in roster
    }
    if judges := awaited_judges(record, roster, present):
        yield f"Updates wait for {listing(judges)}, without whose images the gate cannot judge them."
    for number, absent in _totals_lacking_clients(record, roster, present).items():
        yield f"Batch {number} and the others in its total wait for {listing(absent)}."
    for tier, rebuild in rebuilds(record, roster, present.values()).items():
        if (absent := sorted(rebuild.sites - present.keys())) and not rebuild.revoked:
            yield f"The totals of tier {tier} must be made anew, which waits for {listing(absent)}."
    if record.privacy.adds_noise and any(report.steps or report.ready for report in present.values()):
        sites = noisy_contributors(record, roster, present)
        if (short := photos_short_of_noise(record, (present[site] for site in sites))) > 0:
            yield f"An update waits until its photos outweigh its noise, which takes up to {short:,} more."
    minimum = record.privacy.min_clients if record.privacy.secure_aggregation else 0
    for tier, enrolled in sorted(Counter(roster.values()).items()):
        ready = [
            name for name, report in present.items() if tier in (*report.ready, *report.retries.values())
        ]
        if 0 < len(ready) < minimum and not (record.privacy.adds_noise and enrolled >= minimum):
            way_out = f" That tier has only {enrolled}, so enrol more in it." if enrolled < minimum else ""
            yield (
                f"An update waits for more contributors: a secure total takes {minimum} sites of tier "
                f"{tier}, and so far it has the photos of {listing(sorted(ready))}.{way_out}"
            )


def notes(record: ServiceRecord, clients: Clients) -> Iterator[str]:
    """What is as it should be, and yet worth knowing."""
    if record.privacy.adds_noise:
        yield (
            "Under privacy.epsilon no site tests its labels, so no batch is held. The gate alone judges them."
        )
    cover = f"{FEWEST_FROM_CLIENT} new or changed photos"
    cover += f", with {FEWEST_IN_ROW} in each class that they touch," if record.keeps_sums else ""
    for name, client in clients.items():
        if kinds := client.report.waits:
            need = "" if client.report.ready else f" It needs {cover} and --min-photos or --max-wait."
            yield f"{name} has {' and '.join(kinds)} that wait until a secure total hides them.{need}"
        if client.report.erasing:
            yield f"{name} has forgotten photos that wait for the next version."
    if record.in_service and record.memo.aliases != record.kept[record.in_service].aliases:
        yield "Edits to the classes wait for the next version."


def warnings(record: ServiceRecord, roster: Roster, clients: Clients) -> Iterator[str]:
    for name, client in clients.items():
        yield from _of_client(record, name, client)
    late = [name for name, client in clients.items() if client.missed >= MISSES_IN_A_ROW]
    yield from missed_warnings(record, clients, late)
    for number, batch in record.batches.items():
        if batch.state == "held":
            yield f"Batch {number} of {batch.site} is held, since its labels are in doubt. {batch.doubt}"
    if record.in_service and (fallen := gate.fallen_classes(record.versions[record.in_service].gate)):
        yield f"Version {record.in_service} has lost half or more of its right answers for {listing(fallen)}."
    if owed := record.owed_erasure(roster):
        is_stuck = record.inherited and not roster.keys() >= set(owed)
        yield (
            f"The version in service may hold photos that were forgotten at {listing(owed)}, as after a "
            "restore. No device gets it until they are out."
            + (" A revoked site's cannot be: restore a later copy, or start anew." if is_stuck else "")
        )
    for tier, rebuild in rebuilds(record, roster, (client.report for client in clients.values())).items():
        fault = f"Photos must leave tier {tier} whose features are gone, so its totals must be made anew"
        if record.inherited:
            yield (
                f"{fault}. That cannot be done for the run that this service began from. Start a new service."
            )
        elif rebuild.revoked:
            yield (
                f"{fault}, which cannot be done while they have photos of the revoked "
                f"{listing(rebuild.revoked)}."
            )


def next_steps(record: ServiceRecord, roster: Roster, clients: Clients, where: str) -> Iterator[Step]:
    def fleet(command: str, *arguments: object) -> str:
        return shlex.join(["drod", "fleet", command, where, *map(str, arguments)])

    present = [name for name, client in clients.items() if client.is_connected]
    lacking = _totals_lacking_clients(record, roster, present)
    for number, batch in record.batches.items():
        if not batch.is_pending or number != min(record.summed_with(number)):
            continue
        if batch.state == "held":
            yield Step(f"If the labels of batch {number} are right", fleet("retry", number))
        elif batch.state == "set aside":
            yield Step(f"To try batch {number} again", fleet("retry", number))
            yield Step("To put it in service whatever the gate says", fleet("retry", number, "--force"))
        elif batch.awaits and not batch.is_forced:
            yield Step(f"To put batch {number} in service unjudged", fleet("retry", number, "--force"))
        if batch.state != "to retry" or number in lacking or batch.awaits:
            yield Step(f"To give batch {number} up", fleet("discard", number))
    revoked = set(record.owed_erasure(roster)) - roster.keys()
    for rebuild in rebuilds(record, roster, (client.report for client in clients.values())).values():
        revoked.update(rebuild.revoked)
    if revoked and not record.inherited:
        sites = (f"--site={site}" for site in sorted(revoked))
        yield Step(f"To take out the photos of {listing(sorted(revoked))}", fleet("remove", *sites))
    if record.in_service and (empty := record.kept[record.in_service].without_photos):
        command = shlex.join(["drod", "classes", where, *(f"--retire={name}" for name in empty)])
        yield Step("To drop the classes that have no photos left", command)


def missed_warnings(record: ServiceRecord, clients: Clients, late: Collection[str]) -> Iterator[str]:
    """Names each `late` client, with the classes that no other has."""
    held = {name: set(client.report.waiting) for name, client in clients.items()}
    for batch in record.batches.values():
        if batch.site in held and (batch.is_in_model or batch.state == "to retry"):
            held[batch.site] |= batch.classes.keys()
    for name in late:
        elsewhere = {
            label.casefold() for other, classes in held.items() if other != name for label in classes
        }
        own = sorted(label for label in held[name] if label.casefold() not in elsewhere)
        missed = clients[name].missed
        text = f"{name} has missed a deadline{f' in {missed} updates in a row' if missed > 1 else ''}."
        if own:
            text += f" It is the only holder of {listing(own)}. Raise --deadline, or check that device."
        yield text


def holds_withdrawn(record: ServiceRecord, client: KnownClient) -> bool:
    """Whether its model was rolled back, or has photos that were forgotten or removed."""
    version = record.versions.get(client.report.version)
    return bool(version and (version.is_withdrawn or version.outcome == "rolled back"))


def _of_client(record: ServiceRecord, name: str, client: KnownClient) -> Iterator[str]:
    report = client.report
    if client.fault:
        yield f"{name} cannot join. {client.fault}"
    elif (
        client.last_contact and not client.is_connected and time.time() - client.last_contact > _SECONDS_AWAY
    ):
        yield f"{name} is away."
    if holds_withdrawn(record, client):
        yield f"{name} still holds version {report.version}, which was withdrawn."
    if report.folder_fault == "unreadable":
        yield f"{name} cannot list its folder of photos, which may be missing. Its log has the cause."
    if report.folder_fault == "empty":
        yield f"The folder of photos of {name} is empty, though it had some. Check that its disk is mounted."
    if count := report.unusable:
        yield (
            f"{name} has {counted(count, 'file')} that it cannot use, or that lack a class. Its log names "
            "them."
        )


def _totals_lacking_clients(
    record: ServiceRecord, roster: Roster, present: Collection[str]
) -> dict[int, list[str]]:
    """By its first batch, each secure total that is to be retried, with its absent clients."""
    waiting = (
        (number, [site for site in batch.members if site in roster and site not in present])
        for number, batch in record.batches.items()
        if batch.state == "to retry" and batch.total and number == min(record.summed_with(number))
    )
    return {number: absent for number, absent in waiting if absent}
