"""A service's secure totals of photos. Each outlasts its update, so that a retry need not ask again."""

from collections.abc import Mapping

from drod.fleet.server_app.totals import StoredTotal, TotalFiles
from drod.fleet.service.record import Batch, ServiceFolder, ServiceRecord


class ServiceTotals:
    """The `Totals` of an update. Other sums are not kept: an update that is cut short is made anew."""

    def __init__(self, service: ServiceFolder, service_id: str, batches: Mapping[int, Batch]) -> None:
        """`batches` are those of the update under way."""
        self._files = TotalFiles(service.path / "totals")
        self._prefix = f"{service_id}-"
        self._batches = batches

    def name_of_photos(self, usual: str, tier: int | None) -> str:
        own = (batch for batch in self._batches.values() if batch.total and tier in (None, batch.tier))
        return next((self._name(batch.total) for batch in own), usual)

    def read(self, name: str) -> StoredTotal | None:
        return self._files.read(name)

    def write(self, name: str, stored: StoredTotal) -> None:
        if stored.total.arrays and name.startswith(self._prefix):
            self._files.write(name, stored)
        else:  # one that could not be opened is asked for again, of the same clients
            self._files.path(name).unlink(missing_ok=True)

    def forget_before(self, elapsed: int) -> None:
        """`prune` goes by the record."""

    def is_stored(self, total: int) -> bool:
        return self._files.path(self._name(total)).exists()

    def prune(self, record: ServiceRecord) -> None:
        """Keep those that a retry or a rollback can need."""
        needed = {
            self._files.path(self._name(batch.total))
            for batch in record.batches.values()
            if batch.is_pending or (batch.is_in_model and not record.is_settled(batch))
        }
        for path in set(self._files.folder.glob("*")) - needed:
            path.unlink()

    def _name(self, total: int) -> str:
        return f"{self._prefix}{total}"
