"""Tables of accuracy by class: the weakest classes, the rarest, and the averages over them."""

import math
from collections.abc import Sequence

from drod._utils.errors import listing
from drod.results.document import Block, Entry, Table, number
from drod.results.labels import counted, shortened
from drod.results.metrics import mean, percent
from drod.results.run_report.tables import tier_label
from drod.results.schema import Results, TierResult

MOST_CLASSES_LISTED = 10
_LONGEST_NAME = 80


def class_tables(results: Results) -> list[Table]:
    images = _images(results)
    scored = [index for index, count in enumerate(images) if count]
    if not scored:
        return []
    weakest = sorted(scored, key=lambda index: _fleet_accuracy(results, index) or 0)
    rarest = sorted(weakest, key=images.__getitem__)
    unscored = [
        shortened(name, _LONGEST_NAME) for name, n in zip(results.classes, images, strict=True) if not n
    ]
    remark = f" No image to score: {listing(unscored)}." if unscored else ""

    listed_whole = len(scored) <= MOST_CLASSES_LISTED
    tables = [
        _by_class(results, weakest, "Each class" if listed_whole else "Weakest classes", "weakest", remark)
    ]
    if len(set(images)) > 1:
        tables.insert(0, _averages(results, rarest))
        if not listed_whole:
            tables.append(_by_class(results, rarest, "Rarest classes", "rarest"))
    return tables


def _averages(results: Results, rarest: Sequence[int]) -> Table:
    images = _images(results)
    rare = rarest[: math.ceil(len(rarest) / 5)]
    rows: list[list[Entry]] = [
        [
            tier_label(index, tier),
            *map(number, (tier.class_il, tier.accuracy_per_image, tier.accuracy_per_class)),
            number(mean(_accuracy(tier, one) for one in rare)),
        ]
        for index, tier in enumerate(results.tiers)
    ]
    return Table(
        "averages",
        "Uneven classes",
        f"Classes have from {min(images):,} to {max(images):,} {results.scored_on} images, so class-IL "
        "accuracy (%) depends on what is averaged. Per image favours the common classes; per class "
        "weighs all alike.",
        ["Tier", "Per task", "Per image", "Per class", f"Rarest fifth ({counted(len(rare), 'class')})"],
        [Block(rows)],
    )


def _by_class(results: Results, ranked: Sequence[int], title: str, order: str, remark: str = "") -> Table:
    rows: list[list[Entry]] = [
        [
            shortened(results.classes[index], _LONGEST_NAME),
            number(max(tier.test_images[index] for tier in results.tiers), ","),
            number(_fleet_accuracy(results, index)),
            *(number(_accuracy(tier, index)) for tier in results.tiers),
        ]
        for index in ranked[:MOST_CLASSES_LISTED]
    ]
    return Table(
        order,
        title,
        f"Class-IL accuracy (%) after the last task, {order} class first.{remark}",
        ["Class", "Images scored", "Fleet mean", *(f"Tier {index}" for index in range(len(results.tiers)))],
        [Block(rows)],
    )


def _images(results: Results) -> list[int]:
    """The scored images of each class: the most of any tier, since tiers of a real fleet can differ."""
    return [max(counts) for counts in zip(*(tier.test_images for tier in results.tiers), strict=True)]


def _accuracy(tier: TierResult, index: int) -> float | None:
    return percent(tier.test_hits[index], tier.test_images[index])


def _fleet_accuracy(results: Results, index: int) -> float | None:
    return mean(_accuracy(tier, index) for tier in results.tiers)
