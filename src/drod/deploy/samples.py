"""The images for evaluating and checking a model: the user's, or the run's held-out ones."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod.data import load_labelled
from drod.data.dataset import Images, Integers
from drod.data.names import known_spellings
from drod.runs.held_out import has_held_out, read_held_out
from drod.runs.model_file import TrainedModel
from drod.settings.data import DataSettings


@dataclass(frozen=True, eq=False)
class Sample:
    images: Images
    rows: Integers
    """Which of `images` belong to the sample."""
    labels: Integers | None
    """For each of `rows`, the index of its class among the model's outputs."""
    unknown_classes: dict[str, int] = field(default_factory=dict)


def labelled_sample(
    run: Path, trained: TrainedModel, source: str | None, label_column: str, display: Display
) -> Sample:
    if source is None:
        if not has_held_out(run):
            raise DrodError(f"{run} has no held-out images in checkpoint/. Name labelled ones with --data.")
        images, labels, _ = read_held_out(run)
        display.note(f"Scoring the run's {len(labels):,} held-out images.")
        return Sample(images, np.arange(len(labels)), labels)

    if not source:
        raise DrodError("--data is empty. Name labelled images, or leave it out to use the held-out ones.")
    asked = {"source": source, "label_column": label_column, "resize": trained.resize}
    data = load_labelled(DataSettings.model_validate(asked | {"image_size": trained.image_size}), display)
    indices = _head_indices(data.classes, trained.classes)
    if (indices < 0).all():
        raise DrodError(
            f"The model knows none of the classes in {source}: {listing(data.classes)}.\n"
            f"Name them as it does: {listing(trained.classes)}."
        )
    display.note(data.note)
    counts = np.bincount(data.labels).tolist()
    unknown = {
        name: count for name, count, index in zip(data.classes, counts, indices, strict=True) if index < 0
    }
    if unknown:
        display.warn(
            f"{sum(unknown.values()):,} images are left out, since the model has not learned their "
            f"classes: {listing(unknown)}."
        )
    rows = np.flatnonzero(indices[data.labels] >= 0)
    return Sample(data.images, rows, indices[data.labels[rows]], unknown)


def noise_sample(image_size: int) -> Sample:
    """Sixteen random images without labels, for checking that two models compute the same function."""
    images = np.random.default_rng(0).integers(0, 256, (16, image_size, image_size, 3), dtype=np.uint8)
    return Sample(images, np.arange(len(images)), labels=None)


def _head_indices(names: tuple[str, ...], head: tuple[str, ...]) -> Integers:
    """The index of each of `names` among the model's classes, or −1."""
    index_of, spelled = {name: index for index, name in enumerate(head)}, known_spellings(names, head)
    return np.array([index_of.get(spelled[name], -1) for name in names], np.int64)
