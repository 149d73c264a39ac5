"""The suspects and the mistakes among a finished run's own images."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from drod.answers.review import Album, LoadedTier, find_mistakes, find_suspects, write_review
from drod.data import Scenario
from drod.data.dataset import Dataset, Integers, Split
from drod.data.digests import as_keys, digests


def review_run(
    folder: Path, scenario: Scenario, client_tiers: Sequence[int], load: Callable[[int], LoadedTier]
) -> None:
    """A client's training images are judged by its own tier, and the held-out ones by the largest."""
    dataset = scenario.dataset
    assert dataset
    side = scenario.images.shape[1]

    def training_album(tier: int) -> Album:
        rows = np.concatenate(
            [task[client] for task in scenario.shards for client in _of(client_tiers, tier)]
        )
        return Album(
            scenario.labels[rows],
            side,
            lambda places: scenario.images[rows[places]],
            lambda place: dataset.path(dataset.train, rows[place]),
        )

    tiers = {tier: load(tier) for tier in sorted(set(client_tiers))}
    suspects = [one for index, tier in tiers.items() for one in find_suspects(tier, training_album(index))]
    held_out = Album(
        scenario.scored_labels, side, scenario.scored_images.__getitem__, _namer(scenario, dataset)
    )
    write_review(folder, suspects, list(find_mistakes(tiers[min(tiers)], held_out)))


def _of(client_tiers: Sequence[int], tier: int) -> Integers:
    return np.flatnonzero(np.equal(client_tiers, tier))


def _namer(scenario: Scenario, dataset: Dataset) -> Callable[[int], str]:
    """Held-out images are found by their pixels, since an extension has earlier runs' among them."""
    split: Split = dataset.test if scenario.scored_on == "test" else dataset.train
    rows = cache(lambda: {key: row for row, key in enumerate(as_keys(digests(split.images)))})

    def name_of(place: int) -> str:
        row = rows().get(digests(scenario.scored_images[place : place + 1]).tobytes())
        return "held out by an earlier run" if row is None else dataset.path(split, row)

    return name_of
