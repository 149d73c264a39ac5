"""A client's images: its own dataset, or under `drod fleet local` its partition of the server's."""

from pathlib import Path
from typing import Protocol

import numpy as np

from drod._utils.display import Display
from drod.data import Scenario, load_dataset
from drod.data.formats import open_source
from drod.data.scenario import HeldOut, list_classes, split_by_task
from drod.fleet.wire import ClassList, Plan
from drod.runs.array_file import read_arrays, write_arrays
from drod.runs.extension.scenario import after_earlier_tasks
from drod.settings.data import DataSettings

PARTITION_FILE = "share.safetensors"
PARTITION_FORMAT = 1


class ClientData(Protocol):
    class_list: ClassList

    def scenario(self, plan: Plan, earlier: HeldOut | None) -> Scenario:
        """The images by task. `earlier` is what this client held out in a run that `plan` extends."""


class OwnDataset:
    def __init__(self, settings: DataSettings, display: Display) -> None:
        # A client may well have test images of a class that only others can teach.
        self._dataset = load_dataset(settings, display, open_source(settings, Display()).classes)
        self._validation = settings.validation
        for note in self._dataset.notes:
            display.note(note)
        classes, tasks = list_classes(self._dataset)
        self.class_list = ClassList(classes=classes, tasks=tasks, fingerprint=self._dataset.fingerprint)

    def scenario(self, plan: Plan, earlier: HeldOut | None) -> Scenario:
        new = split_by_task(self._dataset, plan.new_tasks(), self._validation)
        return after_earlier_tasks(new, plan.tasks[: plan.first_task], earlier)


class Partition:
    """It lists no classes and holds nothing out, because a local fleet's server has all the data."""

    class_list = ClassList()

    def __init__(self, folder: Path) -> None:
        self._header, self._arrays = read_arrays(
            folder / PARTITION_FILE, PARTITION_FORMAT, "Repeat the command."
        )

    def scenario(self, plan: Plan, earlier: HeldOut | None) -> Scenario:
        images, labels = self._arrays["images"], self._arrays["labels"]
        shards = np.split(np.arange(len(labels)), np.cumsum(self._header["sizes"])[:-1])
        return Scenario(
            classes=plan.classes,
            tasks=plan.tasks,
            images=images,
            labels=labels,
            shards=tuple((rows,) for rows in shards),
            scored_images=images[:0],
            scored_labels=labels[:0],
            scored_by_task=(labels[:0],) * len(shards),
            scored_on="test",
            fingerprint="",
            warnings=(),
        )


def write_partition(folder: Path, scenario: Scenario, client: int) -> None:
    shards = [task[client] for task in scenario.shards]
    rows = np.concatenate(shards)
    arrays = {"images": np.ascontiguousarray(scenario.images[rows]), "labels": scenario.labels[rows]}
    write_arrays(folder / PARTITION_FILE, PARTITION_FORMAT, {"sizes": list(map(len, shards))}, arrays)
