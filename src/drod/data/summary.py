"""What was read, in a few lines that come before training."""

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import listing
from drod.data.dataset import Dataset, Integers


def announce(dataset: Dataset, source: str, display: Display) -> None:
    """Show the layout, the splits, the classes and clients with their training images, and the notes."""
    train = dataset.train

    def counted(title: str, names: tuple[str, ...], indices: Integers | None) -> list[str]:
        if indices is None:
            return []
        counts = np.bincount(indices, minlength=len(names))
        items = (f"{name} ({count:,})" for name, count in zip(names, counts, strict=True))
        return [f"  {len(names):,} {title}: {listing(items)}"]

    sizes = f"{len(train.labels):,} training and {len(dataset.test.labels):,} test images"
    lines = [
        f"Read {source} ({dataset.layout}): {sizes}.",
        *counted("classes", dataset.classes, train.labels),
        *counted("clients", dataset.clients, train.clients),
    ]
    for text in ("\n".join(lines), *dataset.notes):
        display.note(text)
