"""The settings for photos: a pretrained MobileNetV2, and a schedule that suits fine-tuning it."""

import math
from collections.abc import Mapping
from typing import Any

from drod.settings.model import DEFAULT_WEIGHTS

_SMALLEST_SIDE = 64
_SIDE = 128
_NETWORK_KEYS = ("model.pretrained", "model.backbone", "model.width", "model.stem")
_IMAGES_PER_TASK = 800
_FEWEST_ROUNDS = 6
_MOST_ROUNDS = 30
_PASSES_OVER_NEW_IMAGES = 32_000
_BUFFER_IMAGES = 5000


def starts_from_mobilenet(side: int, given: Mapping[str, Any]) -> bool:
    """Whether the user names those weights, or leaves the network open for images that are large enough."""
    if given.get("model.pretrained"):
        return given.get("model.backbone") == "mobilenetv2"
    size = given.get("data.image_size", side)
    is_large = isinstance(size, int) and min(side, size) >= _SMALLEST_SIDE
    return is_large and not any(key in given for key in _NETWORK_KEYS)


def most_tasks(images: int) -> int:
    """Each task ends with a pass over all buffers, which small tasks would not repay."""
    return max(2, images // _IMAGES_PER_TASK)


def photo_settings(images: int, clients: int) -> dict[str, Any]:
    """For so many training `images` and `clients`."""
    return {
        "model.pretrained": DEFAULT_WEIGHTS,
        "model.backbone": "mobilenetv2",
        "model.width": 64,
        "model.stem": "imagenet",
        "data.image_size": _SIDE,
        "data.crop": "zoom",
        "method.side_ratio": 0.75,
        "method.server": "tiered",
        "continual.method": "er_lda",
        # A tier's classifier rests on the photos that its clients still hold, so they hold all that fit.
        "continual.buffer": clients * math.ceil(min(images, _BUFFER_IMAGES) / clients),
        "continual.buffer_split": "equal",
        "train.favour_own_tier": False,
        "train.lr": 0.02,
        "train.batch": 8,
        "train.rounds": max(_FEWEST_ROUNDS, min(_MOST_ROUNDS, _PASSES_OVER_NEW_IMAGES // max(1, images))),
        "train.shuffle_replay": True,
        "train.one_way": False,
    }
