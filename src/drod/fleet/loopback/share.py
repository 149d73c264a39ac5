"""The images that the simulator deals to one client, as a file in that client's folder."""

from pathlib import Path

import numpy as np
import torch

from drod.data import Stream
from drod.data.stream import HeldOut
from drod.fleet.wire import Census, Plan
from drod.runs.tensor_file import read_tensors, write_tensors

SHARE_FILE = "share.safetensors"
SHARE_FORMAT = 1


def write_share(folder: Path, stream: Stream, client: int) -> None:
    shards = [task[client] for task in stream.shards]
    rows = np.concatenate(shards)
    tensors = {"images": torch.tensor(stream.images[rows]), "labels": torch.tensor(stream.labels[rows])}
    write_tensors(folder / SHARE_FILE, SHARE_FORMAT, {"sizes": [len(shard) for shard in shards]}, tensors)


class Share:
    """`Holdings` that tell nothing and hold nothing out, since this server has seen all the data."""

    def __init__(self, folder: Path) -> None:
        header, tensors = read_tensors(folder / SHARE_FILE, SHARE_FORMAT, "Repeat the command.")
        self._images, self._labels, self._sizes = (
            tensors["images"].numpy(),
            tensors["labels"].numpy(),
            header["sizes"],
        )

    def census(self) -> Census:
        return Census()

    def stream(self, plan: Plan, earlier: HeldOut | None) -> Stream:
        shards, none = np.split(np.arange(len(self._labels)), np.cumsum(self._sizes)[:-1]), self._labels[:0]
        return Stream(
            classes=plan.classes,
            tasks=plan.tasks,
            images=self._images,
            labels=self._labels,
            shards=tuple((rows,) for rows in shards),
            scored_images=self._images[:0],
            scored_labels=none,
            scored_by_task=(none,) * len(shards),
            scored_on="test",
            fingerprint="",
            warnings=(),
        )
