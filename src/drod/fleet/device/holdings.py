"""The images that a client brings."""

from typing import Protocol

import numpy as np

from drod._utils.display import Display
from drod.data import Stream, load_dataset
from drod.data.formats import open_source
from drod.data.stream import HeldOut
from drod.fleet.laying_out import lay_out
from drod.fleet.wire import Census, Plan
from drod.settings.data import DataSettings


class Holdings(Protocol):
    def census(self) -> Census: ...

    def stream(self, plan: Plan, earlier: HeldOut | None) -> Stream:
        """With one client."""


class OwnImages:
    def __init__(self, settings: DataSettings, display: Display) -> None:
        # A client may well have test images of a class that only others can teach.
        self._dataset = load_dataset(settings, display, open_source(settings, Display()).classes)
        self._validation = settings.validation
        for note in self._dataset.notes:
            display.note(note)

    def census(self) -> Census:
        dataset, train = self._dataset, self._dataset.train

        def names(labels: np.ndarray) -> tuple[str, ...]:
            return tuple(dataset.classes[label] for label in np.unique(labels))

        tasks = {name: names(train.labels[train.tasks == task]) for task, name in enumerate(dataset.tasks)}
        return Census(
            classes=names(train.labels),
            tasks={name: classes for name, classes in tasks.items() if classes},
            fingerprint=dataset.fingerprint,
        )

    def stream(self, plan: Plan, earlier: HeldOut | None) -> Stream:
        return lay_out(self._dataset, plan, self._validation, earlier)
