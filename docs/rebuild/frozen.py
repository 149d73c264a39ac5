"""The tables of frozen encoders."""

from docs.rebuild.markdown import spread, table
from docs.rebuild.runs import TIERS, Changes, Seeds, seeds_of

CALTECH: Changes = {"data.source": "data/caltech", "data.tasks": 10}
SKEWED: Changes = CALTECH | {"data.partition": "dirichlet", "data.alpha": 0.1}
CIFAR: Changes = {"data.image_size": 32, "data.tasks": 10}
SITES = ("art_painting", "cartoon", "photo", "sketch")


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


def frozen_figures() -> str:
    rows = ([title, *_class_il(runs)] for title, runs in _experiments().items())
    return table(["Class-IL", *TIERS], rows)


TABLES = (frozen_figures,)
