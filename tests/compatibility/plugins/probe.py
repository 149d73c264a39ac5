"""A method of each kind that overrides the documented hooks, and keeps what it was last handed."""

import importlib
from typing import ClassVar

import numpy as np
import torch

from drod.methods import ClientRule, Continual, Geometry, Scheme, ServerRule, merge, register

# By name, so that drod does not take the tests for this plugin's own sources.
keep = importlib.import_module("compatibility.surface").HANDED.update


@register("probe_geometry")
class ProbeGeometry(Geometry):
    def cut(self, allowance):
        if allowance.network.classes == 4:  # not the stand-in that sizes are first checked on
            keep(allowance=allowance)
        return allowance.fit(allowance.widest())


@register("probe_scheme")
class ProbeScheme(Scheme):
    trains_smaller_tiers = True

    def check_settings(self, settings):
        keep(settings=settings)

    def recalibrates(self):
        keep(recalibrates=super().recalibrates())
        return False

    def masks_labels(self):
        keep(masks_labels=super().masks_labels())
        return True

    def select(self, assignment):
        keep(assignment=assignment, layout=assignment.layout)
        return super().select(assignment)

    def draw_tiers(self, own, budgets, steps, rng):
        keep(draw_tiers=(own, budgets, steps, type(rng).__name__))
        return super().draw_tiers(own, budgets, steps, rng)

    def loss(self, step):
        with torch.no_grad():
            logits = step.logits(step.drawn)
            keep(step=step, step_outputs=(logits, step.exits(step.own), step.objective(logits)))
        return super().loss(step)

    def adjust_gradients(self, gradients, weights, selection):
        keep(gradients=dict(gradients), step_weights=dict(weights), selection=selection)


@register("probe_client")
class ProbeClient(ClientRule):
    keeps: ClassVar = {"rounds": (1,)}
    sends: ClassVar = {"mean": ("features",), "counts": ("classes",)}

    def change_batch(self, batch, rng):
        keep(change_batch=(batch.probabilities(), type(rng).__name__))
        return batch

    def extra_loss(self, step):
        keep(local=step, start_features=step.features_with(step.start))

    def adjust_gradients(self, gradients, step):
        keep(local_gradients=dict(gradients))

    def end_round(self, end):
        features = end.features(end.fresh)
        keep(end=end, end_features=features)
        return {"mean": features.mean(dim=0), "counts": torch.ones(4)}

    def combine(self, means, old, shares):
        keep(combine=(means, old, shares))
        return means


@register("probe_server")
class ProbeServer(ServerRule):
    def aggregate(self, weights, updates, clock, memory):
        updates = list(updates)
        keep(weights=weights, updates=updates, clock=clock, memory=dict(memory))
        memory["rounds"] = torch.tensor([clock.elapsed + 1])
        return merge(weights, updates)


@register("probe_continual")
class ProbeContinual(Continual):
    buffer = "reservoir"
    needs_buffer = True
    replay_draws = 3
    stores_logits = True
    distils = True

    def loss(self, logits, batch):
        keep(logits=logits, batch=batch)
        return super().loss(logits, batch)

    def penalty(self, weights, companions, lr):
        keep(penalised=dict(weights), companions=companions, lr=lr)
        return super().penalty(weights, companions, lr)

    def hold_out(self, buffered, fresh, rng):
        keep(hold_out=(buffered, fresh, type(rng).__name__))
        return np.array([0])

    def end_task(self, task):
        question = {"number": torch.tensor([7])}
        keep(task=task, answers=list(task.ask(None, question)), top_answers=list(task.ask(0, question)))
        task.companions["anchor"] = task.model.weights
        task.record["probed"] = 1.0
        task.set_classifier(0, torch.ones(4, 32), torch.arange(4))

    def answer(self, visit):
        keep(visit=visit, visit_features=visit.features(visit.fresh))
        return {"doubled": 2 * visit.question["number"]}

    def accepts(self, answer, question, weights, classes):
        return super().accepts(answer, question, weights, classes)
