"""Continual methods that set the class variables in mixtures that no shipped method has."""

from drod.methods import Continual, register


@register("remembering")
class Remembering(Continual):
    buffer = "reservoir"
    replay_draws = 3
    stores_logits = True
    distils = True

    def loss(self, logits, batch):
        loss = sum(batch.cross_entropy(logits, part) / (part + 1) for part in range(len(batch.parts)))
        if batch.stored_logits is not None:
            loss = loss + (logits[batch.parts[0] :] - batch.stored_logits).square().mean()
        if batch.teacher_logits is not None:
            loss = loss + (logits - batch.teacher_logits).square().mean()
        return loss


@register("pooled")
class Pooled(Continual):
    buffer = "reservoir"
    replay_draws = 1
    separate_passes = True
    pools_tasks = True
