"""Small datasets, and ways to write them out."""

import io

import numpy as np
from PIL import Image

from drod._utils.display import Display
from drod.data import Dataset, Split, load_dataset
from drod.settings.data import DataSettings

SIZE = 8


def noise(count, seed=0, size=SIZE):
    return np.random.default_rng(seed).integers(0, 256, (count, size, size, 3), dtype=np.uint8)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def write_images(root, names, seed=0):
    """Write a different picture under each name, and return them."""
    images = noise(len(names), seed)
    for name, pixels in zip(names, images, strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(png(pixels))
    return images


def data_settings(source, **options):
    return DataSettings(**{"source": str(source), "image_size": SIZE, **options})


def load(source, display=None, **options):
    return load_dataset(data_settings(source, **options), display or Display())


def names_of(dataset, split):
    return [dataset.classes[label] for label in split.labels]


def split_of(labels, first_key=0, **columns):
    """Blank images with distinct keys, for tests of what happens after decoding."""
    count = len(labels)
    arrays = {
        name: np.array(values, np.uint64 if name == "groups" else np.int64)
        for name, values in columns.items()
    }
    keys = np.arange(first_key, first_key + count, dtype=np.uint64)
    return Split(np.zeros((count, 4, 4, 3), np.uint8), np.array(labels, np.int64), keys, **arrays)


def dataset_of(class_sizes):
    """Classes a, b, c… with that many training images, and two test images each."""
    numbers = np.arange(len(class_sizes))
    train, test = split_of(np.repeat(numbers, class_sizes)), split_of(np.repeat(numbers, 2), 10**6)
    return Dataset(train, test, tuple("abcdefghijklmnopqrstuvwxyz"[: len(class_sizes)]), "made up")
