"""The photos of a client's batches, as an update needs them."""

import sqlite3
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drod.data import Scenario
from drod.data.dataset import Images, Integers, Mask
from drod.data.names import known_spellings
from drod.fleet.client_app.watch.batches import Batches
from drod.fleet.wire import ClassList, Orders, Plan
from drod.frozen.features import Digests


class Rows(NamedTuple):
    """N photos in the client's database."""

    ids: Integers
    labels: Integers
    """[N] places in the head."""
    digests: Digests
    is_new: Mask
    """[N]: whether it is in the batch that is being learnt."""

    def part(self, which: Mask | Integers | slice) -> "Rows":
        return Rows(*(column[which] for column in self))  # type: ignore[arg-type]


class StoredPhotos:
    """The `ClientData` of a client that watches. It sets `batches` and `orders` at each handshake."""

    class_list = ClassList()
    batches: Batches
    orders: Orders

    def __init__(self, image_size: int, needs_pixels: bool) -> None:
        """Without `needs_pixels`, scenarios have no images, and the learner reads `rows` itself."""
        self._shape, self._needs_pixels = (image_size, image_size, 3), needs_pixels

    @property
    def database(self) -> sqlite3.Connection:
        return self.batches.database

    def scenario(self, plan: Plan, folder: Path, parent: Path | None) -> Scenario:
        self._plan, is_update = plan, plan.run == self.orders.update
        self.held_out = self.rows(self.staying(), is_held_out=True)
        training = self.rows([self.orders.new] if is_update and self.orders.new else [], is_held_out=False)
        training, scored = (
            rows.part(slice(None if self._needs_pixels else 0)) for rows in (training, self.held_out)
        )
        every = np.arange(len(training.ids))
        return Scenario(
            classes=plan.classes,
            tasks=plan.tasks,
            images=self.pixels(training.ids),
            labels=training.labels,
            shards=(*[(every[:0],)] * (len(plan.tasks) - 1), (every,)),
            scored_images=self.pixels(scored.ids),
            scored_labels=scored.labels,
            scored_by_task=self.by_task(scored),
            scored_on="test",
            fingerprint="",
            warnings=(),
        )

    def staying(self) -> set[int]:
        """The batches that the update's model will have."""
        return set(self.batches.live()) - set(self.orders.leaving)

    def rows(self, batches: Collection[int], is_held_out: bool) -> Rows:
        """Those whose class the plan has. A held-out photo may have come before its class was taught."""
        query = "SELECT id, label, key, batch FROM photos WHERE is_held_out = ? ORDER BY key"
        found = [row for row in self.database.execute(query, (is_held_out,)) if row[3] in batches]
        spelled = known_spellings({label for _, label, _, _ in found}, self._plan.classes)
        place = {name: index for index, name in enumerate(self._plan.classes)}
        rows = Rows(
            np.array([row[0] for row in found], np.int64),
            np.array([place.get(spelled[row[1]], -1) for row in found], np.int64),
            np.frombuffer(b"".join(row[2] for row in found), "<u8").reshape(-1, 2),
            np.array([row[3] == self.orders.new for row in found], bool),
        )
        return rows.part(np.isin(rows.labels, list(set().union(*self._plan.tasks))))

    def by_task(self, rows: Rows) -> tuple[Integers, ...]:
        """A photo counts for the first task that has its class, or for the last if it came with that."""
        tasks, task_of = self._plan.tasks, np.zeros(len(rows.ids), np.int64)
        for task, classes in reversed(list(enumerate(tasks))):
            task_of[np.isin(rows.labels, classes)] = task
        task_of[rows.is_new & np.isin(rows.labels, tasks[-1])] = len(tasks) - 1
        return tuple(np.flatnonzero(task_of == task) for task in range(len(tasks)))

    def pixels(self, ids: Integers) -> Images:
        images = np.empty((len(ids), *self._shape), np.uint8)
        for image, one in zip(images, ids.tolist(), strict=True):
            (content,) = self.database.execute("SELECT pixels FROM contents WHERE id = ?", (one,)).fetchone()
            image[:] = np.frombuffer(content, np.uint8).reshape(self._shape)
        return images
