"""Exports one tier to a file, which is kept only if its logits match the tier's."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.files import replacing
from drod.deploy.return_types import Export
from drod.deploy.samples import Sample, labelled_sample, noise_sample
from drod.learners import open_model
from drod.results.metrics import percent
from drod.runs.held_out import has_held_out
from drod.runs.model import Floats, Tier, chunks, input_batches, tier_of

FORMATS = ("onnx", "pt2")
EXPORT_FORMAT = 1

_CALIBRATION_IMAGES = 256
# Of the largest logit. Another order of float32 sums stays far below this, and any real fault far above.
_TOLERANCE = 1e-3
_NOTABLE_LOSS = 1.0


def export_tier(
    run: Path,
    out: Path,
    tier: int,
    kind: str | None,
    int8: bool,
    source: str | None,
    label_column: str,
    display: Display,
    more_metadata: Mapping[str, str] = MappingProxyType({}),
) -> Export:
    kind = _checked_format(out, kind, int8)
    trained = open_model(run)
    trained.check_format(kind)
    model = tier_of(trained, tier)
    if source is not None or int8 or has_held_out(run):
        sample = labelled_sample(run, trained, source, label_column, display)
    else:
        sample = noise_sample(trained.image_size)
    metadata = {
        "drod_format": str(EXPORT_FORMAT),
        "classes": json.dumps(trained.classes, ensure_ascii=False),
        "image_size": str(trained.image_size),
        "resize": trained.resize,
        "intensity_range": json.dumps(trained.intensity_range),
        "tier": str(trained.first_tier or tier),
        **more_metadata,
    }
    with replacing(out) as partial:
        rows = np.sort(np.random.default_rng(0).permutation(sample.rows)[:_CALIBRATION_IMAGES])
        written = model.write(partial, kind, metadata, input_batches(sample.images, rows) if int8 else None)
        export = compare(model, written, sample, out, partial.stat().st_size, exact=not int8)
    if (loss := (export.original_accuracy or 0) - (export.accuracy or 0)) > _NOTABLE_LOSS:
        display.warn(f"int8 costs this tier {loss:.1f} points of accuracy on {export.images:,} images.")
    return export


def compare(
    model: Tier, written: Callable[[Floats], Floats], sample: Sample, out: Path, size: int, exact: bool
) -> Export:
    """Compare `model` and `written` on `sample`. The first image runs alone, to check a second batch size."""
    ours = []
    theirs = []
    difference = 0.0
    scale = 1.0
    for rows in (sample.rows[:1], sample.rows[1:]):
        for images in chunks(sample.images, rows):
            expected = model.logits(images)
            found = np.concatenate(list(map(written, input_batches(images))))
            difference = max(difference, float(np.nan_to_num(np.abs(found - expected), nan=np.inf).max()))
            scale = max(scale, float(np.abs(expected).max()))
            ours.append(expected.argmax(axis=1))
            theirs.append(found.argmax(axis=1))
    if difference > (_TOLERANCE if exact else 1) * scale:
        raise DrodError(
            f"The exported model's logits are up to {difference:.3g} off the original's, so {out} was not "
            "written. Try the other --format, without --int8."
        )
    original = np.concatenate(ours)
    exported = np.concatenate(theirs)

    def accuracy(answers: np.ndarray) -> float | None:
        return None if sample.labels is None else percent(int((answers == sample.labels).sum()), len(answers))

    agreement = 100 * float(np.mean(original == exported))
    return Export(out, size, len(original), agreement, difference, accuracy(exported), accuracy(original))


def _checked_format(out: Path, kind: str | None, int8: bool) -> str:
    suffix = out.suffix.lower().removeprefix(".")
    kind = kind or (suffix if suffix in FORMATS else "onnx")
    if kind not in FORMATS:
        raise DrodError(f"--format cannot be {kind!r}. Choose from: {listing(FORMATS)}.")
    if suffix in FORMATS and suffix != kind:
        raise DrodError(f"--format is {kind}, but {out} ends in .{suffix}. Change one of them.")
    if int8 and kind != "onnx":
        raise DrodError("--int8 works through ONNX Runtime, so it needs --format onnx.")
    if os.path.lexists(out):
        raise DrodError(f"{out} exists already. Remove it, or name another file with --out.")
    return kind
