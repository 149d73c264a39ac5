"""The frozen learner's exchanges with clients on other machines. Only their replies' totals are kept."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from drod._utils.display import Display
from drod.data.dataset import Integers
from drod.federated.record import RoundRecord
from drod.fleet.client_app.frozen import batch_file, final_arrays
from drod.fleet.server_app.dispatcher import Dispatcher, Instruction, Response
from drod.fleet.server_app.remote import ModelOfTier, RemoteClients, byte_count, has_shapes
from drod.fleet.wire import Arrays, CalibrationRequest, SumsRequest
from drod.frozen.calibration import counts_shape
from drod.frozen.client import Total
from drod.frozen.features import tier_widths
from drod.frozen.head import Head
from drod.frozen.model import reply_bytes
from drod.frozen.sums import Sums, triangle_size
from drod.results.scoring import Score
from drod.runs import MODEL_FILE, frozen_files
from drod.runs.frozen_learner import FrozenRun

_MOST_IMAGES = 2**25


class RemoteFrozen:
    """The `RemoteLearner` of frozen encoders."""

    @staticmethod
    def stored_model(out: Path) -> ModelOfTier:
        return partial(final_arrays, frozen_files.read_model(out / MODEL_FILE))

    def __init__(self, run: FrozenRun, display: Display) -> None:
        self._run, self._display = run, display

    def network(self) -> dict[str, Any]:
        return {"encoders": list(frozen_files.ENCODERS.dump_python(self._run.state.encoders))}

    def clients(self, dispatcher: Dispatcher, run_id: str, clients_score: bool) -> "_Clients":
        return _Clients(RemoteClients(dispatcher, self._run, self._display), self._run, run_id, clients_score)

    def final_model(self) -> ModelOfTier:
        return partial(final_arrays, self._run.state.model(self._run.folder))

    def hand_over(self, folders: Mapping[str, Path], run_id: str, is_resumed: bool) -> None:
        """Nothing: the server goes on counting the answers on the batches that it has."""

    def take_back(self, folders: Mapping[str, Path], run_id: str, out: Path) -> None:
        state = self._run.state
        for name, folder in folders.items():
            batches = state.accepted.pop(name, [])
            state.batches += [frozen_files.read_batch(batch_file(folder, batch)) for batch in batches]
        frozen_files.write_checkpoint(out, state)


class _Clients:
    """The server says which of a client's batches are in the totals, and the client sums what those lack.

    So a repeated request counts nothing twice, and a client that missed a task brings it with the next.
    """

    def __init__(self, remote: RemoteClients, run: FrozenRun, run_id: str, clients_score: bool) -> None:
        self._remote, self._state, self._run_id = remote, run.state, run_id
        self._widths = tier_widths(run.state.encoders)
        self.score = self._score if clients_score else None

    def _score(self, heads: Sequence[Head], record: RoundRecord) -> list[Score]:
        return self._remote.score(lambda tier: heads[tier].to_arrays(), record)

    def sums(self, record: RoundRecord) -> dict[int, Total]:
        task, tiers, accepted = record.clock.task, self._remote.tiers, self._state.accepted
        classes, batch = len(self._state.history.classes), f"{self._run_id}-{task}"
        totals: dict[int, Total] = {}

        def add(name: str, response: Response) -> str | None:
            """A reply is added as it comes, and dropped. Sums are exact, so their order does not matter."""
            tier, arrays = tiers[name], response.arrays
            if not arrays:
                return None
            if fault := _sums_fault(arrays, classes, self._widths[tier], blocks=len(self._widths) - tier):
                return fault
            reply = Total.from_arrays(arrays)
            totals[tier] = totals[tier] + reply if tier in totals else reply
            accepted.setdefault(name, []).append(batch)
            record.clients += 1
            record.sent[tier] += byte_count(arrays)
            arrays.clear()
            return None

        instructions = {
            name: Instruction(
                SumsRequest(task=task, batch=batch, accepted=tuple(accepted.get(name, ()))),
                {},
                reply_bytes(classes, self._widths[tier]),
            )
            for name, tier in tiers.items()
        }
        self._remote.exchange(f"task {task + 1}", instructions, add)
        return totals

    def count_aside(self, heads: Sequence[Head], record: RoundRecord) -> Integers:
        tiers, total = self._remote.tiers, np.zeros(counts_shape(len(heads)), np.int64)
        usable: list[Arrays] = [{} for _ in heads]
        for own, width in enumerate(self._widths):
            for tier, head in enumerate(heads):
                usable[own] |= head.to_arrays(f"{tier}/") if head.width <= width else {}

        def add(name: str, response: Response) -> str | None:
            if not has_shapes(response.arrays, {"counts": (total.shape, "int64")}):
                return "has counts of the wrong shape"
            counts = response.arrays.pop("counts")
            if ((counts < 0) | (counts > counts[..., :1]) | (counts > _MOST_IMAGES)).any():
                return "has impossible counts"
            total[:] += counts
            record.sent[tiers[name]] += counts.nbytes
            record.received[tiers[name]] += byte_count(usable[tiers[name]])
            return None

        instructions = {
            name: Instruction(CalibrationRequest(accepted=tuple(batches)), usable[tiers[name]], total.nbytes)
            for name, batches in self._state.accepted.items()
            if name in tiers
        }
        self._remote.exchange("calibration", instructions, add)
        return total


def _sums_fault(arrays: Arrays, classes: int, width: int, blocks: int) -> str | None:
    shapes = {"counts": (classes,), "class_sums": (classes, width), "triangle": (triangle_size(width),)}
    expected = {f"{part}/{name}": (shapes[name], "float64") for part in ("fit", "aside") for name in shapes}
    if not has_shapes(arrays, expected):
        return "has sums of the wrong shape"
    for sums in (Sums.from_arrays(arrays, part) for part in ("fit", "aside")):
        counts = sums.counts
        # Each block of an image's features has length 1, up to rounding. NaN fails every comparison.
        if not (
            ((counts >= 0) & (counts <= _MOST_IMAGES) & (counts == np.rint(counts))).all()
            and (np.abs(sums.class_sums) <= counts[:, None]).all()
            and -sums.images <= sums.triangle.min() <= sums.triangle.max() <= sums.images
            and 0 <= sums.trace() <= 1.01 * blocks * sums.images
        ):
            return "has impossible sums"
    return None
