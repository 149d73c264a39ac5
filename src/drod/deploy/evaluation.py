"""Scores every tier of a finished run, overall and by class."""

from pathlib import Path

import numpy as np

from drod._utils.display import Display
from drod.deploy.return_types import Evaluation, TierEvaluation
from drod.deploy.samples import labelled_sample
from drod.learners import open_model
from drod.runs.model import chunks


def evaluate_run(run: Path, source: str | None, label_column: str, display: Display) -> Evaluation:
    trained = open_model(run)
    sample = labelled_sample(run, trained, source, label_column, display)
    assert sample.labels is not None
    images = np.bincount(sample.labels, minlength=len(trained.classes))
    tiers = []
    with display.progress("Scoring tier", trained.tiers) as advance:
        for tier in range(trained.tiers):
            model = trained.tier(tier)
            batches = chunks(sample.images, sample.rows)
            answers = np.concatenate([model.logits(some).argmax(axis=1) for some in batches])
            hits = np.bincount(sample.labels[answers == sample.labels], minlength=len(images))
            tiers.append(
                TierEvaluation(
                    accuracy_per_image=100 * int(hits.sum()) / len(answers),
                    accuracy_per_class=100 * float(np.mean(hits[images > 0] / images[images > 0])),
                    hits=tuple(hits.tolist()),
                )
            )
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
