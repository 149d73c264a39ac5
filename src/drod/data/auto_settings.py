"""Settings chosen from the data, for a user who brings images and no configuration."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from drod._utils.display import Display
from drod.data.decode import quiet_pillow
from drod.data.formats import open_source
from drod.data.load import TEST_SHARE, class_count, training_part
from drod.data.names import in_natural_order
from drod.data.photo_settings import most_tasks, photo_settings, starts_from_mobilenet
from drod.data.safeguards import safeguards, sample_images
from drod.settings import Settings, load_settings
from drod.settings.data import DataSettings
from drod.settings.keys import flatten

# The laptop preset's work, in passes over an image times its pixels after the stem times squared width.
_LAPTOP_WORK = 500_000 * 16**2 * 32**2
_STEPS_PER_TASK = 120
_FEWEST_ROUNDS, _MOST_ROUNDS = 10, 40
_LARGEST_FOR_SMALL_STEM = 48
_FULL_FLEET_SHARD = 64
_SLOTS_PER_CLASS = 64
_CAP_IMAGES, _CAP_BYTES = 10_000, 250_000_000


class _Statistics(NamedTuple):
    images: int
    """For training."""
    classes: int
    side: int
    """The median of the images' shorter sides."""
    tasks: int = 0
    """How many the data names."""
    clients: Sequence[str] | None = None

    def per_task(self, settings: DataSettings) -> float:
        """The mean number of training images in a task."""
        tasks = settings.tasks
        return self.images / (self.tasks or (tasks if isinstance(tasks, int) else len(tasks)))


def suggest_settings(
    source: str, overrides: Mapping[str, Any], display: Display, trains: bool = True
) -> dict[str, Any]:
    """Dotted settings that suit `source` on two cores. Keys in `overrides` are respected and left out.

    `trains` is false for the frozen learner, which needs no network, and gets its `safeguards` by itself.
    """
    given = flatten(overrides)
    chosen: dict[str, Any] = {"data.crop_padding": 0}
    if isinstance(tiers := given.get("fleet.limits") or given.get("fleet.budgets"), list | tuple):
        chosen["fleet.clients"] = [1] * len(tiers)

    def so_far() -> Settings:
        return load_settings("paper", chosen | given | {"data.source": source})

    stats = _statistics(so_far().data, display)
    images, classes = stats.images, stats.classes
    fine_tunes = trains and starts_from_mobilenet(stats.side, given)

    chosen["data.tasks"] = stats.tasks or max(
        1, min(10, classes // 2, most_tasks(images) if fine_tunes else 10)
    )
    per_task = stats.per_task(so_far().data)
    chosen |= _fleet(stats.clients, per_task, so_far(), given)
    clients = len(so_far().fleet.members())
    shard = per_task / clients

    chosen["train.batch"] = 32 if shard >= 2 * _FULL_FLEET_SHARD else 16
    # A recipe's further epochs are meant as more work, so they do not shorten the run or shrink the images.
    epochs = so_far().train.epochs if "train.epochs" in given else 1
    steps_per_round = math.ceil(shard / so_far().train.batch) * epochs
    chosen["train.rounds"] = max(_FEWEST_ROUNDS, min(_MOST_ROUNDS, _STEPS_PER_TASK // steps_per_round))
    slots = min(_SLOTS_PER_CLASS * classes, images // 2)
    chosen["continual.buffer"] = clients * max(1, slots // clients)

    if fine_tunes:
        chosen |= photo_settings(images, clients)
    else:
        chosen |= _network(stats.side, images * so_far().train.rounds * epochs, so_far(), given)
    size = so_far().data.image_size
    chosen["data.crop_padding"] = size // (5 if fine_tunes else 8) if size >= 16 else 0
    if "continual.buffer" not in given:
        chosen["continual.buffer_cap"] = min(_CAP_IMAGES, _CAP_BYTES // (3 * size**2))
    chosen["data.flip"] = True
    if trains:
        chosen |= safeguards(so_far().data, display)
    if "fleet.roster" in chosen:
        chosen.pop("fleet.clients", None)
    return {key: value for key, value in sorted(chosen.items()) if key not in given}


def _fleet(
    named: Sequence[str] | None, per_task: float, settings: Settings, given: Mapping[str, Any]
) -> dict[str, Any]:
    tiers, privacy = len(settings.fleet.budgets), settings.privacy
    fewest = privacy.min_clients if privacy.secure_aggregation else 1
    if named and "fleet.clients" not in given and given.get("data.partition", "natural") == "natural":
        # The data cannot say which devices are strong. Those with most images teach the large tiers best.
        sizes = Counter(named)
        ranked = sorted(in_natural_order(sizes), key=lambda name: -sizes[name])
        filled = min(tiers, max(1, len(ranked) // fewest))
        roster = {name: rank * filled // len(ranked) for rank, name in enumerate(ranked)}
        return {"data.partition": "natural", "fleet.roster": roster}
    if settings.fleet.roster:
        return {}
    full = list(Settings().fleet.clients) if tiers == len(Settings().fleet.clients) else [3] * tiers
    counts = full if per_task >= _FULL_FLEET_SHARD * sum(full) else [1] * tiers
    return {"fleet.clients": [max(count, fewest) for count in counts]}


def _network(side: int, passes: int, settings: Settings, given: Mapping[str, Any]) -> dict[str, Any]:
    """Choose image size, stem and width: the largest size within the laptop preset's compute budget."""
    pretrained = bool(given.get("model.pretrained"))
    width = settings.model.width if pretrained or "model.width" in given else 32

    def stem(size: int) -> str:
        suited = "imagenet" if pretrained or size > _LARGEST_FOR_SMALL_STEM else "small"
        return str(given.get("model.stem", suited))

    def work(size: int) -> float:
        return passes * (size / 4 if stem(size) == "imagenet" else size) ** 2 * width**2

    if "data.image_size" in given:
        sizes = [settings.data.image_size]
    elif pretrained:  # those weights expect objects many pixels wide, so small images are enlarged
        sizes = [size for size in (224, 160, 128, 96) if size <= max(side, 96)] + [64]
    elif side >= 64:
        sizes = [64]
    else:
        native = max(8, min(side, 32))
        sizes = [native, native // 2] if native >= 24 else [native]
    size = next((size for size in sizes if work(size) <= _LAPTOP_WORK), sizes[-1])
    if work(size) > 2 * _LAPTOP_WORK and not pretrained:
        width = 16
    return {"data.image_size": size, "model.stem": stem(size), "model.width": width}


def _statistics(settings: DataSettings, display: Display) -> _Statistics:
    if settings.source in ("cifar10", "cifar100"):  # known, so that planning downloads nothing
        return _Statistics(images=50_000, classes=class_count(settings, display), side=32)
    catalog = open_source(settings, display)
    part = training_part(catalog, settings.source)
    images = len(part.labels) if catalog.test else math.ceil(len(part.labels) * (1 - TEST_SHARE))
    side = sample_images(part).side
    tasks, clients = len(catalog.tasks), part.clients
    if settings.scenario == "domain" and not tasks:
        tasks, clients = len(set(clients or ())), None
    return _Statistics(images, len(catalog.classes), side, tasks, clients)


def images_per_task(settings: DataSettings, display: Display) -> float:
    """The mean number for training. No image is downloaded."""
    return _statistics(settings, display).per_task(settings)


def named_tasks(settings: DataSettings, display: Display) -> int:
    """How many tasks the data names."""
    return 0 if settings.source in ("cifar10", "cifar100") else len(open_source(settings, display).tasks)


def largest_side(settings: DataSettings, most: int, display: Display) -> int:
    """The longest side of a packed dataset's images, or `most` if that is less.

    For image files it is `most`, since a folder's first images say nothing of those to come.
    """
    from drod.data.pixels import picture_size

    if settings.source in ("cifar10", "cifar100"):
        return min(most, 32)
    if (part := training_part(open_source(settings, display), settings.source)).has_a_file_each:
        return most
    largest = 0
    with quiet_pillow():
        for picture in part.pictures():
            if (largest := max(largest, *picture_size(picture))) >= most:
                break
    return min(most, largest)
