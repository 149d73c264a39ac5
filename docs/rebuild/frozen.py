"""The tables of frozen encoders, and the README's comparison of the two learners."""

from docs.rebuild.markdown import spread, table
from docs.rebuild.runs import TIERS, Changes, Seeds, seeds_of

CALTECH: Changes = {"data.source": "data/caltech", "data.tasks": 10}
SKEWED: Changes = CALTECH | {"data.partition": "dirichlet", "data.alpha": 0.1}
CIFAR: Changes = {"data.image_size": 32, "data.tasks": 10}
SITES = ("art_painting", "cartoon", "photo", "sketch")
# What `drod run --data` chooses for Caltech.
TRAINED: Changes = CALTECH | {
    "continual.buffer": 1440,
    "data.crop_padding": 8,
    "data.image_size": 64,
    "fleet.clients": [1, 1, 1],
    "method.recipe": "plus",
    "model.stem": "imagenet",
    "model.width": 32,
    "train.batch": 16,
    "train.rounds": 17,
}


def _experiments() -> dict[str, Seeds]:
    experiments = {"Caltech, IID": CALTECH, "Caltech, Dirichlet α = 0.1": SKEWED, "CIFAR-100, IID": CIFAR}
    for large in SITES:
        roster = {site: 0 if site == large else 2 for site in SITES}
        experiments[f"PACS, {large} large"] = {
            "data.source": "data/pacs",
            "data.partition": "natural",
            "fleet.roster": roster,
        }
    return {title: seeds_of(changes, "frozen") for title, changes in experiments.items()}


def _class_il(runs: Seeds) -> list[str]:
    return [spread(runs, score) for score in TIERS.values()]


def learners() -> str:
    rows = [
        ["`drod run frozen --data`, 3 seeds", *_class_il(seeds_of(CALTECH, "frozen"))],
        ["`drod run --data`, 1 seed", *_class_il(seeds_of(TRAINED, "paper"))],
    ]
    return table(["Class-IL on Caltech", *TIERS], rows)


def frozen_figures() -> str:
    rows = ([title, *_class_il(runs)] for title, runs in _experiments().items())
    return table(["Class-IL", *TIERS], rows)


TABLES = (learners, frozen_figures)
