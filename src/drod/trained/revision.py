"""Changing what a trained network has learnt: editing its classes, and taking photos out of its buffers."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from drod.data import Scenario
from drod.data.aliases import Aliases, ClassMap
from drod.data.dataset import Images, Integers
from drod.data.digests import as_keys, digests
from drod.nn.backbones import CLASSES
from drod.runs import RUNS_FOLDER
from drod.runs.learner import Forgetting
from drod.trained.checkpoint import RunState
from drod.trained.growth import grown_ladder
from drod.trained.local import ClientState
from drod.trained.rounds import ServerState
from drod.trained.state_store import StateStore

WEIGHTS_KEEP_TRACES = "Trained weights keep what they learnt from a photo. Only a new run is free of it."


def edit_classes(state: RunState, aliases: Aliases) -> None:
    """In place. Merged classes get the mean of their outputs, which the next rounds on the buffers refine."""
    edit = ClassMap.of(state.history.classes, aliases)
    ladder = state.server.model.ladder
    head = {name for name, groups in ladder.layouts[0].axes.items() if groups[0] == CLASSES}

    def edited(key: str, tensor: Tensor) -> Tensor:
        name = key.rpartition("/")[2]
        if key.startswith(("model/", "previous/")) and name == "correction":
            return _mean_rows(tensor.T, edit.places, len(edit.classes)).T.contiguous()
        is_by_class = name in head and tensor.shape[:1] == (ladder.network.classes,)
        return _mean_rows(tensor, edit.places, len(edit.classes)) if is_by_class else tensor

    tensors = {key: edited(key, tensor) for key, tensor in state.server.to_tensors().items()}
    state.server = ServerState.from_tensors(grown_ladder(ladder, len(edit.classes)), tensors)
    state.clients = [with_classes(client, edit.places, len(edit.classes)) for client in state.clients]
    state.history.edit_classes(aliases)


def classes_without_photos(run: Path) -> list[str]:
    """None that the server could know of."""
    return []


def with_classes(state: ClientState, places: Integers, classes: int) -> ClientState:
    """`places` has each of the state's classes among so many new `classes`, or −1."""
    places = np.pad(places, (0, max(0, len(state.owned) - len(places))), constant_values=-1)[
        : len(state.owned)
    ]
    if (places == np.arange(len(places))).all():
        return state
    owned = _mean_rows(state.owned.float(), places, classes) > 0
    logits = None
    if state.logits is not None:
        logits = _mean_rows(state.logits.T, places, classes).T.contiguous()
        logits[:, np.setdiff1d(np.arange(classes), places)] = torch.nan
    # What client rules keep may have a row for each class.
    state = replace(state, owned=owned, logits=logits, kept={})
    return with_labels(state, places[state.labels.numpy()])


def with_labels(state: ClientState, labels: Integers) -> ClientState:
    """The buffer with these `labels`, and without the images for which they are −1."""
    if (labels == state.labels.numpy()).all():
        return state
    stays = torch.from_numpy(labels >= 0)
    logits = None if state.logits is None else state.logits[stays]
    return replace(state, images=state.images[stays], labels=torch.from_numpy(labels)[stays], logits=logits)


def without_photos(state: ClientState, keys: Collection[bytes]) -> ClientState:
    is_gone = np.array([key in keys for key in as_keys(digests(state.images.numpy()))], bool)
    return with_labels(state, np.where(is_gone, -1, state.labels.numpy()))


def without_corrected(states: list[ClientState], scenario: Scenario) -> list[ClientState]:
    """The buffers without the photos that `scenario` has under other labels."""
    if not any(len(state.labels) for state in states):
        return states
    labels = scenario.labels.tolist()
    keys = as_keys(digests(scenario.images))
    given = {(key, label) for key, label in zip(keys, labels, strict=True) if label >= 0}
    known = {key for key, _ in given}

    def corrected(state: ClientState) -> set[bytes]:
        own = zip(as_keys(digests(state.images.numpy())), state.labels.tolist(), strict=True)
        return {key for key, label in own if key in known and (key, label) not in given}

    return [without_photos(state, corrected(state)) for state in states]


def forget_in_run(state: RunState, photos: Images) -> Forgetting:
    """Take `photos` [N, S, S, 3] out of a simulated run's buffers, in place."""
    keys = set(as_keys(digests(photos)))
    buffered = {key for client in state.clients for key in as_keys(digests(client.images.numpy()))}
    state.clients = [without_photos(client, keys) for client in state.clients]
    return Forgetting(len(keys & buffered), (WEIGHTS_KEEP_TRACES,))


def forget_on_client(folder: Path, keys: list[bytes], photos: Images) -> None:
    """Delete the photos of `keys` from the replay buffers of all the client's runs."""
    for run in (folder / RUNS_FOLDER).glob("*/"):
        StateStore(folder, run.name).rewrite(lambda state: without_photos(state, set(keys)))


def _mean_rows(tensor: Tensor, places: Integers, classes: int) -> Tensor:
    """[earlier classes, …] to [classes, …]. A class that no row is for gets zeros."""
    stays = torch.from_numpy(places >= 0)
    index = torch.from_numpy(places)[stays]
    total = tensor.new_zeros(classes, *tensor.shape[1:], dtype=torch.float64)
    total.index_add_(0, index, tensor[stays].double())
    counts = torch.bincount(index, minlength=classes).clamp(min=1)
    return (total / counts.view(-1, *[1] * (tensor.dim() - 1))).to(tensor.dtype)
