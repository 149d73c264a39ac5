"""A client: from a request, its images and its state, to a reply and its next state."""

import math
import threading
from concurrent.futures import CancelledError
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from drod._utils.seeds import generator
from drod.federated.client.batches import draw_steps, load_steps, own_tier_share
from drod.federated.client.buffers import Reservoir, balanced
from drod.federated.client.graph_trainer import GraphTrainer, can_use_graphs
from drod.federated.client.local_data import Pool, Shard
from drod.federated.client.state import ClientState
from drod.federated.client.trainer import Trainer
from drod.federated.messages import Reply, Request
from drod.methods.continual import Batch, Visit
from drod.methods.experiment import Experiment
from drod.nn.engine import Runtime, training_pass
from drod.nn.model import Ladder, TierModel
from drod.nn.tensors import under

_RECALIBRATION_IMAGES = 512
_RECALIBRATION_BATCH = 128
# Keeps the log finite for a class that a client does not have.
_SMALLEST_PRIOR = 1e-8


class Client:
    """The code of every client of a run. It keeps nothing about any of them, so threads can share it."""

    def __init__(
        self, experiment: Experiment, ladder: Ladder, runtime: Runtime, stopping: threading.Event
    ) -> None:
        self._experiment, self._ladder, self._runtime, self._stopping = experiment, ladder, runtime, stopping
        self._settings, self._continual = experiment.settings, experiment.continual
        self._replaying: dict[tuple[int, int], GraphTrainer] = {}
        runtime.kernels.prepare()

    def handle(self, request: Request, shard: Shard, state: ClientState) -> tuple[Reply, ClientState]:
        pool = Pool(state, shard)
        match request.kind:
            case "train":
                return self._train(request, pool, state)
            case "recalibrate":
                return self._recalibrate(request, pool), state
            case "answer":
                return self._answer(request, pool), state
            case "close":
                return Reply(0), self._close(request, pool, state)

    def _train(self, request: Request, pool: Pool, state: ClientState) -> tuple[Reply, ClientState]:
        """The only step loop."""
        buffered, fresh, _ = self._split(request, pool)
        fresh = self._portion(request, fresh)
        if not len(fresh):
            return Reply(0), state
        state = replace(state, owned=state.owned.index_fill(0, pool.upload(pool.labels[fresh]), True))
        offering = self._continual.buffer == "reservoir" and state.offered_task < request.clock.task
        reservoir = Reservoir(
            self._experiment.buffer_slots[request.client], buffered, state.offers, len(fresh)
        )
        train, scheme = self._settings.train, self._experiment.scheme
        rng = self._rng("batches", request)
        draws = list(draw_steps(fresh, reservoir, offering, self._continual.replay_draws, train, rng))
        tiers = self._draw_tiers(request, len(draws))
        log_prior = self._log_prior(pool, fresh, np.concatenate([buffered, reservoir.held]))
        logits = self._logit_store(state, len(pool.labels) if offering else pool.buffered)

        trainer = self._trainer(request, state.owned)
        total_loss = torch.zeros((), device=pool.device)
        steps = load_steps(draws, pool, self._settings.data, self._rng("augmentation", request))
        for tier, (draw, rows, images, labels) in zip(tiers, steps, strict=True):
            if self._stopping.is_set():
                raise CancelledError
            new = draw.parts[0]
            stored = logits[rows[new:]] if logits is not None and len(draw.parts) > 1 else None
            if logits is not None and draw.offers:
                logits[rows[:new]] = trainer.observe(images[:new])
            total_loss += trainer.step(
                tier, Batch(images, labels, draw.parts, request.classes, log_prior, stored)
            )

        if offering:
            state = _refill(state, pool, reservoir.held, request, logits)
            state = replace(state, offers=reservoir.offers)
        tensors = trainer.outcome() | ({"owned": state.owned} if scheme.masks_labels() else {})
        return Reply(len(fresh), tensors, float(total_loss) / len(draws)), state

    def _draw_tiers(self, request: Request, steps: int) -> list[int]:
        budgets, rng = self._settings.fleet.budgets, self._rng("tiers", request)
        tiers = self._experiment.scheme.draw_tiers(request.tier, budgets, steps, rng)
        if not self._settings.train.favour_own_tier:
            return tiers
        share = own_tier_share(budgets[request.tier :])
        return [request.tier if rng.random() < share else tier for tier in tiers]

    def _trainer(self, request: Request, owned: Tensor) -> Trainer:
        arguments = (self._experiment, self._ladder, self._runtime.kernels, request, owned)
        if not (self._runtime.new_recorder and can_use_graphs(self._experiment)):
            return Trainer(*arguments)
        key = (threading.get_ident(), request.tier)
        if key not in self._replaying:
            self._replaying[key] = GraphTrainer(*arguments, self._runtime.new_recorder())
        self._replaying[key].load(request, owned)
        return self._replaying[key]

    @torch.no_grad()
    def _recalibrate(self, request: Request, pool: Pool) -> Reply:
        """Measure a tier's BatchNorm statistics on the task's images and the buffer, shuffled together."""
        rows = self._rng("recalibration", request).permutation(len(pool.labels))[:_RECALIBRATION_IMAGES]
        if not len(rows):
            return Reply(0)
        layout, weights = self._ladder.layouts[request.tier], under("weights", request.tensors)
        statistics = {name: start.to(pool.device) for name, start in layout.initial_statistics().items()}
        examples, measured = pool.examples(rows), 0
        for positions in np.array_split(np.arange(len(rows)), math.ceil(len(rows) / _RECALIBRATION_BATCH)):
            measured += len(positions)
            share = len(positions) / measured  # as a momentum, this makes the running mean a plain mean
            training_pass(layout, weights, statistics, examples.read(positions), self._runtime.kernels, share)
        return Reply(len(rows), statistics)

    def _answer(self, request: Request, pool: Pool) -> Reply:
        buffered, fresh, held_out = map(pool.examples, self._split(request, pool))
        model = TierModel.from_tensors(self._ladder.layouts[request.tier], request.tensors)
        question, rng = under("question", request.tensors), self._rng("answer", request)
        visit = Visit(question, model, self._runtime.kernels, request.classes, fresh, buffered, held_out, rng)
        tensors = self._continual.answer(visit) if len(pool.labels) else {}
        return Reply(max(1, len(fresh)) if tensors else 0, tensors)

    def _close(self, request: Request, pool: Pool, state: ClientState) -> ClientState:
        if state.offered_task == request.clock.task:
            return state
        slots = self._experiment.buffer_slots[request.client]
        return _refill(state, pool, balanced(pool.labels, slots, self._rng("balance", request)), request)

    def _split(self, request: Request, pool: Pool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The pool's rows that are buffered, fresh and held out. These stay the same all through a task."""
        rng = generator(self._settings.seed, "hold-out", request.clock.task, request.client)
        held_out = self._continual.hold_out(pool.labels[: pool.buffered], pool.labels[pool.buffered :], rng)
        rows = np.delete(np.arange(len(pool.labels)), held_out)
        return rows[rows < pool.buffered], rows[rows >= pool.buffered], held_out

    def _portion(self, request: Request, fresh: np.ndarray) -> np.ndarray:
        """Pooled tasks take several rounds for each pass over the images, so that steps stay comparable."""
        portions = request.clock.rounds // self._settings.train.rounds
        if portions == 1:
            return fresh
        sweep, portion = divmod(request.clock.round, portions)
        rng = generator(self._settings.seed, "portions", request.clock.task, sweep, request.client)
        return rng.permutation(fresh)[portion::portions]

    def _log_prior(self, pool: Pool, fresh: np.ndarray, buffered: np.ndarray) -> Tensor:
        """The log of each class's share of the new images plus its share of the replayed ones."""
        prior = np.zeros(self._ladder.network.classes, dtype=np.float32)
        if not self._settings.train.prior_correction:
            return pool.upload(prior)
        for rows in (fresh, buffered):
            prior += np.bincount(pool.labels[rows], minlength=len(prior)) / max(1, len(rows))
        return pool.upload(np.log(np.maximum(prior, _SMALLEST_PRIOR)))

    def _logit_store(self, state: ClientState, rows: int) -> Tensor | None:
        """The buffer's logits, with room for those of the images on offer."""
        if not self._continual.stores_logits:
            return None
        if state.logits is not None and len(state.logits) == rows:
            return state.logits
        store = torch.full((rows, self._ladder.network.classes), torch.nan, device=state.images.device)
        if state.logits is not None:
            store[: len(state.logits)] = state.logits
        return store

    def _rng(self, purpose: str, request: Request) -> np.random.Generator:
        return generator(
            self._settings.seed, purpose, request.clock.task, request.clock.round, request.client
        )


def _refill(
    state: ClientState, pool: Pool, rows: np.ndarray, request: Request, logits: Tensor | None = None
) -> ClientState:
    return replace(
        state,
        images=pool.pixels(rows),
        labels=pool.upload(pool.labels[rows]),
        logits=None if logits is None else logits[pool.upload(rows)],
        offered_task=request.clock.task,
    )
