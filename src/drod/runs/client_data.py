"""A client's images: its own dataset, or under `drod fleet local` its partition of the server's."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from drod._utils.display import Display
from drod.data import Scenario, announce, load_dataset
from drod.data.dataset import Dataset, Integers
from drod.data.digests import Digests
from drod.data.formats import open_source
from drod.data.per_photo import load_per_photo
from drod.data.scenario import list_classes, split_by_task
from drod.exchange.messages import ClassList, Plan
from drod.runs.array_file import read_arrays, write_arrays
from drod.runs.extension.scenario import after_earlier_tasks
from drod.runs.held_out import has_held_out, read_held_out, read_seen
from drod.settings.data import DataSettings

PARTITION_FILE = "share.safetensors"
PARTITION_FORMAT = 1


class ClientData(Protocol):
    def scenario(self, plan: Plan, folder: Path, parent: Path | None) -> Scenario:
        """The images by task. The folders are this client's, of the run and of the one that it extends."""

    def class_places(self, plan: Plan, classes: Sequence[str] | None) -> Integers:
        """Where `plan` has each of an earlier run's `classes`, or −1. None is for a run that kept none."""

    def relabelled(self, digests: Digests, labels: Integers) -> Integers:
        """The labels that an earlier run's buffered images now have, or −1 for those that must go."""


class _Dataset:
    """Its classes are never edited, and it knows nothing of earlier runs' images."""

    def class_places(self, plan: Plan, classes: Sequence[str] | None) -> Integers:
        return np.arange(len(plan.classes))

    def relabelled(self, digests: Digests, labels: Integers) -> Integers:
        return labels


class OwnDataset(_Dataset):
    def __init__(self, settings: DataSettings, display: Display, listed: Sequence[str] = ()) -> None:
        """`listed` is `privacy.classes`."""
        if listed:
            self._dataset = load_per_photo(settings, listed, display)
        else:  # a client may well have test images of a class that only others can teach
            self._dataset = load_dataset(settings, display, open_source(settings, Display()).classes)
        self._settings = settings
        self._listed = set(listed)
        self._display = display
        announce(self._dataset, settings.source, display)
        for warning in self._dataset.warnings:
            display.warn(warning)
        classes, tasks = list_classes(self._dataset)
        self.class_list = ClassList(classes=classes, tasks=tasks, fingerprint=self._dataset.fingerprint)

    def scenario(self, plan: Plan, folder: Path, parent: Path | None) -> Scenario:
        earlier_tasks = plan.tasks[: plan.first_task]
        # Version 0.1.0 kept no signatures, and held images out of an extension as out of a first run.
        is_from_first_release = bool(parent) and has_held_out(folder) and not read_seen(folder)
        learnt = [plan.classes[label] for task in earlier_tasks for label in task]
        dataset = self._dataset_for(plan, () if is_from_first_release else learnt)
        scenario = after_earlier_tasks(
            split_by_task(dataset, plan.new_tasks(), self._settings.validation),
            earlier_tasks,
            read_held_out(parent) if parent else None,
            read_seen(parent) if parent else None,
        )
        # Such a run stores none now either, so that it is still known when it next resumes.
        return replace(scenario, signatures=None) if is_from_first_release else scenario

    def _dataset_for(self, plan: Plan, learnt: Sequence[str]) -> Dataset:
        """The images as this run divides them, given the classes that earlier runs have `learnt`."""
        if self._dataset.per_photo:  # the server may list classes that this client's own settings lack
            is_listed = self._listed >= set(plan.classes)
            return self._dataset if is_listed else load_per_photo(self._settings, plan.classes, self._display)
        if not learnt:
            return self._dataset
        dataset = load_dataset(self._settings, self._display, self._dataset.classes, learnt)
        if (held := len(dataset.test.labels)) != len(self._dataset.test.labels):
            self._display.note(f"This run holds out {held:,} of the images instead.")
        return dataset


class Partition(_Dataset):
    """It lists no classes and holds nothing out, because a local fleet's server has all the data."""

    class_list = ClassList()

    def __init__(self, folder: Path) -> None:
        self._header, self._arrays = read_arrays(
            folder / PARTITION_FILE, PARTITION_FORMAT, "Repeat the command."
        )

    def scenario(self, plan: Plan, folder: Path, parent: Path | None) -> Scenario:
        images = self._arrays["images"]
        labels = self._arrays["labels"]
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
