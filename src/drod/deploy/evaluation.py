"""Scores every tier of a model, overall and by class."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from drod._utils.display import Display
from drod.answers.output import Answers
from drod.data.dataset import Integers, Mask
from drod.deploy.opening import OpenedModel
from drod.deploy.return_types import Evaluation, TierEvaluation
from drod.deploy.samples import labelled_sample
from drod.results.metrics import wilson_interval
from drod.runs.model import chunks


def evaluate_run(run: Path, source: str | None, label_column: str, display: Display) -> Evaluation:
    opened = OpenedModel(run)
    trained = opened.description
    sample = labelled_sample(run, trained, source, label_column, display)
    assert sample.labels is not None
    images = np.bincount(sample.labels, minlength=len(trained.classes))
    tiers = []
    with display.progress("Scoring tier", trained.tiers) as advance:
        for tier in range(trained.tiers):
            model = opened.tier(tier)
            batches = (model.answers(some)[0] for some in chunks(sample.images, sample.rows))
            tiers.append(evaluate_answers(batches, sample.labels, len(images), model.checks))
            advance("")
    return Evaluation(
        trained.classes,
        tuple(images.tolist()),
        sample.unknown_classes,
        tuple(tiers),
        sample.trained_images,
        sample.warnings,
        trained.first_tier,
    )


def evaluate_answers(
    batches: Iterable[Answers], labels: Integers, classes: int, is_checked: bool
) -> TierEvaluation:
    """`batches` are the answers to the images that have these `labels`, in order."""
    kept = ((answers.labels, answers.sure, answers.unknown) for answers in batches)
    answered, sure, unknown = map(np.concatenate, zip(*kept, strict=True))
    is_right = answered == labels
    images = np.bincount(labels, minlength=classes)
    hits = np.bincount(labels[is_right], minlength=classes)
    low, high = wilson_interval(int(hits.sum()), len(labels))

    def count(marked: Mask) -> int | None:
        return int(marked.sum()) if is_checked else None

    return TierEvaluation(
        accuracy_per_image=100 * int(hits.sum()) / len(labels),
        accuracy_per_class=100 * float(np.mean(hits[images > 0] / images[images > 0])),
        hits=tuple(hits.tolist()),
        interval=(100 * low, 100 * high),
        sure=count(sure),
        sure_hits=count(sure & is_right),
        unknown=count(unknown),
    )
