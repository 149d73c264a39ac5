"""What an operator can order. Each command only changes the record, which a server follows when it runs."""

from collections.abc import Collection, Mapping, Sequence

from drod._utils.errors import DrodError, listing, suggestion
from drod.data.aliases import ClassMap, with_edits
from drod.fleet.service.policy import rebuilds
from drod.fleet.service.reconcile import part_total
from drod.fleet.service.record import Batch, ServiceFolder, ServiceRecord
from drod.results.schema import read_results

_PENDING = ("set aside", "held", "to retry")


def roll_back(folder: ServiceFolder, version: int | None) -> int:
    """Returns the version that is now in service. None stands for the last before the present one."""
    with folder.editing() as record:
        earlier = sorted(record.kept)[:-1]
        if not earlier:
            raise DrodError("No earlier version is kept, so there is none to return to.")
        version = earlier[-1] if version is None else version
        if version not in earlier:
            fault = "is in service already" if version == record.in_service else "is not kept"
            raise DrodError(f"Version {version} {fault}. Choose from: {listing(earlier)}.")
        for number in [number for number in record.kept if number > version]:
            del record.kept[number]
        for number, later in record.versions.items():
            if number > version and later.outcome == "accepted":
                later.outcome = "rolled back"
        for batch in record.batches.values():
            if batch.is_in_model and batch.version > version:
                batch.set_aside(f"Rolled back to version {version}.")
        if record.memo.aliases != record.kept[version].aliases:
            record.set_aliases(record.kept[version].aliases)
            for number, batch in record.batches.items():
                if record.is_exact and batch.total and batch.is_pending:  # its rows have the later names
                    part_total(record, number)
    return version


def retry(folder: ServiceFolder, numbers: Sequence[int], force: bool) -> None:
    with folder.editing() as record:
        for batch in _chosen(record, numbers, _PENDING):
            if batch.site not in record.roster() and not batch.total:
                raise DrodError(f"Only {batch.site} has these photos, and it is revoked.")
            batch.state = "to retry"
            batch.is_forced = force or batch.is_restored
            batch.awaits = []


def discard(folder: ServiceFolder, numbers: Sequence[int]) -> None:
    with folder.editing() as record:
        for batch in _chosen(record, numbers, _PENDING):
            batch.state = "discarded"
            batch.is_restored = False


def edit_classes(
    folder: ServiceFolder, rename: Mapping[str, str], retire: Collection[str]
) -> tuple[str, ...]:
    """Returns the classes that the next version will have."""
    with folder.editing() as record:
        if not record.in_service:
            raise DrodError("No version is in service yet, so there is no class to edit.")
        classes = read_results(folder.version(record.in_service)).classes
        record.set_aliases(with_edits(record.memo.aliases, classes, rename, retire))
    return ClassMap.of(classes, record.memo.aliases).classes


def remove(folder: ServiceFolder, numbers: Sequence[int], sites: Sequence[str]) -> list[int]:
    """Mark learnt batches, and all those of `sites`, to be taken out of the model. Returns their numbers."""
    with folder.editing() as record:
        roster = record.roster()
        if not record.keeps_sums:
            raise DrodError(
                "Trained weights cannot forget a batch exactly. Roll back to a version before it, "
                "and retry the good batches that came after."
            )
        if record.privacy.adds_noise or (record.privacy.is_on and (numbers or roster.keys() & sites)):
            raise DrodError(
                "Taking a batch out needs its site's own sums, which privacy.secure_aggregation and "
                "privacy.epsilon keep from the server. Roll back to a version before it, and retry the good "
                "batches that came after. Or run drod forget on that site."
            )
        chosen = _chosen(record, numbers, ("learnt", "to remove")) if numbers or not sites else []
        if any(batch.erases for batch in chosen):
            raise DrodError("That batch took forgotten photos out of the model, and they must not return.")
        for site in sites:
            if record.inherited:
                raise DrodError(
                    "This service began from a run whose photos are in no batch, so a whole site cannot be "
                    "taken out. Name its batches instead."
                )
            if site not in (learnt := {batch.site for batch in record.batches.values() if batch.is_in_model}):
                raise DrodError(f"The model has no photos of {site}. {suggestion(site, sorted(learnt))}")
            numbers = [*numbers, *(n for n, batch in record.batches_of(site).items() if batch.is_in_model)]
        for number in numbers:
            record.batches[number].state = "to remove"
        if not (record.inherited or any(b.state == "learnt" and b.classes for b in record.batches.values())):
            raise DrodError("That would leave the model no photos. Start again with another --out.")
        why = "A revoked site's photos are taken out by adding up the rest of its tier again"
        for rebuild in rebuilds(record, roster, ()).values():
            if rebuild.leaving and record.inherited:
                raise DrodError(f"{why}, which cannot be done for the run that this service began from.")
            if rebuild.leaving and rebuild.revoked:
                raise DrodError(
                    f"{why}, which needs the revoked {listing(rebuild.revoked)}. Take that out too."
                )
    return sorted(set(numbers))


def _chosen(record: ServiceRecord, numbers: Sequence[int], states: Sequence[str]) -> list[Batch]:
    valid = sorted(number for number, batch in record.batches.items() if batch.state in states)
    choice = f"Choose from: {listing(reversed(valid))}." if valid else f"No batch is {states[0]}."
    if not numbers:
        raise DrodError(f"Name a batch by its number. {choice}")
    for number in numbers:
        if number not in valid:
            fault = f"is not {states[0]}" if number in record.batches else "does not exist"
            raise DrodError(f"Batch {number} {fault}. {choice}")
    return [batch for number in numbers for batch in record.summed_with(number).values()]
