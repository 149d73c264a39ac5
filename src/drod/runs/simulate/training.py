"""Drives the server's rounds to the end: scoring, logging and saving after each."""

import time
from collections.abc import Iterable
from pathlib import Path

from drod._utils.display import Display
from drod.data import Stream
from drod.federated.evaluation import ScoredSet, score
from drod.federated.server import RoundRecord, Schedule, Server
from drod.methods.experiment import Experiment
from drod.nn.engine import Runtime, Workers
from drod.nn.preprocessing import resident
from drod.results import metrics
from drod.runs.checkpoint import CheckpointWriter, RunState
from drod.runs.ledger import Ledger
from drod.runs.round_log import round_log
from drod.runs.simulate.transport import Connect


class Stopwatch:
    def __init__(self) -> None:
        self._last = time.perf_counter()

    def lap(self, ledger: Ledger, part: str | None) -> float:
        """Book the time since the last lap to the total, and to `part` of it."""
        now = time.perf_counter()
        seconds, self._last = now - self._last, now
        for name in {"total", part or "total"}:
            ledger.seconds[name] += seconds
        return seconds


def warn_once(ledger: Ledger, warnings: Iterable[str], display: Display) -> None:
    for warning in warnings:
        if warning not in ledger.warnings:
            ledger.warnings.append(warning)
            display.warn(warning)


def train(
    experiment: Experiment,
    runtime: Runtime,
    stream: Stream,
    schedule: Schedule,
    state: RunState,
    folder: Path,
    display: Display,
    stopwatch: Stopwatch,
    connect: Connect,
) -> None:
    server_state, ledger, tasks = state.server, state.ledger, schedule.tasks
    remaining = (len(tasks) - server_state.task) * schedule.rounds - server_state.round
    done = server_state.elapsed - ledger.first_round
    scored = ScoredSet(
        resident(stream.scored_images, runtime.device), stream.scored_labels, stream.scored_by_task
    )
    with (
        Workers(runtime) as workers,
        connect(experiment, runtime, stream, state, workers) as clients,
        CheckpointWriter(folder) as checkpoints,
        round_log(folder, ledger.first_round, done, experiment.settings.runtime.tensorboard) as log,
        display.progress("Round", done + remaining, done) as advance,
    ):
        stopwatch.lap(ledger, "setup")
        for record in Server(experiment, schedule, server_state, clients.transport).rounds():
            record.figures["seconds"] = stopwatch.lap(ledger, "train")
            warn_once(ledger, record.warnings, display)
            if record.ends_task:
                learned, model = tasks[: server_state.task], server_state.model
                kernels = runtime.exact_kernels if len(learned) == len(tasks) else runtime.kernels
                tiers = (model.tier_model(tier) for tier in range(len(model.tiers)))
                own = (score(tier, scored, learned, kernels, workers) for tier in tiers)
                ledger.add_scores(clients.score(record) if clients.score else list(own))
                record.figures |= _latest_scores(ledger)
                stopwatch.lap(ledger, "evaluate")
            ledger.add_round(record)
            log(record)
            checkpoints.save(state)
            advance(_status(record, len(tasks), ledger))
    stopwatch.lap(ledger, "train")


def _latest_scores(ledger: Ledger) -> dict[str, float]:
    figures = {}
    for index, tier in enumerate(ledger.tiers):
        for name, matrix in (("class_il", tier.class_il), ("task_il", tier.task_il)):
            if matrix and (accuracy := metrics.mean(matrix[-1])) is not None:
                figures[f"{name}/{index}"] = accuracy
    return figures


def _status(record: RoundRecord, tasks: int, ledger: Ledger) -> str:
    status = f"Task {record.clock.task + 1}/{tasks}"
    if record.loss is not None:
        status += f", loss {record.loss:.2f}"
    accuracy = metrics.mean(metrics.mean(tier.class_il[-1]) for tier in ledger.tiers if tier.class_il)
    return status if accuracy is None else f"{status}, class-IL so far {accuracy:.1f}%"
