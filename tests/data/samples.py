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


def scene(seed, size=(48, 48)):
    """A smooth random picture, which stays itself when it is resized or compressed."""
    return np.asarray(Image.fromarray(noise(1, seed, size=6)[0]).resize(size, Image.Resampling.BICUBIC))


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def write_scenes(root, seeds, classes=("cat", "dog")):
    for seed in seeds:
        save(root / classes[seed % len(classes)] / f"{seed}.png", scene(seed))


def write_bursts(root, bursts, frames=4):
    for burst in range(bursts):
        for frame in range(frames):
            grain = np.random.default_rng([burst, frame]).normal(0, 3, (48, 48, 3))
            pixels = (scene(burst) + grain).clip(0, 255).astype(np.uint8)
            save(root / ("cat", "dog")[burst % 2] / f"{burst}-{frame}.png", pixels)


def write_thermal(root, dtype=np.uint16, offset=29_190):
    """Frames whose values all lie within 200 of `offset`."""
    for number in range(24):
        pixels = np.random.default_rng(number).integers(0, 40, (16, 16))
        pixels[4:12, 4:12] += 150 * (number % 2)
        save(root / ("empty", "seal")[number % 2] / f"{number}.tif", (pixels + offset).astype(dtype))
