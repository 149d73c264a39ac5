"""Replay for a pretrained start: a teacher for the features, and classifiers finished from totals.

A few hundred labels would wear the pretrained features down, and cannot rebuild those of a narrow tier. So
wherever a client can run the pretrained network, each tier also learns to give that network's features.

The trained head has learnt from the photos of all clients, but is shared by the tiers and favours recent
classes. A linear discriminant analysis (LDA) has neither fault, but only the photos of the clients that can
run the tier. The classifier is a blend of the two.
"""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from drod.methods.arguments import Batch, TaskEnd, Visit
from drod.methods.client_rules import ClientRule, LocalStep
from drod.methods.clock import Classes
from drod.methods.continual.base import Continual
from drod.nn.tensors import Tensors, are_alike
from drod.settings.section import BelowOne, NonNegative, Number, Positive

_TINY = 1e-6


class ErLda(Continual, ClientRule):
    imitation: NonNegative = 8.0
    """The weight of 1 − the cosine to the teacher's features. Tier 0 has twice that."""
    gain: Positive = 4.0
    """Multiplies the logits in training, so that the head learns faster than pretrained features change."""
    smoothing: BelowOne = 0.1
    """The share of each label that is spread over the classes."""
    shrinkage: Positive = 2.0
    """What is added to each feature's variance within a class, as a share of the mean variance."""
    views: Annotated[int, Field(ge=0, le=32)] = 3
    """Augmented copies of each image, from which the LDA learns what a crop or a flip changes."""
    blend: Annotated[Number, Field(ge=0, le=1)] = 0.7
    """The LDA's share of a class's logit, times n / (n + 1) for a class with n photos."""

    buffer = "balanced"
    imitates_start = True
    needs_buffer = True
    replay_draws = 1

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        seen = logits[:, : batch.classes.seen]
        # This centres the features. Their mean is so much longer than the rest that it would limit the rate.
        centred = self.gain * (seen - seen.mean(dim=0))
        log_prior = batch.log_prior[: batch.classes.seen]
        spread = F.cross_entropy(centred + log_prior, log_prior.softmax(dim=0).expand_as(centred))
        return (1 - self.smoothing) * batch.cross_entropy(centred) + self.smoothing * spread

    def extra_loss(self, step: LocalStep) -> Tensor | None:
        if step.batch.teacher_features is None or len(step.features) == 1:
            return None
        # A narrow tier's features are the first of the teacher's.
        taught = step.batch.teacher_features[:, : step.features.shape[1]]
        cosine = F.cosine_similarity(step.features - step.features.mean(dim=0), taught - taught.mean(dim=0))
        return self.imitation * (2 if step.tier == 0 else 1) * (1 - cosine).mean()

    def end_task(self, task: TaskEnd) -> None:
        for tier, layout in enumerate(task.model.ladder.layouts):
            question = {"width": torch.tensor([layout.widths[layout.wiring.exits[-1].inputs]])}
            totals: Tensors = {}
            for answer in task.ask(tier, question):
                totals = {name: totals.get(name, 0) + part.double() for name, part in answer.tensors.items()}
            if not totals:
                task.warn(f"No client with images can run tier {tier}, so its classifier was not solved.")
                continue
            trained = task.model.tier_model(tier).weights[f"{layout.wiring.exits[-1].name}.weight"]
            task.set_classifier(tier, *self.classifier(trained.double(), **totals))

    def classifier(
        self, trained: Tensor, counts: Tensor, sums: Tensor, gram: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The blend's weight and bias, from the `trained` head's weight and the totals of `answer`."""
        images = counts.sum().clamp(min=1)
        mean = sums.sum(dim=0) / images
        covariance = gram / images - mean.outer(mean)

        def spread(weight: Tensor) -> Tensor:
            """How far the logits of the classes that have photos vary over those photos."""
            own = weight[counts > 0]
            return ((own @ covariance) * own).sum().clamp(min=0).sqrt()

        # As `loss` reads it: on centred features, so that the trained bias cancels.
        trained = self.gain * trained
        solved, solved_bias = discriminant(counts, sums, gram, self.shrinkage)
        scale = (spread(trained) + _TINY) / (spread(solved) + _TINY)
        share = self.blend * counts / (counts + 1)
        weight = (1 - share)[:, None] * trained + (share * scale)[:, None] * solved
        return weight, -(1 - share) * (trained @ mean) + share * scale * solved_bias

    def answer(self, visit: Visit) -> Tensors:
        """Totals in which an image counts once, in equal parts for itself and for its augmented views."""
        members = F.one_hot(visit.augmented.labels, len(visit.classes.current)).float()
        features = torch.cat([visit.features(visit.buffered), visit.features(visit.fresh)])
        sums = members.T @ features
        gram = features.T @ features
        for _ in range(self.views):
            features = visit.features(visit.augmented)
            sums += members.T @ features
            gram += features.T @ features
        return {
            "counts": members.sum(dim=0),
            "sums": sums / (1 + self.views),
            "gram": gram / (1 + self.views),
        }

    def accepts(self, answer: Tensors, question: Tensors, weights: Tensors, classes: Classes) -> bool:
        is_alike = are_alike(answer, self.answer_like(question, weights, classes))
        return is_alike and bool((answer["counts"] >= 0).all())

    def answer_like(self, question: Tensors, weights: Tensors, classes: Classes) -> Tensors:
        count = len(classes.current)
        width = int(question["width"])
        return {
            "counts": torch.zeros(count),
            "sums": torch.zeros(count, width),
            "gram": torch.zeros(width, width),
        }


def discriminant(counts: Tensor, sums: Tensor, gram: Tensor, shrinkage: float) -> tuple[Tensor, Tensor]:
    """A linear layer under which all classes are equally likely beforehand.

    `counts` is [classes], `sums` of each class's features [classes, features], and `gram` the sum of the
    features' outer products. A class with no image gets zeros, and the others' logits average 0.
    """
    known = counts > 0.5
    means = sums / counts.clamp(min=1)[:, None]
    within = (gram - means.T @ sums) / counts.sum().clamp(min=1)
    centre = means[known].sum(dim=0) / known.sum().clamp(min=1)
    offsets = (means - centre) * known[:, None]
    # With one image in each class, only the distances between classes give a scale.
    variance = within.diagonal().mean().clamp(min=0) + _TINY * (1 + gram.diagonal().mean())
    within.diagonal().add_(shrinkage * variance)
    weight = torch.linalg.solve(within, offsets.T).T
    bias = -(weight * (means + centre)).sum(dim=1) / 2
    return weight, (bias - bias[known].sum() / known.sum().clamp(min=1)) * known
