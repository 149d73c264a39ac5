"""Scores a tier on labelled images, and notices if its BatchNorm statistics lag its weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from drod._utils.errors import DrodError
from drod._utils.seeds import generator
from drod.answers.likeness import marking_blanks
from drod.answers.output import Outputs
from drod.data.dataset import Images
from drod.nn.engine import AnyKernels, Workers
from drod.nn.model import GlobalModel, TierModel, training_pass
from drod.nn.preprocessing import normalise, resident
from drod.results.metrics import predict_among
from drod.results.scoring import Counts, Score, count_answers
from drod.runs.model import joined

_PIXELS_PER_BATCH = 2**16
_IMAGES = 128
# A loss must be so large a share of the images, and so many standard errors of the paired difference.
_NOTABLE_LOSS = 0.15
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class ScoredSet:
    images: Tensor
    """uint8 [N, S, S, 3]."""
    labels: NDArray[np.int64]
    by_task: Sequence[NDArray[np.int64]]
    """Each task's rows."""
    clients: Sequence[str] = ()
    """The client that each image names, if any does."""


def outputs_in_batches(
    model: TierModel,
    images: Tensor,
    rows: NDArray[np.int64],
    kernels: AnyKernels,
    workers: Workers,
    marks_blanks: bool = True,
) -> Iterator[tuple[NDArray[np.int64], Outputs]]:
    """Yields batches of `rows`, each with the outputs for those uint8 `images`."""
    # Folding here puts it on the main stream, which the workers wait for.
    folded = model.folded_for(kernels)
    device = next(iter(folded.values())).device

    @torch.no_grad()
    def run(batch: NDArray[np.int64]) -> tuple[NDArray[np.int64], Outputs]:
        pixels = images[torch.from_numpy(batch)].to(device)
        features = model.features(normalise(pixels), kernels)
        scores = model.layout.wiring.classify(folded, [features])[-1].cpu().numpy()
        if not np.isfinite(scores).all():
            raise DrodError("Training has diverged: the model's outputs are not finite. Lower train.lr.")
        if marks_blanks:
            features = marking_blanks(features, pixels.permute(0, 3, 1, 2).contiguous() / 255)
        return batch, Outputs(scores, features.cpu().numpy())

    size = max(1, _PIXELS_PER_BATCH // images.shape[1] ** 2) * (16 if device.type == "cuda" else 1)
    return workers.map(run, (rows[start : start + size] for start in range(0, len(rows), size)))


def logits_in_batches(
    model: TierModel, images: Tensor, rows: NDArray[np.int64], kernels: AnyKernels, workers: Workers
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float32]]]:
    """The same with only the scores, [len(rows), classes]."""
    batches = outputs_in_batches(model, images, rows, kernels, workers, marks_blanks=False)
    return ((batch, outputs.scores) for batch, outputs in batches)


def outputs_of(model: TierModel, images: Images, kernels: AnyKernels, workers: Workers) -> Outputs:
    """For at least one image."""
    tensor = resident(images, torch.device("cpu"))
    return joined(
        some for _, some in outputs_in_batches(model, tensor, np.arange(len(images)), kernels, workers)
    )


def score(
    model: TierModel, scored: ScoredSet, tasks: Sequence[Sequence[int]], kernels: AnyKernels, workers: Workers
) -> Score:
    """Score on `tasks`, which are those that have been learned so far."""
    return count(model, scored, tasks, kernels, workers).score()


def count(
    model: TierModel, scored: ScoredSet, tasks: Sequence[Sequence[int]], kernels: AnyKernels, workers: Workers
) -> Counts:
    def logits_of(rows: NDArray[np.int64]) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float32]]]:
        return logits_in_batches(model, scored.images, rows, kernels, workers)

    return count_answers(logits_of, scored.labels, scored.by_task, tasks, scored.clients)


def stale_statistics_warnings(
    model: GlobalModel, scored: ScoredSet, rows: Sequence[np.ndarray], kernels: AnyKernels
) -> list[str]:
    """Compare each tier with itself under a batch's own statistics, on a sample of the `rows` of `scored`."""
    sample = generator(0, "stale statistics").permutation(np.unique(np.concatenate(rows)))[:_IMAGES]
    if not (len(sample) > 1 and (losses := list(_losses(model, scored, sample, kernels)))):
        return []
    return [
        "BatchNorm's running statistics lag the weights, as they do after few steps, so the scores are too "
        f"low. On {len(sample)} held-out images, fresh statistics take {'; '.join(losses)}. "
        "Set train.recalibrate=true."
    ]


@torch.no_grad()
def _losses(model: GlobalModel, scored: ScoredSet, sample: np.ndarray, kernels: AnyKernels) -> Iterator[str]:
    labels = scored.labels[sample]
    images = normalise(scored.images[torch.from_numpy(sample)].to(model.device))
    for index, tier in enumerate(map(model.tier_model, range(len(model.tiers)))):
        if not tier.statistics:
            continue
        scratch = {name: running.clone() for name, running in tier.statistics.items()}
        measured = training_pass(tier.layout, tier.weights, scratch, images, kernels)[-1]
        now, fresh = (
            predict_among(logits.cpu().numpy(), np.unique(labels).tolist()) == labels
            for logits in (tier.logits(images, kernels), measured)
        )
        loss = fresh.sum() - now.sum()
        if loss >= max(_NOTABLE_LOSS * len(labels), _STANDARD_ERRORS * math.sqrt((now != fresh).sum())):
            yield f"tier {index} from {now.mean():.0%} to {fresh.mean():.0%}"
