"""`drod classes` and `drod forget` on a finished run. Each extends it, with no new photos."""

import hashlib
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np

from drod._utils.errors import DrodError
from drod.data import Scenario
from drod.data.aliases import Aliases, ClassMap
from drod.data.dataset import SIGNATURE
from drod.exchange.in_process import InProcess
from drod.exchange.transport import Transport
from drod.runs.folder import FLEET_FILE
from drod.runs.forgotten import GivenPhotos
from drod.runs.held_out import are_not_among, read_held_out, read_seen, seen_without
from drod.runs.learner import Forgetting, Server, Update
from drod.settings import Settings


def require_simulated(run: Path, hint: str) -> None:
    if (run / FLEET_FILE).exists():
        raise DrodError(
            f"{run} is a fleet's run, whose records and replay buffers are with its clients. {hint}"
        )


class Revision:
    """The `ClientSource` of such a run."""

    update = Update(has_changes=False)
    clients_score = False
    holds_all_replies = False

    def __init__(
        self, run: Path, aliases: Aliases | None = None, forgotten: GivenPhotos | None = None
    ) -> None:
        self._run = run
        self._aliases = aliases
        self._forgotten = forgotten
        self.forgetting = Forgetting(0, ())
        self.held_out_forgotten = 0

    def class_count(self, settings: Settings) -> None:
        """An extension keeps its shapes, so nothing depends on it."""

    def scenario(self, server: Server) -> Scenario:
        parent = server.parent
        assert parent
        parent.pool_tasks()
        held_out = read_held_out(self._run)
        seen = read_seen(self._run)
        if self._aliases is not None:
            labels = ClassMap.of(parent.history.classes, self._aliases).places[held_out.labels]
            held_out = held_out._replace(labels=labels).part(labels >= 0)
            server.edit_classes(self._aliases)
        if photos := self._forgotten:
            self.forgetting = server.forget(photos.images)
            stays = are_not_among(held_out.images, set(photos.keys))
            self.held_out_forgotten = int((~stays).sum())
            held_out = held_out.part(stays)
            seen = seen and seen_without(seen, photos.signed)
        if not len(held_out.labels):
            raise DrodError(
                f"That would leave {self._run} no held-out image to be scored on. Start a new run."
            )
        history = parent.history
        none = held_out.labels[:0]
        every = np.arange(len(held_out.labels))
        changes = (
            history.data_fingerprint,
            sorted((self._aliases or {}).items()),
            photos and sorted(photos.keys),
        )
        return Scenario(
            classes=history.classes,
            tasks=history.tasks * 2,
            images=held_out.images[:0],
            labels=none,
            shards=((none,) * len(server.settings.fleet.members()),) * 2,
            scored_images=held_out.images,
            scored_labels=held_out.labels,
            scored_by_task=(every, every),
            scored_on=history.scored_on,
            fingerprint=hashlib.sha256(ascii(changes).encode()).hexdigest()[:16],
            warnings=(),
            signatures=np.zeros(0, SIGNATURE) if seen else None,
            scored_signatures=np.zeros(0, SIGNATURE),
            seen_before=seen,
            scored_clients=held_out.clients,
        )

    def connect(self, server: Server) -> AbstractContextManager[Transport]:
        return nullcontext(InProcess(server.simulated_clients(), server.settings))
