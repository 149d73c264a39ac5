"""A continual-learning scenario: tasks in order, each partitioned among clients, and images to score."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal, NamedTuple

import numpy as np

from drod._utils.errors import DrodError, listing
from drod._utils.seeds import generator
from drod.data import cache
from drod.data.dataset import Dataset, Images, Integers, Mask, Seen, Signatures, Split
from drod.data.domains import domains_as_tasks
from drod.data.holdout import hold_out, hold_out_by_hash
from drod.data.mixing import blurred, in_client_orders
from drod.data.names import known_spellings
from drod.data.partition import (
    dirichlet_owners,
    idle_clients_warning,
    iid_owners,
    natural_owners,
    positions_of,
)
from drod.data.per_photo import hashed_owners, listed_tasks
from drod.data.tasks import TaskPlan, Tasks, plan_tasks
from drod.settings import Settings

MAX_SHARDS = 2_000_000


class HeldOut(NamedTuple):
    """A scenario's scored images, their labels, and each task's rows of them."""

    images: Images
    labels: Integers
    by_task: tuple[Integers, ...]
    clients: tuple[str, ...] = ()

    def part(self, which: Mask) -> "HeldOut":
        row_of = np.cumsum(which) - 1
        return HeldOut(
            cache.gather([(self.images, np.flatnonzero(which))]),
            self.labels[which],
            tuple(row_of[rows[which[rows]]] for rows in self.by_task),
            tuple(compress(self.clients, which)),
        )


@dataclass(frozen=True, eq=False)
class Scenario:
    classes: tuple[str, ...]
    """In the head's order, which is the order of first arrival."""
    tasks: Tasks
    images: Images
    """[N, S, S, 3]: the dataset's training images, not a copy. Those held out are in no shard."""
    labels: Integers
    """[N] places in the head, or −1 for a class that the run lacks."""
    shards: tuple[tuple[Integers, ...], ...]
    """`shards[task][client]` indexes `images`, and may be empty. Ids follow `fleet.members()`."""
    scored_images: Images
    """[M, S, S, 3]"""
    scored_labels: Integers
    """[M] places in the head."""
    scored_by_task: tuple[Integers, ...]
    """For each task, indices into the scored images. They overlap only if tasks do."""
    scored_on: Literal["test", "validation"]
    fingerprint: str
    """The dataset's own, which no seed changes. With the settings, it determines all the rest."""
    warnings: tuple[str, ...]
    task_names: tuple[str, ...] = ()
    """Of the last tasks, if the data names them."""
    pooled_tasks: int = 1
    """How many tasks' rounds a task gets, under a method that trains on all of them at once."""
    signatures: Signatures | None = None
    scored_signatures: Signatures | None = None
    """[N] and [M]. In an extension, the latter are only those of the new data."""
    seen_before: Seen | None = None
    scored_clients: tuple[str, ...] = ()
    """[M] the client that each scored image names, or "". Empty if the data names no clients."""
    per_photo: bool = False
    """As the dataset's."""
    dataset: Dataset | None = None
    """The one that `images` are the training split of, if this machine has read one."""

    @property
    def largest_shard(self) -> int:
        return max(len(shard) for task in self.shards for shard in task)

    @property
    def held_out(self) -> HeldOut:
        return HeldOut(self.scored_images, self.scored_labels, self.scored_by_task, self.scored_clients)

    def with_held_out(self, held_out: HeldOut) -> "Scenario":
        images, labels, by_task, clients = held_out
        return replace(
            self, scored_images=images, scored_labels=labels, scored_by_task=by_task, scored_clients=clients
        )

    def seen(self) -> Seen | None:
        """None if this machine has no training images of its own."""
        if self.signatures is None or self.scored_signatures is None:
            return None
        rows = np.concatenate([shard for task in self.shards for shard in task])
        own = Seen(self.signatures[np.sort(rows)], self.scored_signatures)
        return (
            Seen(*map(np.concatenate, zip(self.seen_before, own, strict=True))) if self.seen_before else own
        )


def make_scenario(dataset: Dataset, settings: Settings, known_classes: tuple[str, ...] = ()) -> Scenario:
    """Split a whole dataset into tasks and among simulated clients.

    The `known_classes` of a run being extended keep their places in the head.
    """
    if settings.data.scenario == "domain":
        dataset = domains_as_tasks(dataset, settings)
    taught, named = list_classes(dataset)
    if dataset.per_photo:
        plan = listed_tasks(settings, known_classes)
    else:  # all of a small update can be held out, and its task then only replays the buffers
        plan = plan_tasks(dataset.classes, set(taught or dataset.classes), named, settings, known_classes)
    scenario = split_by_task(dataset, plan, settings.data.validation)
    if dataset.per_photo and taught and not scenario.largest_shard:
        raise DrodError(
            f"No training image of {settings.data.source} has a class in privacy.classes. It is read as "
            f"{dataset.layout}, with {listing(taught)}. List those, or set data.layout."
        )
    for number, (task, rows) in enumerate(zip(plan.tasks, scenario.scored_by_task, strict=True), 1):
        if not len(rows) and not known_classes:
            raise DrodError(
                f"Task {number} cannot be scored: there is no {scenario.scored_on} image of "
                f"{listing(plan.classes[label] for label in task)}. Add images, or lower data.tasks."
            )
    shards = _partition([rows for (rows,) in scenario.shards], scenario, dataset, settings)
    warnings = (
        *dataset.warnings,
        *(scenario.warnings if dataset.per_photo else ()),
        _own_tasks_warning(dataset, settings),
        _own_clients_warning(dataset, settings),
        None if known_classes else idle_clients_warning(shards, list(settings.fleet.members())),
        _unscored_warning(plan, len(known_classes), scenario.scored_labels, scenario.scored_on),
    )
    return replace(scenario, shards=shards, warnings=tuple(filter(None, warnings)))


def list_classes(dataset: Dataset) -> tuple[tuple[str, ...], dict[str, tuple[str, ...]]]:
    """The classes that have training images, and those of each task that the data names."""
    train = dataset.train

    def names(labels: Integers) -> tuple[str, ...]:
        return tuple(dataset.classes[label] for label in np.unique(labels))

    by_task = [] if train.tasks is None else positions_of(train.tasks, len(dataset.tasks))
    named = {dataset.tasks[task]: names(train.labels[rows]) for task, rows in enumerate(by_task) if len(rows)}
    return names(train.labels), named


def split_by_task(dataset: Dataset, plan: TaskPlan, validation: float) -> Scenario:
    """The scenario of one client that holds all of `dataset`. Classes outside `plan` are left out."""
    place = {name: index for index, name in enumerate(plan.classes)}
    spelled = known_spellings(dataset.classes, plan.classes)
    to_head = np.array([place.get(spelled[name], -1) for name in dataset.classes], np.int64)
    train = dataset.train
    labels, held = to_head[train.labels], _validation_mask(train, validation, dataset.per_photo)

    scored, candidates = (train, held) if validation else (dataset.test, True)
    rows = np.flatnonzero(candidates & (to_head[scored.labels] >= 0))
    scored_labels = to_head[scored.labels[rows]]
    owners = [] if scored.clients is None else scored.clients[rows].tolist()

    # Ordering by content makes every draw independent of the order in which the source lists images.
    by_content = np.lexsort((labels, train.keys))
    kept = by_content[~held[by_content]]
    task_of = _assign_tasks(labels, _named_tasks(train, dataset, plan), plan)[kept]
    left_out = np.union1d(train.labels[kept[task_of < 0]], np.flatnonzero(to_head < 0)).tolist()
    lacking = "privacy.classes does not list" if dataset.per_photo else "No task of this run has"
    warning = (
        f"{lacking} these classes, so their images are left out: "
        f"{listing(dataset.classes[label] for label in left_out)}. A later extension can teach them."
    )
    return Scenario(
        classes=plan.classes,
        tasks=plan.tasks,
        images=train.images,
        labels=labels,
        shards=tuple((kept[own],) for own in positions_of(task_of, len(plan.tasks))),
        scored_images=scored.images
        if len(rows) == len(scored.labels)
        else cache.gather([(scored.images, rows)]),
        scored_labels=scored_labels,
        scored_by_task=_scored_rows(scored_labels, _named_tasks(scored, dataset, plan)[rows], plan),
        scored_on="validation" if validation else "test",
        fingerprint=dataset.fingerprint,
        warnings=(warning,) if left_out else (),
        task_names=plan.names,
        signatures=train.signatures,
        scored_signatures=None if scored.signatures is None else scored.signatures[rows],
        scored_clients=tuple((*dataset.clients, "")[client] for client in owners),
        per_photo=dataset.per_photo,
        dataset=dataset if len(train.labels) else None,
    )


def pool_tasks(scenario: Scenario, first: int) -> Scenario:
    """Join the tasks from `first` on into one. Each client keeps the images that it had in them."""
    tasks, shards, scored = scenario.tasks, scenario.shards, scenario.scored_by_task
    return replace(
        scenario,
        tasks=(*tasks[:first], tuple(sorted(set().union(*tasks[first:])))),
        shards=(*shards[:first], tuple(map(np.concatenate, zip(*shards[first:], strict=True)))),
        scored_by_task=(*scored[:first], np.unique(np.concatenate(scored[first:]))),
        task_names=(),
        pooled_tasks=scenario.pooled_tasks * len(tasks[first:]),
    )


def class_counts(scenario: Scenario) -> Iterator[Integers]:
    """For each client, how many training images it has of each class, over all tasks."""
    for shards in zip(*scenario.shards, strict=True):
        yield np.bincount(scenario.labels[np.concatenate(shards)], minlength=len(scenario.classes))


def _named_tasks(split: Split, dataset: Dataset, plan: TaskPlan) -> Integers:
    """The task of `plan` that the data names for each image [N], or −1."""
    if split.tasks is None:
        return np.full(len(split.labels), -1)
    number = {name: task for task, name in enumerate(plan.names)}
    return np.array([*(number.get(name, -1) for name in dataset.tasks), -1], np.int64)[split.tasks]


def _assign_tasks(labels: Integers, named: Integers, plan: TaskPlan) -> Integers:
    """Each image's task [N]: the `named` one if that has its class, else the first that has, else −1."""
    size = len(plan.classes) + 1  # the last place is for the label −1
    first = np.full(size, -1)
    for task, classes in reversed(list(enumerate(plan.tasks))):
        first[list(classes)] = task
    pairs = [task * size + label for task, classes in enumerate(plan.tasks) for label in classes]
    return np.where(np.isin(named * size + labels, pairs), named, first[labels])


def _validation_mask(train: Split, share: float, per_photo: bool) -> Mask:
    if share == 0:
        return np.zeros(len(train.labels), bool)
    if per_photo:
        return hold_out_by_hash(train, share, "validation")
    held = hold_out(train, share, "validation")
    if not held.any():
        raise DrodError("No class has a training image to spare for validation. Set data.validation to 0.")
    return held


def _scored_rows(labels: Integers, named: Integers, plan: TaskPlan) -> tuple[Integers, ...]:
    """Each task's rows. An image counts for its `named` task if that has its class, else for all that do."""
    of_class = positions_of(labels, len(plan.classes))
    candidates = [np.sort(np.concatenate([of_class[label] for label in task])) for task in plan.tasks]
    claimed = np.zeros(len(labels), bool)
    for task, indices in enumerate(candidates):
        claimed[indices[named[indices] == task]] = True
    own = [indices[(named[indices] == task) | ~claimed[indices]] for task, indices in enumerate(candidates)]
    return tuple(mine if len(mine) else all_ for mine, all_ in zip(own, candidates, strict=True))


def _partition(
    by_task: list[Integers], scenario: Scenario, dataset: Dataset, settings: Settings
) -> tuple[tuple[Integers, ...], ...]:
    data, clients, labels = settings.data, len(settings.fleet.members()), scenario.labels
    if len(by_task) * clients > MAX_SHARDS:
        raise DrodError(
            f"{len(by_task):,} tasks times {clients:,} clients is over the limit of {MAX_SHARDS:,}. "
            "Lower data.tasks or fleet.clients."
        )
    named = natural_owners(dataset, settings) if data.partition == "natural" else None
    shards = []
    for task, indices in enumerate(blurred(by_task, labels, settings)):
        rng = generator(settings.seed, "partition", task)
        if named is not None:
            owners = named[indices]
        elif dataset.per_photo:
            owners = hashed_owners(dataset.train.keys[indices], labels[indices], scenario.classes, settings)
        elif data.partition == "dirichlet":
            owners = dirichlet_owners(labels[indices], clients, data.alpha, rng)
        else:
            owners = iid_owners(labels[indices], clients, rng)
        shards.append(tuple(indices[own] for own in positions_of(owners, clients)))
    return in_client_orders(shards, settings)


def _own_tasks_warning(dataset: Dataset, settings: Settings) -> str | None:
    if not dataset.tasks or settings.data.tasks == len(dataset.tasks) or settings.data.scenario == "domain":
        return None
    return f"The data names its own {len(dataset.tasks)} tasks, which take the place of data.tasks."


def _own_clients_warning(dataset: Dataset, settings: Settings) -> str | None:
    if not dataset.clients or settings.data.partition == "natural":
        return None
    return "The data names its clients, but is shared out at random. To use them, set data.partition=natural."


def _unscored_warning(plan: TaskPlan, known: int, scored: Integers, scored_on: str) -> str | None:
    unscored = sorted(set().union(*plan.tasks) - {*range(known), *np.unique(scored).tolist()})
    if not unscored:
        return None
    return f"These classes have no {scored_on} images to score: {listing(plan.classes[c] for c in unscored)}."
