"""The finished run's tasks and held-out images, followed by the new data's."""

import hashlib
from dataclasses import replace

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import listing
from drod.data import Stream, cache
from drod.data.dataset import Images, Integers, Keys
from drod.data.names import key_of, letters
from drod.data.stream import HeldOut
from drod.methods.experiment import Experiment
from drod.runs.extension.parent import Parent
from drod.settings.keys import digest


def continued(parent: Parent, new: Stream, experiment: Experiment, display: Display) -> Stream:
    ledger = parent.state.ledger
    added = new.classes[len(ledger.classes) :]
    more = [new.classes[label] for label in np.unique(new.labels) if label < len(ledger.classes)]
    display.note(f"New classes: {listing(added) or 'none'}. More examples of: {listing(more) or 'none'}.")
    stream = following(parent.held_out, ledger.tasks, new)
    warnings = [*stream.warnings, *_respellings(ledger.classes, added)]
    if experiment.continual.pools_tasks:
        method = experiment.settings.continual.method
        warnings.append(f"{method} keeps no old images, so extending it is fine-tuning on the new ones.")
    lineage = f"{ledger.data_fingerprint} {digest(parent.state.settings)} {new.fingerprint}"
    return replace(
        stream, fingerprint=hashlib.sha256(lineage.encode()).hexdigest()[:16], warnings=tuple(warnings)
    )


def following(old: HeldOut, old_tasks: tuple[tuple[int, ...], ...], new: Stream) -> Stream:
    """The earlier tasks keep their numbers and their scored images, and have no training images."""
    old_keys = _keys(old.images, old.labels)
    held_out = _joined(old, old_keys, old_tasks, new)

    # A held-out image that comes back among the training images would flatter every later score.
    known = np.flatnonzero(np.isin(new.labels, old.labels))
    leaked = known[np.isin(_keys(new.images, new.labels, known), old_keys)]
    shards = tuple(tuple(rows[~np.isin(rows, leaked)] for rows in task) for task in new.shards)
    dropped = sum(len(rows) for task in new.shards for rows in task) - sum(
        len(rows) for task in shards for rows in task
    )
    warnings = list(new.warnings)
    if dropped:
        warnings.append(f"{dropped:,} of the new images were held out by the earlier run, and stay held out.")

    no_images = tuple(rows[:0] for rows in new.shards[0])
    return replace(
        new,
        tasks=old_tasks + new.tasks,
        shards=(no_images,) * len(old_tasks) + shards,
        scored_images=held_out.images,
        scored_labels=held_out.labels,
        scored_by_task=held_out.by_task,
        warnings=tuple(warnings),
    )


def _respellings(known: tuple[str, ...], added: tuple[str, ...]) -> list[str]:
    by_letters = {letters(name): name for name in known if letters(name)}
    return [
        f"{name} becomes a new class beside {by_letters[letters(name)]}. If they are one, spell them alike."
        for name in added
        if letters(name) in by_letters
    ]


def _joined(old: HeldOut, old_keys: Keys, old_tasks: tuple[tuple[int, ...], ...], new: Stream) -> HeldOut:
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
