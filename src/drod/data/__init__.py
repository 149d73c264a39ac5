"""From a source of labelled images to each client's share of each task. NumPy only."""

from drod.data.dataset import Dataset, Split
from drod.data.loading import class_count, load_dataset
from drod.data.statistics import channel_statistics
from drod.data.stream import Stream, make_stream

__all__ = [
    "Dataset",
    "Split",
    "Stream",
    "channel_statistics",
    "class_count",
    "load_dataset",
    "make_stream",
]
