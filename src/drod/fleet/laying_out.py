"""One machine's images, laid out by the fleet's plan."""

import numpy as np

from drod._utils.errors import listing
from drod.data import Dataset, Split, Stream, cache
from drod.data.dataset import Integers
from drod.data.names import known_spellings
from drod.data.stream import HeldOut, scored_rows, validation_mask
from drod.fleet.wire import Plan
from drod.runs.extension.stream import following


def lay_out(dataset: Dataset, plan: Plan, validation: float, earlier: HeldOut | None) -> Stream:
    """A stream with one client. `earlier` is what this machine held out in a run that the plan extends."""
    place = {name: index for index, name in enumerate(plan.classes)}
    spelled = known_spellings(dataset.classes, plan.classes)
    to_head = np.array([place.get(spelled[name], -1) for name in dataset.classes], np.int64)
    tasks, train = plan.tasks[plan.first_task :], dataset.train
    labels, held = to_head[train.labels], validation_mask(train, validation)

    source, candidates = (train, held) if validation else (dataset.test, True)
    rows = np.flatnonzero(candidates & (to_head[source.labels] >= 0))
    scored_labels = to_head[source.labels[rows]]

    task_of = _tasks_of(labels, _named_tasks(train, dataset, plan), plan)
    # The simulator's order, which no listing of the files changes.
    by_content = np.lexsort((labels, train.keys))
    kept = by_content[~held[by_content]]
    strays = np.union1d(train.labels[kept[task_of[kept] < 0]], np.flatnonzero(to_head < 0)).tolist()
    warning = (
        f"No task of this run has these classes, so their images are left out: "
        f"{listing(dataset.classes[label] for label in strays)}. A later extension can teach them."
    )
    stream = Stream(
        classes=plan.classes,
        tasks=tasks,
        images=train.images,
        labels=labels,
        shards=tuple((kept[task_of[kept] == task],) for task in range(len(tasks))),
        scored_images=cache.gather([(source.images, rows)]),
        scored_labels=scored_labels,
        scored_by_task=scored_rows(
            scored_labels, _named_tasks(source, dataset, plan)[rows], tasks, len(plan.classes)
        ),
        scored_on="validation" if validation else "test",
        fingerprint=dataset.fingerprint,
        warnings=(warning,) if strays else (),
    )
    if not plan.first_task:
        return stream
    # This machine may have missed some of the earlier runs, or all of them.
    earlier = earlier or HeldOut(stream.scored_images[:0], scored_labels[:0], ())
    missed = (rows[:0],) * (plan.first_task - len(earlier.by_task))
    return following(
        earlier._replace(by_task=earlier.by_task + missed), plan.tasks[: plan.first_task], stream
    )


def _named_tasks(split: Split, dataset: Dataset, plan: Plan) -> Integers:
    """The task that the data names for each image [N], counted from the plan's first; −1 if it has none."""
    if split.tasks is None:
        return np.full(len(split.labels), -1)
    number = {name: task for task, name in enumerate(plan.task_names)}
    return np.array([*(number.get(name, -1) for name in dataset.tasks), -1], np.int64)[split.tasks]


def _tasks_of(labels: Integers, named: Integers, plan: Plan) -> Integers:
    """An image is taught in the task that it names if that has its class, or else in the first that has."""
    task_of = np.full(len(labels), -1)
    for task, classes in enumerate(plan.tasks[plan.first_task :]):
        task_of[np.isin(labels, classes) & ((task_of < 0) | (named == task))] = task
    return task_of
