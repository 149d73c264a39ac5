"""drod as a contender: real rounds of its server and clients, on random images."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from drod.data import Scenario
from drod.exchange.in_process import InProcess
from drod.exchange.rounds import Exchange
from drod.methods import Fjord, register
from drod.methods.experiment import assemble
from drod.nn.engine import Workers, choose_runtime
from drod.nn.model import GlobalModel
from drod.settings import Settings
from drod.trained.local import ClientState
from drod.trained.rounds import Schedule, ServerState, run_rounds
from drod.trained.simulation import SimulatedClients
from drod.trained.timing import RoundTimer

CLASSES = 100
_GPU_WARM_UP_ROUNDS = 6


@register("in_turn")
class InTurn(Fjord):
    """Takes the affordable tiers in turn, so that every round has exactly the mean mix of steps."""

    replayable = True

    def draw_tiers(
        self, own: int, budgets: tuple[float, ...], steps: int, rng: np.random.Generator
    ) -> list[int]:
        return [own + step % (len(budgets) - own) for step in range(steps)]


def random_images(count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.integers(0, 256, (count, size, size, 3), dtype=np.uint8), rng.integers(0, CLASSES, count)


def drod_rounds(settings: Settings, images_per_client: int) -> Iterator[object]:
    """Buffers start full, as they are for most of a run."""
    experiment = assemble(settings)
    runtime = choose_runtime(settings, experiment.step_images(images_per_client))
    ladder, size, device = experiment.ladder(CLASSES), settings.data.image_size, runtime.device
    images, labels = random_images(len(experiment.client_tiers) * images_per_client, size)
    shards = (tuple(np.arange(len(labels)).reshape(-1, images_per_client)),)
    tasks = (tuple(range(CLASSES)),)
    scenario = Scenario((), tasks, images, labels, shards, images[:0], labels[:0], (), "test", "", ())

    states = []
    for slots in experiment.buffer_slots:
        pixels, classes = (torch.from_numpy(array).to(device) for array in random_images(slots, size))
        empty = ClientState.empty(size, CLASSES, device)
        states.append(replace(empty, images=pixels, labels=classes, offers=slots, offered_task=0))
    initial = GlobalModel.initial(ladder, ladder.layouts[0].initial_weights(seed=0)).to_tensors()
    model = GlobalModel.from_tensors(ladder, {name: tensor.to(device) for name, tensor in initial.items()})

    with Workers(runtime) as workers:
        clients = SimulatedClients(
            experiment, ladder, states, scenario, runtime, workers, RoundTimer(experiment.settings)
        )
        exchange = Exchange(InProcess(clients, settings), settings)
        state = ServerState(model, previous=model if experiment.continual.imitates_start else None)
        rounds = run_rounds(experiment, Schedule(tasks, settings.train.rounds), state, exchange)
        for _ in range(_GPU_WARM_UP_ROUNDS if device.type == "cuda" else 0):
            next(rounds)
        yield
        yield from rounds
