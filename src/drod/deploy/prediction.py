"""Predicts the class of each image file."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import repack_fields

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.answers.rule import UNCHECKED, Answers
from drod.data import find_images
from drod.data.checks.discarded import discarded_warnings
from drod.data.checks.signal import intensity_warnings
from drod.data.checks.source import cannot_read, fault_warnings
from drod.data.dataset import Fault
from drod.data.decode import decode_all, is_readable
from drod.deploy.opening import OpenedModel
from drod.deploy.return_types import Candidate, Prediction
from drod.runs.model import chunks

_LIKELIEST = 3


def as_predictions(
    answers: Answers, paths: Iterable[Path | None], classes: Sequence[str], is_checked: bool
) -> Iterator[Prediction]:
    """One for each of `answers`. It takes only as many of `paths`."""
    ranked = np.argsort(-answers.logits, axis=1, kind="stable")[:, :_LIKELIEST]
    rows = zip(
        ranked, answers.probabilities, answers.sure.tolist(), answers.unknown.tolist(), paths, strict=False
    )
    for labels, probabilities, sure, unknown, path in rows:
        best = tuple(Candidate(classes[label], float(probabilities[label])) for label in labels)
        checks = {"sure": sure, "unknown": unknown} if is_checked else {}
        yield Prediction(path, best[0].label, best[0].probability, likeliest=best, **checks)


def predict_files(run: Path, paths: Sequence[Path], tier: int, display: Display) -> list[Prediction]:
    """One prediction for each readable image under `paths`. Only one batch is in memory at a time.

    An unreadable file that `paths` itself names is an error, so that callers can pair the two lists.
    """
    opened = OpenedModel(run)
    trained = opened.description
    model = opened.tier(tier)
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
            answers, _ = model.answers(images, cache=False)
            predictions += as_predictions(answers, readable, trained.classes, model.checks)
    if lost := [(name, fault) for name, fault in faults if name in named and fault > Fault.CUT_SHORT]:
        raise DrodError(cannot_read(lost))
    warnings = fault_warnings(faults, len(files), max_skipped=None) + discarded_warnings(files)
    if ranges:
        warnings += intensity_warnings(
            np.concatenate(ranges).__getitem__, trained.intensity_range, may_stop=False
        )
    for warning in warnings + [UNCHECKED] * (not model.checks):
        display.warn(warning)
    return predictions
