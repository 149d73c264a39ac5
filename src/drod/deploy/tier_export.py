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
from drod.answers.calibration import own_threshold
from drod.answers.output import UNCHECKED, Answers, read_output
from drod.deploy.exported import EXPORT_FORMAT
from drod.deploy.return_types import Export
from drod.deploy.samples import Sample, labelled_sample, noise_sample
from drod.learners import open_model
from drod.results.metrics import percent
from drod.results.scoring import probability_bins
from drod.runs.held_out import has_held_out
from drod.runs.metadata_file import write_metadata
from drod.runs.model import Floats, Tier, chunks, input_batches, tier_of

FORMATS = ("onnx", "pt2")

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
        **model.rule.metadata(),
        **more_metadata,
    }
    with replacing(out) as partial:
        rows = np.sort(np.random.default_rng(0).permutation(sample.rows)[:_CALIBRATION_IMAGES])
        written = model.write(partial, kind, metadata, input_batches(sample.images, rows) if int8 else None)
        original, exported, difference = compare(model, written, sample, out, exact=not int8)
        rule = model.rule
        if int8 and rule.calibration.threshold is not None:
            bins = (_by_probability(answers, sample) for answers in (original, exported))
            rule = rule.with_calibration(threshold=own_threshold(rule.calibration, *bins))
        if kind == "onnx":
            _settle_metadata(partial, out, rule.metadata())
        size = partial.stat().st_size

    def accuracy(answers: Answers) -> float | None:
        if sample.labels is None:
            return None
        return percent(int((answers.labels == sample.labels).sum()), len(sample.labels))

    export = Export(
        path=out,
        file_bytes=size,
        images=len(sample.rows),
        agreement=100 * float(np.mean(original.labels == exported.labels)),
        largest_difference=difference,
        accuracy=accuracy(exported),
        original_accuracy=accuracy(original),
        threshold=rule.calibration.threshold if rule.checks else None,
        classes=trained.classes,
    )
    if (loss := (export.original_accuracy or 0) - (export.accuracy or 0)) > _NOTABLE_LOSS:
        display.warn(f"int8 costs this tier {loss:.1f} points of accuracy on {export.images:,} images.")
    if not rule.checks:
        display.warn(UNCHECKED)
    elif export.threshold is None and model.rule.calibration.threshold is not None:
        display.warn(
            f"No answer of this file is sure: in int8, {export.images:,} images show no threshold that keeps "
            "the aim. Give more with --data, or leave --int8 out."
        )
    return export


def compare(
    model: Tier, written: Callable[[Floats], Floats], sample: Sample, out: Path, exact: bool
) -> tuple[Answers, Answers, float]:
    """The answers of `model` and of `written` on `sample`, and the largest difference between their logits.

    The first image runs alone, to check a second batch size.
    """
    ours = []
    theirs = []
    for rows in (sample.rows[:1], sample.rows[1:]):
        for images in chunks(sample.images, rows):
            ours.append(model.rule.answers(model.outputs(images)))
            theirs += [
                read_output(written(inputs), model.rule.metadata()) for inputs in input_batches(images)
            ]
    original = Answers.joined(ours)
    exported = Answers.joined(theirs)
    difference = float(np.nan_to_num(np.abs(exported.logits - original.logits), nan=np.inf).max())
    if difference > (_TOLERANCE if exact else 1) * max(1, float(np.abs(original.logits).max())):
        raise DrodError(
            f"The exported model's logits are up to {difference:.3g} off the original's, so {out} was not "
            "written. Try the other --format, without --int8."
        )
    # An image whose likeness is just at the limit can fall on either side.
    if (
        exact
        and (differing := int((original.unknown != exported.unknown).sum())) > 1 + len(sample.rows) / 100
    ):
        raise DrodError(
            f"The exported model and the original differ on whether {differing:,} images are unknown, so "
            f"{out} was not written. Try the other --format."
        )
    return original, exported, difference


def _by_probability(answers: Answers, sample: Sample) -> np.ndarray:
    known = ~answers.unknown
    return probability_bins(
        answers.probabilities.max(axis=1)[known], (answers.labels == sample.labels)[known]
    )


def _settle_metadata(partial: Path, out: Path, of_rule: Mapping[str, str]) -> None:
    """Give the ONNX file `partial` its final rule's metadata, and write all of its metadata beside `out`."""
    import onnx

    model = onnx.load_model_from_string(content := partial.read_bytes())
    written = {entry.key: entry.value for entry in model.metadata_props}
    if (metadata := written | dict(of_rule)) != written:
        onnx.helper.set_model_props(model, metadata)
        partial.write_bytes(content := model.SerializeToString())
    write_metadata(out, metadata, content)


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
