"""`drod.predict`. With an ONNX file it imports little, since scripts start it once for each photo."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import Source, as_path
from drod.answers.output import UNCHECKED, Answers
from drod.data import find_images
from drod.data.checks.discarded import discarded_warnings
from drod.data.checks.intensity import intensity_warnings
from drod.data.checks.source import cannot_read, fault_warnings
from drod.data.dataset import RECORD, Fault
from drod.data.decode import decode_all, is_readable
from drod.deploy.opening import OpenedModel
from drod.deploy.return_types import Candidate, Prediction
from drod.runs.model import chunks, load_backbones

_LIKELIEST = 3
_RANGE_FIELDS = ["white", "low", "high"]
_RANGE = np.dtype([(name, RECORD[name]) for name in _RANGE_FIELDS])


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


def predict(
    run: Source,
    images: Source | Iterable[Source],
    *,
    tier: int = 0,
    plugins: Source | Iterable[Source] = (),
    display: Display | None = None,
) -> list[Prediction]:
    """The likeliest class of each of `images`, which are files or folders of them.

    An unreadable file that `images` itself names is an error, so that callers can pair the two lists.
    """
    load_backbones(plugins)
    display = display or Display()
    paths = [as_path(path) for path in ([images] if isinstance(images, str | os.PathLike) else images)]
    opened = OpenedModel(as_path(run))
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
        ranges.append(batch.records[_RANGE_FIELDS].astype(_RANGE))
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
