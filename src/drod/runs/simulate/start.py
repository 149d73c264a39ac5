"""The data and the state that a run begins with, whether it is new or extends another."""

from dataclasses import replace

import numpy as np
import torch

from drod.data import Stream
from drod.federated.client import ClientState
from drod.federated.server import ServerState
from drod.methods.experiment import Experiment
from drod.methods.one_way import clear, closed_blocks
from drod.nn.model import GlobalModel, Ladder, TierModel
from drod.runs.checkpoint import RunState
from drod.runs.extension.growth import grown_clients, grown_server
from drod.runs.ledger import Ledger, TierLedger
from drod.runs.pretrained_start import with_pretrained


def pool_tasks(stream: Stream) -> Stream:
    """One task with all the images. Each client keeps those that it would have met in turn."""
    return replace(
        stream,
        tasks=(tuple(sorted(set().union(*stream.tasks))),),
        shards=(tuple(np.concatenate(shards) for shards in zip(*stream.shards, strict=True)),),
        scored_by_task=(np.unique(np.concatenate(stream.scored_by_task)),),
    )


def new_ledger(experiment: Experiment, stream: Stream) -> Ledger:
    scored = stream.scored_labels[np.unique(np.concatenate(stream.scored_by_task))]
    return Ledger(
        classes=stream.classes,
        tasks=stream.tasks,
        scored_on=stream.scored_on,
        scored_images=tuple(np.bincount(scored, minlength=len(stream.classes)).tolist()),
        data_fingerprint=stream.fingerprint,
        plugin_digests=experiment.plugin_digests,
        tiers=[TierLedger() for _ in experiment.settings.fleet.budgets],
    )


def first_state(
    experiment: Experiment, ladder: Ladder, stream: Stream, pretrained: TierModel | None
) -> RunState:
    settings = experiment.settings
    model = GlobalModel.initial(ladder, ladder.layouts[0].initial_weights(settings.seed))
    if experiment.is_one_way:
        clear(model.weights, closed_blocks(ladder.layouts))
    if pretrained:
        model = with_pretrained(model, pretrained)
    empty = ClientState.empty(settings.data.image_size, len(stream.classes), torch.device("cpu"))
    return RunState(
        settings, ServerState(model), [empty] * len(experiment.client_tiers), new_ledger(experiment, stream)
    )


def extended_state(experiment: Experiment, ladder: Ladder, stream: Stream, finished: RunState) -> RunState:
    settings = experiment.settings
    ledger = new_ledger(experiment, stream)
    ledger.go_on_from(finished.ledger, finished.server.elapsed)
    clients = grown_clients(finished, experiment, len(stream.classes))
    return RunState(settings, grown_server(finished.server, ladder, settings), clients, ledger)
