"""Hold-out splits by hash, so that an image stays in its split as the dataset grows."""

from collections.abc import Collection

import numpy as np

from drod.data.dataset import Integers, Keys, Mask, Split
from drod.data.names import key_of


def hold_out(split: Split, share: float, purpose: str, most: float = 1) -> Mask:
    """Mark about `share` of the images, as [N]. Each purpose draws independently of the others.

    A unit is a group, or else an image with its exact copies. It is held out if its hash, read as a
    fraction, is below `share`. Where that leaves a class (within a task, if the data names tasks) on
    one side only, the unit nearest to the threshold crosses over. Training images come first.
    Units that would take the held-out images past the share `most` are the last to be held out.
    """
    units, unit_of = np.unique(split.keys if split.groups is None else split.groups, return_inverse=True)
    draws = fractions(units, purpose)
    drawn = np.argsort(draws)[: np.count_nonzero(draws < share)]
    draws[drawn[np.cumsum(np.bincount(unit_of)[drawn]) > most * len(unit_of)]] += 1
    strata = split.labels if split.tasks is None else split.labels * (split.tasks.max() + 1) + split.tasks
    held: Mask = draws < share
    _cover_strata(held, draws, unit_of, np.unique(strata, return_inverse=True)[1])
    return held[unit_of]


def hold_out_of_update(split: Split, share: float, learnt: Collection[int]) -> Mask:
    """As `hold_out` for a test split, for images that extend a model which has the classes `learnt`.

    No unit is held out to cover a class, so `share` holds however few images come at a time. Units nearest to
    the threshold cross over to training, until each new class has one there and under a third of the images
    is held out. Of three units or fewer, one may stay held out, or a trickle would never be scored.
    """
    units, unit_of = np.unique(split.keys if split.groups is None else split.groups, return_inverse=True)
    draws = fractions(units, "test")
    held: Mask = draws < share
    for label in np.setdiff1d(split.labels, [*learnt, *split.labels[~held[unit_of]]]):
        own = unit_of[split.labels == label]
        held[own[draws[own].argmax()]] = False
    by_draw = np.flatnonzero(held)[np.argsort(draws[held])]
    fitting = np.count_nonzero(3 * np.cumsum(np.bincount(unit_of)[by_draw]) < len(unit_of))
    held[by_draw[max(fitting, len(units) <= 3) :]] = False
    return held[unit_of]


def hold_out_by_hash(split: Split, share: float, purpose: str) -> Mask:
    """As `hold_out`, but no unit crosses over, so each one's side depends on nothing but itself."""
    return fractions(split.keys if split.groups is None else split.groups, purpose) < share


def fractions(units: Keys, purpose: str) -> np.ndarray:
    """[N] from 0 to 1, as good as random."""
    salt = purpose.encode()
    return np.array([key_of(salt, unit.to_bytes(8, "little")) / 2**64 for unit in units.tolist()])


def _cover_strata(held: Mask, draws: np.ndarray, unit_of: Integers, stratum_of: Integers) -> None:
    """Change `held` [units] so that every stratum has training units and, if possible, held-out ones."""
    count = int(stratum_of.max()) + 1
    units, strata = np.divmod(np.unique(unit_of * count + stratum_of), count)
    starts = np.searchsorted(units, np.arange(len(held) + 1))
    sizes = np.bincount(strata, minlength=count)
    training = np.bincount(strata[~held[units]], minlength=count)
    by_draw = np.split(units[np.lexsort((draws[units], strata))], np.cumsum(sizes)[:-1])
    # Strata take turns by their draws, since their numbers depend on the format that they came in.
    by_draw_order = sorted(range(count), key=lambda stratum: draws[by_draw[stratum]].tolist())

    def strata_of(unit: int) -> Integers:
        spanned: Integers = strata[starts[unit] : starts[unit + 1]]
        return spanned

    for stratum in by_draw_order:
        if training[stratum] == 0:
            unit = by_draw[stratum][-1]
            held[unit] = False
            training[strata_of(unit)] += 1
    for stratum in by_draw_order:
        if training[stratum] == sizes[stratum]:
            for unit in by_draw[stratum]:
                if training[strata_of(unit)].min() > 1:
                    held[unit] = True
                    training[strata_of(unit)] -= 1
                    break
