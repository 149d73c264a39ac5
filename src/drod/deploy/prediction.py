"""Predicts the class of each image file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import repack_fields

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.data import find_images
from drod.data.checks.signal import intensity_warnings
from drod.data.checks.source import cannot_read, fault_warnings
from drod.data.dataset import Fault
from drod.data.decode import decode_all, is_readable
from drod.deploy.return_types import Prediction
from drod.learners import open_model
from drod.results.scoring import top_probability
from drod.runs.model import chunks, tier_of


def predict_files(run: Path, paths: Sequence[Path], tier: int, display: Display) -> list[Prediction]:
    """One prediction for each readable image under `paths`. Only one batch is in memory at a time.

    An unreadable file that `paths` itself names is an error, so that callers can pair the two lists.
    """
    trained = open_model(run)
    model = tier_of(trained, tier)
    files = find_images(paths)
    predictions: list[Prediction] = []
    faults: list[tuple[str, Fault]] = []
    ranges = []
    done = 0
    named = set(map(str, paths))
    for batch in decode_all(
        files, len(files), trained.image_size, trained.resize, display, trained.intensity_range
    ):
        own = files[done : done + len(batch.images)]
        done = done + len(batch.images)
        faults += [
            (str(file), Fault(code)) for file, code in zip(own, batch.records["fault"], strict=True) if code
        ]
        ranges.append(repack_fields(batch.records[["white", "low", "high"]]))
        rows = np.flatnonzero(is_readable(batch.records))
        readable = (own[row] for row in rows)
        for images in chunks(batch.images, rows):
            logits = model.logits(images, cache=False)
            for probability, label in zip(
                top_probability(logits).tolist(), logits.argmax(axis=1), strict=True
            ):
                sure = None if model.threshold is None else probability >= model.threshold
                predictions.append(Prediction(next(readable), trained.classes[label], probability, sure))
    if lost := [(name, fault) for name, fault in faults if name in named and fault > Fault.CUT_SHORT]:
        raise DrodError(cannot_read(lost))
    warnings = fault_warnings(faults, len(files), max_skipped=None)
    if ranges:
        warnings += intensity_warnings(
            np.concatenate(ranges).__getitem__, trained.intensity_range, may_stop=False
        )
    for warning in warnings:
        display.warn(warning)
    return predictions
