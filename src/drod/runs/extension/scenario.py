"""An extension's scenario: the finished run's tasks and held-out images, followed by the new data's."""

from dataclasses import replace

import numpy as np

from drod.data import Scenario, cache
from drod.data.dataset import Images, Integers, Keys
from drod.data.names import key_of
from drod.data.scenario import HeldOut
from drod.data.tasks import Tasks


def after_earlier_tasks(new: Scenario, old_tasks: Tasks, old: HeldOut | None) -> Scenario:
    """`new` behind `old_tasks`, which keep their numbers and scored images, and have no training images.

    `old` is what this machine held out for them. In a real fleet it may have missed the last ones, or all.
    """
    if not old_tasks:
        return new
    no_rows = new.scored_labels[:0]
    old = old or HeldOut(new.scored_images[:0], no_rows, ())
    old = old._replace(by_task=old.by_task + (no_rows,) * (len(old_tasks) - len(old.by_task)))
    old_keys = _keys(old.images, old.labels)
    held_out = _joined(old, old_keys, old_tasks, new)

    # A held-out image that comes back among the training images would flatter every later score.
    known = np.flatnonzero(np.isin(new.labels, old.labels))
    leaked = known[np.isin(_keys(new.images, new.labels, known), old_keys)]
    shards = tuple(tuple(rows[~np.isin(rows, leaked)] for rows in task) for task in new.shards)
    warnings = list(new.warnings)
    if dropped := sum(int(np.isin(rows, leaked).sum()) for task in new.shards for rows in task):
        warnings.append(f"{dropped:,} of the new images were held out by the earlier run, and stay held out.")

    return replace(
        new,
        tasks=old_tasks + new.tasks,
        shards=((no_rows,) * len(shards[0]),) * len(old_tasks) + shards,
        scored_images=held_out.images,
        scored_labels=held_out.labels,
        scored_by_task=held_out.by_task,
        warnings=tuple(warnings),
    )


def _joined(old: HeldOut, old_keys: Keys, old_tasks: Tasks, new: Scenario) -> HeldOut:
    """Both sets of scored images. One that is in both is kept once."""
    old_row = {key: row for row, key in enumerate(old_keys.tolist())}
    new_keys = _keys(new.scored_images, new.scored_labels).tolist()
    row_of = np.array([old_row.get(key, -1) for key in new_keys], np.int64)
    added = np.flatnonzero(row_of < 0)
    row_of[added] = len(old.labels) + np.arange(len(added))

    # Test images of a class that no new task teaches count for the last task that did.
    last_task = np.full(len(new.classes), -1)
    for task, classes in enumerate(old_tasks):
        last_task[list(classes)] = task
    strays = np.setdiff1d(added, np.concatenate(new.scored_by_task))
    earlier = (
        np.concatenate([rows, row_of[strays[last_task[new.scored_labels[strays]] == task]]])
        for task, rows in enumerate(old.by_task)
    )
    return HeldOut(
        cache.gather([(old.images, np.arange(len(old.labels))), (new.scored_images, added)]),
        np.concatenate([old.labels, new.scored_labels[added]]),
        (*earlier, *(np.unique(row_of[rows]) for rows in new.scored_by_task)),
    )


def _keys(images: Images, labels: Integers, rows: Integers | None = None) -> Keys:
    """A hash of the label and the pixels of each of `rows`, or of all."""
    chosen = range(len(labels)) if rows is None else rows.tolist()
    return np.array([key_of(b"%d:" % labels[row], images[row].tobytes()) for row in chosen], np.uint64)
