"""Measures a tier's inference time for one image."""

import time
from statistics import median

import numpy as np
import torch

from drod.deploy.classifier import Classifier
from drod.nn.backbones import Layout
from drod.nn.model import TierModel

_WARM_UP, _REPEATS = 3, 21


def measure_latency(layout: Layout, image_size: int) -> float:
    """The median in milliseconds, with PyTorch in float32 on one CPU thread."""
    model = Classifier(TierModel(layout, layout.initial_weights(seed=0), layout.initial_statistics()))
    image = np.full((1, 3, image_size, image_size), 0.5, np.float32)
    threads, seconds = torch.get_num_threads(), []
    torch.set_num_threads(1)
    try:
        for _ in range(_WARM_UP + _REPEATS):
            start = time.perf_counter()
            model.logits(image)
            seconds.append(time.perf_counter() - start)
    finally:
        torch.set_num_threads(threads)
    return 1000 * median(seconds[_WARM_UP:])
