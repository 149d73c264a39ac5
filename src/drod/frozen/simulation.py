"""The frozen learner's simulated clients."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from drod._utils.display import Display
from drod.data import Scenario
from drod.exchange.messages import SumsRequest
from drod.exchange.payload import to_arrays
from drod.exchange.transport import Contribution, Instruction, Response
from drod.frozen.checkpoint import FrozenState
from drod.frozen.features import tier_widths
from drod.frozen.noisy import NoiseBlock
from drod.frozen.photos import BatchRecord, Changes, EncodedImages
from drod.frozen.responder import Responder
from drod.frozen.stores import DatasetStore


class SimulatedClients:
    """The `LocalClients` of this learner. Their records of what they have sent are in the server's state."""

    def __init__(
        self, state: FrozenState, scenario: Scenario, images: EncodedImages, display: Display
    ) -> None:
        self._state = state
        self._scenario = scenario
        self._images = images
        self._tiers = state.settings.fleet.members()
        self._ids = {name: client for client, name in enumerate(self._tiers)}
        self._by_tier = {tier: list(names) for tier, names in groupby(self._tiers, self._tiers.__getitem__)}
        for tier, encoder in enumerate(state.encoders):
            able = [client for client, own in enumerate(self._tiers.values()) if own <= tier]
            shards = [task[client] for task in scenario.shards for client in able]
            images.encode(np.concatenate([np.zeros(0, np.int64), *shards]), [encoder], display)

    def responses(
        self, instructions: Mapping[str, Instruction]
    ) -> Iterator[tuple[tuple[str, ...], Response]]:
        for _, names in groupby(instructions, self._tiers.__getitem__):
            new = {}
            for name in names:
                question, payload, _ = instructions[name]
                responder = self._responder(name)
                if not isinstance(question, SumsRequest):
                    yield (name,), responder.respond(question, to_arrays(payload))
                elif changes := responder.take_new(question):
                    new[name] = changes.added.rows
                else:
                    yield (name,), Response({})
            if (
                new
            ):  # sums are exact, and one pass over a tier's photos is much quicker than one for each client
                together = self._images.photos.part(np.concatenate(list(new.values())))
                yield (
                    tuple(new),
                    Response(
                        responder.sums(self._images.without_twins_aside(Changes.adding(together))),
                        len(together),
                    ),
                )

    def contributions(
        self, instructions: Mapping[str, Instruction]
    ) -> Iterator[tuple[str, Contribution | None]]:
        for name, (question, payload, _) in instructions.items():
            yield name, self._responder(name).contribution(question, to_arrays(payload))

    def _responder(self, name: str) -> Responder:
        state = self._state
        scenario = self._scenario
        shards = [task[self._ids[name]] for task in scenario.shards]
        widths = tier_widths(state.encoders)
        settings = state.settings
        records = state.simulated.setdefault(name, {})
        is_secure = settings.privacy.secure_aggregation
        # Every reply is accepted, so none has to be stored for repeating.
        store = DatasetStore(
            self._images, shards, scenario.tasks, widths[self._tiers[name]], is_secure, records, {}
        )
        shares = partial(self._shares_of_noise, name)
        return Responder(name, store, self._tiers, widths, scenario.classes, scenario.tasks, settings, shares)

    def _shares_of_noise(self, name: str, block: NoiseBlock) -> int:
        """Sampling is slow, so of the clients whose noise has one scale, the first draws it for all."""
        alike = block.quota.names if len(block.quota.names) > 1 else self._by_tier[self._tiers[name]]
        return len(alike) if name == alike[0] else 0


def uncounted_part(scenario: Scenario, images: EncodedImages, counted: Sequence[BatchRecord]) -> Scenario:
    """Each image once, and none that is `counted`. Of several clients, the first keeps it: the largest."""
    every = np.concatenate([rows for client in zip(*scenario.shards, strict=True) for rows in client])
    is_new = np.zeros(len(scenario.labels), bool)
    is_new[images.uncounted(every, (record.keys for record in counted))] = True
    shards = tuple(tuple(rows[is_new[rows]] for rows in task) for task in scenario.shards)
    return replace(scenario, shards=shards)


def without_repeats(scenario: Scenario, images: EncodedImages, counted: Sequence[BatchRecord]) -> Scenario:
    """The `uncounted_part`, with a warning if that leaves images out."""
    left = uncounted_part(scenario, images, counted)
    before, after = (sum(len(rows) for task in part.shards for rows in task) for part in (scenario, left))
    if before == after:
        return scenario
    warning = (
        f"{before - after:,} of the training images are copies of others, or were learnt before. "
        f"Each counts once{', and under privacy.epsilon keeps its first label' if images.has_noise else ''}."
    )
    return replace(left, warnings=(*scenario.warnings, warning))
