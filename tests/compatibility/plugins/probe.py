"""A method of each kind that overrides every hook as it was released, and keeps what it was last handed."""

import importlib

import numpy as np
import torch

from drod.methods import Continual, Geometry, Scheme, ServerRule, merge, register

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

    def check(self, settings):
        keep(settings=settings)

    def geometry(self, chosen):
        keep(chosen_geometry=chosen)
        return super().geometry(chosen)

    def server_rule(self, chosen):
        keep(chosen_rule=chosen)
        return super().server_rule(chosen)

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

    def answer(self, visit):
        images = visit.fresh.read(np.arange(3))
        read = (images, list(visit.fresh.batches(10)), visit.model.logits(images, visit.kernels))
        keep(visit=visit, visit_outputs=read)
        return {"doubled": 2 * visit.question["number"]}

    def accepts(self, answer, question, weights, classes):
        return super().accepts(answer, question, weights, classes)
