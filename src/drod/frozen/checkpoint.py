"""`checkpoint/state.safetensors`: the totals, the heads and the history, as of the last whole task."""

from dataclasses import dataclass, field
from pathlib import Path

from drod import migrations
from drod.data.dataset import Integers
from drod.exchange.payload import prefixed, under
from drod.frozen.features import ENCODERS, Encoder
from drod.frozen.head import Head
from drod.frozen.model import FrozenModel
from drod.frozen.photos import BatchRecord
from drod.frozen.sums import SplitSums
from drod.privacy.fixed_point import Arrays
from drod.runs import CHECKPOINT_FILE, ENCODERS_FOLDER, MODEL_FILE
from drod.runs.array_file import read_arrays, read_header, write_arrays
from drod.runs.history import History
from drod.settings import Settings, stored

CHECKPOINT_FORMATS = (2, 4)
"""The last is written. The trained learner's file of the same name has the numbers between."""


@dataclass
class FrozenState:
    settings: Settings
    history: History
    encoders: tuple[Encoder, ...]
    """The totals hold for these files alone."""
    totals: list[SplitSums]
    """For each tier."""
    task: int = 0
    first_task: int = 0
    """No client is asked for the noisy sums of the tasks before this one."""
    heads: list[Head] = field(default_factory=list)
    """For each tier, as of the last task."""
    rules: Arrays = field(default_factory=dict)
    """The arrays of each tier's rule, under the tier's number, once the last task is over."""
    accepted: dict[str, list[str]] = field(default_factory=dict)
    """For each client, the names of its batches that are in the totals."""
    simulated: dict[str, dict[str, BatchRecord]] = field(default_factory=dict)
    """Each simulated client's records, by batch. A real client keeps its own."""
    inherited: list[BatchRecord] = field(default_factory=list)
    """The records of earlier runs' simulated clients, which the server answers for."""
    noisy: Integers | None = None
    """Under differential privacy, in the place of `totals`: `noisy.class_sums` with all the noise so far."""

    @property
    def elapsed(self) -> int:
        return self.task  # a task is one round

    def pool_tasks(self) -> None:
        self.history.pool_tasks()
        self.task = 1

    def accepted_records(self) -> dict[tuple[str, str], BatchRecord]:
        """Those of `simulated` that are in the totals, by client and batch."""
        return {
            (client, batch): records[batch]
            for client, records in self.simulated.items()
            for batch in self.accepted.get(client, ())
            if batch in records
        }

    def inherit_records(self) -> None:
        """Take over the simulated clients' records, since the next run's clients may be others."""
        for (client, batch), record in self.accepted_records().items():
            self.accepted[client].remove(batch)
            self.inherited.append(record)
        self.accepted = {client: batches for client, batches in self.accepted.items() if batches}
        self.simulated = {}

    def model(self, folder: Path) -> FrozenModel:
        """After the last task. `folder` is the run's."""
        data = self.settings.data
        return FrozenModel(
            self.encoders,
            folder / ENCODERS_FOLDER,
            tuple(self.heads[tier] for tier in self.history.shipped_tiers()),
            self.history.rules(self.rules),
            self.history.classes,
            data.image_size,
            data.resize,
            data.intensity_range,
        )


def write_checkpoint(folder: Path, state: FrozenState) -> None:
    owned = state.accepted_records()
    header = {
        "settings": stored.to_stored(state.settings),
        "ledger": state.history.model_dump(mode="json"),
        "encoders": ENCODERS.dump_python(state.encoders),
        "task": state.task,
        "first_task": state.first_task,
        "owners": [None] * len(state.inherited) + list(owned),
        "accepted": state.accepted,
    }
    arrays: Arrays = {} if state.noisy is None else {"noisy": state.noisy}
    for tier, total in enumerate(state.totals):
        arrays |= total.to_arrays(f"totals/{tier}/")
    for tier, head in enumerate(state.heads):
        arrays |= head.to_arrays(f"heads/{tier}/")
    arrays |= prefixed("rules", state.rules)
    for index, record in enumerate([*state.inherited, *owned.values()]):
        arrays |= {f"batches/{index}/{name}": array for name, array in record._asdict().items()}
    write_arrays(folder / CHECKPOINT_FILE, CHECKPOINT_FORMATS[-1], header, arrays)


def read_checkpoint(folder: Path) -> FrozenState | None:
    if not (path := folder / CHECKPOINT_FILE).exists():
        return None
    hint = "Restore it from a copy, or start again in another folder."
    header, arrays = read_arrays(path, CHECKPOINT_FORMATS, hint)
    header = migrations.frozen_checkpoint_header(header)
    tiers = range(len(header["encoders"]))
    state = FrozenState(
        settings=stored.from_stored(header["settings"]),
        history=History.model_validate(header["ledger"]),
        encoders=ENCODERS.validate_python(header["encoders"]),
        totals=[SplitSums.from_arrays(arrays, f"totals/{tier}/") for tier in tiers if "noisy" not in arrays],
        task=header["task"],
        first_task=header["first_task"],
        heads=[
            Head.from_arrays(arrays, f"heads/{tier}/") for tier in tiers if f"heads/{tier}/bias" in arrays
        ],
        rules=under("rules", arrays),
        accepted=header["accepted"],
        noisy=arrays.get("noisy"),
    )
    for index, owner in enumerate(header["owners"]):
        record = BatchRecord(**under(f"batches/{index}", arrays))
        if owner:
            client, batch = owner
            state.simulated.setdefault(client, {})[batch] = record
        else:
            state.inherited.append(record)
    return state


def kept_encoders(folder: Path) -> tuple[Encoder, ...]:
    """Those that the run in `folder` began with, if it has begun."""
    for name in (CHECKPOINT_FILE, MODEL_FILE):
        if encoders := read_header(folder / name).get("encoders"):
            return ENCODERS.validate_python(encoders)
    return ()
