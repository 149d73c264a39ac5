"""A `Status` as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from drod.exchange.orders import BatchState
from drod.fleet.service.record import Outcome
from drod.fleet.service.status import PRIVATE_COUNTS, Status

Samples = Iterable[tuple[tuple[object, ...], float | None]]

_DEVICE_GAUGES = {
    "connected": ("is_connected", "1 while it is connected."),
    "version": ("version", "The version of its model.onnx."),
    "waiting_photos": ("waiting", "Its photos that are not learnt yet."),
    "learnt_photos": ("learnt", "Its photos in the version in service, with those held out."),
    "set_aside_photos": ("set_aside", "Its photos in batches that are held or set aside."),
    "unusable_files": ("unusable", "Its files that cannot be read, or have no one class."),
    "has_photos": ("offers", "1 if it has photos for an update."),
    "erasure_waits": ("erasure_waits", "1 while the model has photos that were forgotten there."),
    "holds_withdrawn_version": ("holds_withdrawn", "1 if its model was rolled back, or has erased photos."),
    "missed_updates": ("missed", "The updates in a row in which it missed a deadline."),
}


def status_metrics(status: Status) -> bytes:
    return generate_latest(_Collector(status))


@dataclass
class _Collector:
    status: Status

    def collect(self) -> Iterator[Metric]:
        status = self.status
        tiers = list(enumerate(status.versions[status.version].tiers)) if status.version else []
        gate = next((version.gate for version in reversed(status.versions.values()) if version.gate), [])
        outcomes = Counter(version.outcome for version in status.versions.values())
        states = Counter(batch.state for batch in status.batches.values())
        yield _gauge("version", "The version in service, or 0.", (), [((), status.version or 0)])
        yield _gauge(
            "accuracy_ratio",
            "Of the version in service, on the held-out images.",
            ("tier",),
            (((tier,), None if score.accuracy is None else score.accuracy / 100) for tier, score in tiers),
        )
        made = [((), status.versions[status.version].time.timestamp())] if status.version else []
        yield _gauge("version_timestamp_seconds", "When it was made, in Unix time.", (), made)
        yield _gauge("classes", "Those that it can answer with.", (), [((), len(status.classes))])
        owed = [((), len(status.owed_erasure))]
        yield _gauge(
            "sites_owed_erasure", "Those whose forgotten photos a restore may have put in it.", (), owed
        )
        images = (((tier,), score.images) for tier, score in tiers)
        yield _gauge("held_out_images", "Those that its accuracy is of.", ("tier",), images)
        yield _gauge(
            "site_accuracy_ratio",
            "Its accuracy on one site's images.",
            ("tier", "site"),
            (((tier, site), value / 100) for tier, score in tiers for site, value in score.by_site.items()),
        )
        yield _gauge(
            "gate_verdict",
            "1 for each tier's verdict in the gate's last decision.",
            ("tier", "outcome"),
            (((tier, verdict.outcome), 1) for tier, verdict in enumerate(gate)),
        )
        by_outcome = (((outcome,), outcomes[outcome]) for outcome in get_args(Outcome))
        yield _gauge("versions", "Among those that status lists.", ("outcome",), by_outcome)
        yield _gauge(
            "batches",
            "In each state.",
            ("state",),
            (((state,), states[state]) for state in get_args(BatchState)),
        )
        yield _gauge("warnings", "Those that status shows.", (), [((), len(status.warnings))])
        for name, (field, text) in _DEVICE_GAUGES.items():
            values = (((client.name,), getattr(client, field) or 0) for client in status.devices)
            if status.is_private and field in PRIVATE_COUNTS:
                continue
            yield _gauge(f"device_{name}", text, ("device",), values)
        contacts = (
            ((client.name,), client.last_contact.timestamp())
            for client in status.devices
            if client.last_contact
        )
        yield _gauge("device_last_contact_timestamp_seconds", "In Unix time.", ("device",), contacts)


def _gauge(name: str, text: str, labels: tuple[str, ...], samples: Samples) -> Metric:
    gauge = GaugeMetricFamily(f"drod_{name}", text, labels=labels)
    for values, number in samples:
        if number is not None:
            gauge.add_metric(list(map(str, values)), float(number))
    return gauge
