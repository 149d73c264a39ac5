"""How often the gate passes honest updates of frozen encoders, and stops wrong labels. No fleet is started.

python -m benchmarks.gate PHOTOS [--set KEY=VALUE]

If the photos are in folders of sites, as PACS's styles are, the sites join one by one.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np
import typer

from drod import Display, Settings, load_settings
from drod.cli.options import SetOption, parse_set
from drod.cli.terminal import print_table
from drod.data import Split, load_dataset
from drod.data.digests import digests
from drod.fleet import gate
from drod.frozen import encoders as encoder_files
from drod.frozen.features import Extractor, tier_widths
from drod.frozen.head import Head
from drod.frozen.ridge import solve_heads
from drod.frozen.sums import Sums

DROPS = 30
DROPS_OF_SITE = 4


class Outcome(NamedTuple):
    is_held: bool
    is_refused: bool
    """By the gate, whether or not it was held."""


def features_of(settings: Settings, *splits: Split) -> tuple[list[int], list[np.ndarray]]:
    """Each tier's width, and each split's features."""
    encoders = encoder_files.prepare_all(settings.model.encoders, settings.data.image_size, Display())
    widths = tier_widths(encoders)
    extractor = Extractor(encoders, encoder_files.cache_folder(), 1)
    images = (split.images for split in splits)
    return widths, [extractor.features(widths[0], own, np.arange(len(own)), digests(own)) for own in images]


def drops(labels: np.ndarray, order: str, rng: np.random.Generator) -> list[np.ndarray]:
    """Each drop's rows. Classes come whole, or start at a random time and trickle in from then on."""
    start = rng.random(labels.max() + 1)[labels]
    moments = start if order == "whole classes" else 0.8 * start + (1 - 0.8 * start) * rng.random(len(labels))
    return np.array_split(np.argsort(moments, kind="stable"), DROPS)


def drops_by_site(sites: np.ndarray, seed: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The seed decides which site is the first."""
    first = seed % (sites.max() + 1)
    for site in [first, *rng.permutation(np.setdiff1d(sites, first))]:
        yield from np.array_split(rng.permutation(np.flatnonzero(sites == site)), DROPS_OF_SITE)


@dataclass
class Fleet:
    features: np.ndarray
    labels: np.ndarray
    is_held_out: np.ndarray
    penalty: float
    totals: list[Sums]
    heads: list[Head] = field(default_factory=list)
    debts: dict[int, gate.Debt] = field(default_factory=lambda: defaultdict(gate.Debt))
    earlier: list[tuple[int, np.ndarray]] = field(default_factory=list)
    """Each drop's tier and held-out rows."""

    @property
    def classes(self) -> list[str]:
        return list(map(str, range(len(self.totals[0].counts))))

    def judges(self, tier: int) -> np.ndarray:
        rows = np.concatenate([np.zeros(0, int), *(rows for own, rows in self.earlier if own <= tier)])
        return rows[self.labels[rows] < len(self.classes)]

    def doubts(self, tier: int, rows: np.ndarray, given: np.ndarray) -> bool:
        old = len(self.classes)
        judges = self.judges(tier)
        labels = self.labels[judges]
        hits = labels[self.heads[tier].logits(self.features[judges]).argmax(axis=1) == labels]
        counts = (np.bincount(some, minlength=old).tolist() for some in (hits, labels))
        if not (expected := list(gate.expected_accuracy(self.classes, *counts).values())):
            return False
        logits = self.heads[tier].logits(self.features[rows[given < old]])
        return bool(gate.doubt_labels(logits, given[given < old], np.array(expected)))

    def update(self, tier: int, rows: np.ndarray, given: np.ndarray, keep: bool) -> Outcome:
        """A site of `tier` brings `rows` with the labels `given`. With `keep`, they always go in."""
        old = self.classes
        trained = ~self.is_held_out[rows]
        classes = max(len(old), given[trained].max() + 1)
        totals = [total.with_classes(classes) for total in self.totals]
        totals[tier] += Sums.of(
            self.features[rows[trained], : totals[tier].features], given[trained], classes
        )
        heads = solve_heads(totals, self.penalty, np.float32)
        verdicts = []
        debts = defaultdict(gate.Debt)
        for index, pair in enumerate(zip(self.heads, heads, strict=False)):
            judges = self.judges(index)
            counts = gate.paired_counts(
                self.labels[judges], *(head.logits(self.features[judges]) for head in pair)
            )
            debt = self.debts[index]
            verdicts.append(
                gate.judge(counts, old, set(given[trained]), classes - len(old), gate.MARGIN, debt)
            )
            debts[index] = debt.after(counts, old)
        outcome = Outcome(bool(self.heads) and self.doubts(tier, rows, given), gate.refuses(verdicts))
        if keep:
            self.totals = totals
            self.heads = heads
            self.debts = defaultdict(gate.Debt) if outcome.is_refused else debts
            self.earlier.append((tier, rows[~trained]))
        return outcome


def main(photos: str, seeds: int = 3, assignments: SetOption = None) -> None:
    settings = load_settings("frozen", {"data.source": photos} | parse_set(assignments))
    train = load_dataset(settings.data, Display()).train
    widths, (features,) = features_of(settings, train)
    outcomes: dict[str, list[Outcome]] = defaultdict(list)
    orders = ("whole classes", "a trickle") if train.clients is None else ("sites one by one",)
    for order, seed in product(orders, range(seeds)):
        rng = np.random.default_rng(seed)
        if train.clients is None:  # one site in each tier, which take turns
            arrivals = drops(train.labels, order, rng)
            tiers = np.arange(DROPS) % len(widths)
        else:
            arrivals = list(drops_by_site(train.clients, seed, rng))
            tiers = np.arange(len(arrivals)) // DROPS_OF_SITE % len(widths)
        is_held_out = rng.random(len(features)) < 0.2
        taught = np.concatenate([rows[~is_held_out[rows]] for rows in arrivals])
        labels = np.argsort(list(dict.fromkeys(train.labels[taught])))[train.labels]
        fleet = Fleet(
            features, labels, is_held_out, settings.model.penalty, [Sums.zeros(0, n) for n in widths]
        )
        fleet.update(tiers[0], arrivals[0], labels[arrivals[0]], keep=True)
        for day, rows in enumerate(arrivals[1:], 1):
            if order != "whole classes" and day % 5 == 0:
                own = rows[labels[rows] < (known := len(fleet.classes))]
                wrong = {
                    "All labels wrong": (labels[own] + 1) % known,
                    "Labels at random": rng.integers(0, known, len(own)),
                }
                for name, given in wrong.items():
                    outcomes[name].append(fleet.update(tiers[day], own, given, keep=False))
            outcomes[f"Honest, {order}"].append(fleet.update(tiers[day], rows, labels[rows], keep=True))
    print_table(
        ["Updates", "Tried", "Held", "Refused", "Neither"],
        (
            [
                name,
                *map(str, (len(found), *np.sum(found, axis=0), sum(not any(outcome) for outcome in found))),
            ]
            for name, found in sorted(outcomes.items())
        ),
    )


if __name__ == "__main__":
    typer.run(main)
