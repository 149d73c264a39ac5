"""An extension's scenario: the finished run's tasks and held-out images, followed by the new data's."""

from collections import defaultdict
from dataclasses import replace
from itertools import chain, compress

import numpy as np

from drod.data import Scenario, cache
from drod.data.checks.copies import is_among
from drod.data.dataset import Images, Integers, Keys, Seen
from drod.data.digests import as_keys, digests
from drod.data.mapped import in_chunks
from drod.data.names import key_of
from drod.data.scenario import HeldOut
from drod.data.tasks import Tasks


def after_earlier_tasks(
    new: Scenario, old_tasks: Tasks, old: HeldOut | None, seen: Seen | None = None
) -> Scenario:
    """`new` behind `old_tasks`, which keep their numbers and scored images, and have no training images.

    `old` is what this machine held out for them. In a real fleet it may have missed the last ones, or all.
    `seen` is what it trained on and scored, if that was recorded.
    """
    if not old_tasks:
        return new
    no_rows = new.scored_labels[:0]
    old = old or HeldOut(new.scored_images[:0], no_rows, ())
    old = old._replace(by_task=old.by_task + (no_rows,) * (len(old_tasks) - len(old.by_task)))
    old = _with_corrections(old, old_tasks, new)
    old_keys = _keys(old.images, old.labels)
    new = _without_trained(new, seen)
    held_out = _joined(old, old_keys, old_tasks, new)

    # A held-out image that comes back among the training images would flatter every later score.
    known = np.flatnonzero(np.isin(new.labels, old.labels))
    leaked = known[np.isin(_keys(new.images, new.labels, known), old_keys)]
    if seen and new.signatures is not None and not new.per_photo:  # one photo can have many near-copies
        leaked = np.union1d(leaked, np.flatnonzero(is_among(new.signatures, seen.scored)))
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
        scored_clients=held_out.clients,
        warnings=tuple(warnings),
        seen_before=seen,
    )


def _with_corrections(old: HeldOut, old_tasks: Tasks, new: Scenario) -> HeldOut:
    """The held-out images that the `new` data has under another label take that, and stay held out."""
    given: dict[bytes, set[int]] = defaultdict(set)
    for images, labels in ((new.images, new.labels), (new.scored_images, new.scored_labels)):
        for key, label in zip(as_keys(digests(images)), labels.tolist(), strict=True):
            given[key] |= {label} - {-1}
    pairs = zip((given[key] for key in as_keys(digests(old.images))), old.labels.tolist(), strict=True)
    labels = np.array([min(own) if own and label not in own else label for own, label in pairs], np.int64)
    moved = np.flatnonzero(labels != old.labels)
    by_task = []
    for rows, classes in zip(old.by_task, old_tasks, strict=False):
        is_taught = np.isin(labels[moved], classes)
        by_task.append(np.concatenate([rows[labels[rows] == old.labels[rows]], moved[is_taught]]))
        moved = moved[~is_taught]
    return old._replace(labels=labels, by_task=tuple(by_task))


def _without_trained(new: Scenario, seen: Seen | None) -> Scenario:
    """Take the images that earlier runs trained on, and their near-copies, out of the scored ones."""
    if not seen or new.scored_signatures is None:
        return new
    is_fresh = ~is_among(new.scored_signatures, seen.trained) | np.isin(
        new.scored_signatures["key"], seen.scored["key"]
    )
    if is_fresh.all():
        return new
    warning = (
        f"An earlier run trained on {(~is_fresh).sum():,} of the {len(is_fresh):,} new {new.scored_on} "
        "images, or on copies of them, so those are left out of the score."
    )
    row_of = np.cumsum(is_fresh) - 1
    return replace(
        new,
        scored_images=cache.gather([(new.scored_images, np.flatnonzero(is_fresh))]),
        scored_labels=new.scored_labels[is_fresh],
        scored_signatures=new.scored_signatures[is_fresh],
        scored_clients=tuple(compress(new.scored_clients, is_fresh)),
        scored_by_task=tuple(row_of[rows[is_fresh[rows]]] for rows in new.scored_by_task),
        warnings=(*new.warnings, warning),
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

    def rows_of_new_task(classes: tuple[int, ...], rows: Integers) -> Integers:
        """A task whose own images were all trained on before is scored on the old ones of its classes."""
        has_lost_all = not len(rows) and any(len(shard) for task in new.shards for shard in task)
        return np.flatnonzero(np.isin(old.labels, classes)) if has_lost_all else np.unique(row_of[rows])

    clients = (
        *(old.clients or [""] * len(old.labels)),
        *(new.scored_clients[row] if new.scored_clients else "" for row in added.tolist()),
    )
    return HeldOut(
        cache.gather([(old.images, np.arange(len(old.labels))), (new.scored_images, added)]),
        np.concatenate([old.labels, new.scored_labels[added]]),
        (*earlier, *map(rows_of_new_task, new.tasks, new.scored_by_task)),
        clients if any(clients) else (),
    )


def _keys(images: Images, labels: Integers, rows: Integers | None = None) -> Keys:
    """A hash of the label and the pixels of each of `rows`, or of all."""
    chosen = zip(
        labels if rows is None else labels[rows], chain.from_iterable(in_chunks(images, rows)), strict=True
    )
    return np.array([key_of(b"%d:" % label, image.tobytes()) for label, image in chosen], np.uint64)
