"""A finished run's state, with an output for each new class."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from drod._utils.seeds import generator
from drod.methods.experiment import Experiment
from drod.nn.backbones import CLASSES
from drod.nn.ladder import Ladder
from drod.nn.model import GlobalModel
from drod.results.scoring import NEVER
from drod.settings import Settings
from drod.trained.checkpoint import RunState
from drod.trained.local import ClientState
from drod.trained.local.buffers import balanced
from drod.trained.rounds import ServerState


def grown_ladder(ladder: Ladder, classes: int) -> Ladder:
    """The same shapes. Solving them again for a larger head would move channels between tiers."""
    return replace(ladder, network=replace(ladder.network, classes=classes))


def grown_server(server: ServerState, ladder: Ladder, settings: Settings) -> ServerState:
    """New rows of the head start as in a new run. In all else that is named like the head, they are 0."""
    known = server.model.ladder.network.classes
    classes = ladder.network.classes
    head = {name for name, groups in ladder.layouts[0].axes.items() if groups[0] == CLASSES}
    fresh = ladder.layouts[0].initial_weights(settings.seed)

    def grown(key: str, tensor: Tensor) -> Tensor:
        name = key.rpartition("/")[2]
        if key.startswith(("model/", "previous/")) and name == "correction":
            return torch.stack([_padded(tensor[0], classes, 1), _padded(tensor[1], classes, 0)])
        if name not in head or tensor.shape[:1] != (known,):
            return tensor
        if key == f"model/weights/{name}":
            return torch.cat([tensor, fresh[name][known:]])
        return _padded(tensor, classes, 0)

    return ServerState.from_tensors(
        ladder, {key: grown(key, tensor) for key, tensor in server.to_tensors().items()}
    )


def answering_as_before(server: ServerState, ladder: Ladder, settings: Settings) -> GlobalModel:
    """The finished run's model with the larger head of `ladder`, whose new classes are never the answer."""
    model = grown_server(server, ladder, settings).model
    known = server.model.ladder.network.classes
    for index, tier in enumerate(model.tiers):
        identity = torch.tensor([[1.0], [0.0]]).repeat(1, ladder.network.classes)
        correction = identity if tier.correction is None else tier.correction.clone()
        correction[1, known:] = NEVER
        model = model.with_tier(index, replace(tier, correction=correction))
    return model


def grown_clients(finished: RunState, experiment: Experiment, classes: int) -> list[ClientState]:
    """Clients are matched by name, so a roster may gain, lose or move some."""
    settings = experiment.settings
    by_name = dict(zip(finished.settings.fleet.members(), finished.clients, strict=True))
    newcomer = ClientState.empty(settings.data.image_size, classes, torch.device("cpu"))
    return [
        grown_client(by_name.get(name, newcomer), client, finished.server.task, experiment, classes)
        for client, name in enumerate(experiment.client_names)
    ]


def grown_client(
    state: ClientState, client: int, task: int, experiment: Experiment, classes: int
) -> ClientState:
    """One client's state at the start of `task`, the first of an extension."""
    rng = generator(experiment.settings.seed, "smaller buffer", task, client)
    slots = experiment.buffer_slots[client]
    kept = torch.from_numpy(_kept(state.labels.numpy(), slots, experiment.continual.buffer, rng))
    logits = None if state.logits is None else _padded(state.logits[kept].T, classes, torch.nan).T
    return replace(
        state,
        images=state.images[kept],
        labels=state.labels[kept],
        owned=_padded(state.owned, classes, False),
        offered_task=min(state.offered_task, task - 1),  # the earlier tasks may have been pooled
        logits=None if logits is None else logits.contiguous(),
    )


def _kept(labels: np.ndarray, slots: int, policy: str, rng: np.random.Generator) -> np.ndarray:
    """The positions that stay in a buffer which now has `slots`, in their order."""
    if policy == "balanced":
        return balanced(labels, slots, rng)
    if policy == "chosen":  # the best come first
        return np.arange(min(slots, len(labels)))
    return np.sort(rng.permutation(len(labels))[:slots])


def _padded(tensor: Tensor, rows: int, value: float) -> Tensor:
    return torch.cat([tensor, tensor.new_full((rows - len(tensor), *tensor.shape[1:]), value)])
