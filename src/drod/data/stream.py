"""A dataset laid out for one run: tasks in order, each shared among the clients, and images to score."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from drod._utils.errors import DrodError, listing
from drod._utils.seeds import generator
from drod.data import cache
from drod.data.dataset import Dataset, Images, Integers, Mask, Split
from drod.data.holdout import hold_out
from drod.data.partition import (
    dirichlet_owners,
    idle_clients_warning,
    iid_owners,
    natural_owners,
    positions_of,
)
from drod.data.tasks import divide_classes, order_classes
from drod.settings import Settings

MAX_SHARDS = 2_000_000

Tasks = tuple[tuple[int, ...], ...]


class HeldOut(NamedTuple):
    """A stream's scored images, their labels, and each task's rows of them."""

    images: Images
    labels: Integers
    by_task: tuple[Integers, ...]


@dataclass(frozen=True, eq=False)
class Stream:
    classes: tuple[str, ...]
    """In the head's order, which is the order of first arrival."""
    tasks: Tasks
    """Each task's classes, as places in the head. Tasks that the data names may share classes."""
    images: Images
    """[N, S, S, 3]: the dataset's training images, not a copy. Those held out are in no shard."""
    labels: Integers
    """[N] places in the head."""
    shards: tuple[tuple[Integers, ...], ...]
    """`shards[task][client]` indexes `images`, and may be empty. Ids follow `fleet.members()`."""
    scored_images: Images
    """[M, S, S, 3]"""
    scored_labels: Integers
    """[M] places in the head."""
    scored_by_task: tuple[Integers, ...]
    """For each task, indices into the scored images: never empty, and overlapping only if tasks do."""
    scored_on: Literal["test", "validation"]
    fingerprint: str
    """The dataset's own, which no seed changes. With the settings, it determines all the rest."""
    warnings: tuple[str, ...]


def make_stream(dataset: Dataset, settings: Settings, known_classes: tuple[str, ...] = ()) -> Stream:
    """Lay out `dataset`. The `known_classes` of a run being extended keep their places in the head."""
    train = dataset.train
    classes = _head_order(dataset, settings, known_classes)
    place = {name: index for index, name in enumerate(classes)}
    to_head = np.array([place[name] for name in dataset.classes], np.int64)
    labels = to_head[train.labels]
    tasks, task_of = _tasks(dataset, labels, settings)

    held = validation_mask(train, settings.data.validation)
    if validating := bool(held.any()):
        rows = np.flatnonzero(held)
        scored = Split(cache.gather([(train.images, rows)]), train.labels[rows], train.keys[rows])
        scored_tasks = None if train.tasks is None else train.tasks[rows]
    else:
        scored, scored_tasks = dataset.test, dataset.test.tasks
    scored_on: Literal["test", "validation"] = "validation" if validating else "test"
    scored_labels = to_head[scored.labels]
    scored_by_task = scored_rows(scored_labels, scored_tasks, tasks, len(classes))
    for number, (task, indices) in enumerate(zip(tasks, scored_by_task, strict=True), 1):
        if not len(indices):
            raise DrodError(
                f"Task {number} cannot be scored: there is no {scored_on} image of "
                f"{listing(classes[label] for label in task)}. Add images, or lower data.tasks."
            )

    # Ordering by content makes every draw independent of the order in which the source lists images.
    by_content = np.lexsort((labels, train.keys))
    kept = by_content[~held[by_content]]
    shards = _shards(
        [kept[own] for own in positions_of(task_of[kept], len(tasks))], labels, dataset, settings
    )
    warnings = (
        _own_tasks_warning(dataset, settings),
        _own_clients_warning(dataset, settings),
        idle_clients_warning(shards, list(settings.fleet.members())),
        _unscored_warning(classes, tasks, scored_labels, scored_on),
    )
    return Stream(
        classes=classes,
        tasks=tasks,
        images=train.images,
        labels=labels,
        shards=shards,
        scored_images=scored.images,
        scored_labels=scored_labels,
        scored_by_task=scored_by_task,
        scored_on=scored_on,
        fingerprint=dataset.fingerprint,
        warnings=tuple(filter(None, warnings)),
    )


def _head_order(dataset: Dataset, settings: Settings, known: tuple[str, ...]) -> tuple[str, ...]:
    order = order_classes(dataset.classes, settings, known)
    if dataset.train.tasks is None:
        return order
    first_task = np.full(len(dataset.classes), len(dataset.tasks))
    np.minimum.at(first_task, dataset.train.labels, dataset.train.tasks)
    arrival = dict(zip(dataset.classes, first_task.tolist(), strict=True))
    return (*known, *sorted(order[len(known) :], key=arrival.__getitem__))


def _tasks(dataset: Dataset, labels: Integers, settings: Settings) -> tuple[Tasks, Integers]:
    """Each task's classes, and the task of each training image [N]."""
    if (named := dataset.train.tasks) is not None:
        members = positions_of(named, len(dataset.tasks))
        return tuple(tuple(np.unique(labels[own]).tolist()) for own in members), named
    tasks = divide_classes(np.unique(labels).tolist(), settings.data.tasks)
    task_of_class = np.zeros(labels.max() + 1, np.int64)
    for task, classes in enumerate(tasks):
        task_of_class[list(classes)] = task
    return tasks, task_of_class[labels]


def validation_mask(train: Split, share: float) -> Mask:
    if share == 0:
        return np.zeros(len(train.labels), bool)
    held = hold_out(train, share, "validation")
    if not held.any():
        raise DrodError("No class has a training image to spare for validation. Set data.validation to 0.")
    return held


def scored_rows(labels: Integers, named: Integers | None, tasks: Tasks, classes: int) -> tuple[Integers, ...]:
    """An image counts for the task that it names, if that has its class, and else for all that have it."""
    of_class = positions_of(labels, classes)
    candidates = [np.sort(np.concatenate([of_class[label] for label in task])) for task in tasks]
    if named is None:
        return tuple(candidates)
    claimed = np.zeros(len(labels), bool)
    for task, indices in enumerate(candidates):
        claimed[indices[named[indices] == task]] = True
    own = [indices[(named[indices] == task) | ~claimed[indices]] for task, indices in enumerate(candidates)]
    return tuple(mine if len(mine) else all_ for mine, all_ in zip(own, candidates, strict=True))


def _shards(
    by_task: list[Integers], labels: Integers, dataset: Dataset, settings: Settings
) -> tuple[tuple[Integers, ...], ...]:
    data, clients = settings.data, len(settings.fleet.members())
    if len(by_task) * clients > MAX_SHARDS:
        raise DrodError(
            f"{len(by_task):,} tasks times {clients:,} clients is over the limit of {MAX_SHARDS:,}. "
            "Lower data.tasks or fleet.clients."
        )
    named = natural_owners(dataset, settings) if data.partition == "natural" else None
    shards = []
    for task, indices in enumerate(by_task):
        rng = generator(settings.seed, "partition", task)
        if named is not None:
            owners = named[indices]
        elif data.partition == "dirichlet":
            owners = dirichlet_owners(labels[indices], clients, data.alpha, rng)
        else:
            owners = iid_owners(labels[indices], clients, rng)
        shards.append(tuple(indices[own] for own in positions_of(owners, clients)))
    return tuple(shards)


def _own_tasks_warning(dataset: Dataset, settings: Settings) -> str | None:
    if not dataset.tasks or settings.data.tasks == len(dataset.tasks):
        return None
    return f"The data names its own {len(dataset.tasks)} tasks, which take the place of data.tasks."


def _own_clients_warning(dataset: Dataset, settings: Settings) -> str | None:
    if not dataset.clients or settings.data.partition == "natural":
        return None
    return "The data names its clients, but is shared out at random. To use them, set data.partition=natural."


def _unscored_warning(classes: tuple[str, ...], tasks: Tasks, scored: Integers, scored_on: str) -> str | None:
    unscored = sorted(set().union(*tasks) - set(np.unique(scored).tolist()))
    if not unscored:
        return None
    return f"These classes have no {scored_on} images to score: {listing(classes[c] for c in unscored)}."
