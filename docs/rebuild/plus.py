"""The tables of the page on the recipes."""

from docs.rebuild.frozen import CALTECH
from docs.rebuild.markdown import NOT_RUN, score_table, table
from docs.rebuild.runs import (
    DROD,
    FLEET_AND_TIERS,
    PLUS,
    PLUS2,
    SEEDS,
    TIERS,
    WIDTH,
    Changes,
    class_il,
    forgetting,
    seeds_of,
    task_il,
)

SCORES = {**FLEET_AND_TIERS, "Task-IL": task_il, "Forgetting": forgetting}
FASHION: Changes = {"data.source": "data/fashion-mnist", "data.tasks": 5}
CALTECH_FROM_NOTHING: Changes = CALTECH | {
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
RECIPES = {"The `paper` recipe": DROD, "`plus`": PLUS, "`plus2`": PLUS2}
CONDITIONS: dict[str, tuple[Changes, str, int]] = {
    **{f"CIFAR-100, seed {seed}": ({}, "laptop", seed) for seed in SEEDS},
    "CIFAR-100, Dirichlet α = 0.3": ({"data.partition": "dirichlet", "data.alpha": 0.3}, "laptop", 0),
    "CIFAR-100 at the `paper` preset": ({}, "paper", 0),
    "Fashion-MNIST in 5 tasks": (FASHION, "laptop", 0),
    "Fashion-MNIST, `joint`": (FASHION | {"continual.method": "joint"}, "laptop", 0),
    "Caltech, a ResNet from nothing": (CALTECH_FROM_NOTHING, "paper", 0),
}
"""For each row's title, a run's changes, preset and seed."""
INGREDIENTS: dict[str, Changes] = {
    "+ `train.prior_correction`": {"train.prior_correction": True},
    "+ `train.recalibrate`": {"train.recalibrate": True},
    "+ `method.server=orthogonal`": {"method.server": "orthogonal"},
    "+ `train.one_way`": {"train.one_way": True},
    "+ `continual.buffer_split=gentle`": {"continual.buffer_split": "gentle"},
    "+ `train.favour_own_tier`, which makes `plus`": PLUS,
}


def recipes() -> str:
    return score_table("DROD with", RECIPES, SCORES)


def conditions() -> str:
    """Each recipe's class-IL in single runs."""
    rows = []
    for title, (changes, preset, seed) in CONDITIONS.items():
        runs = [seeds_of(changes | recipe, preset).get(seed) for recipe in RECIPES.values()]
        rows.append([title, *(f"{class_il(run):.1f}" if run else NOT_RUN for run in runs)])
    return table(["Class-IL", *RECIPES], rows)


def ingredients() -> str:
    arms = {"The `paper` recipe": DROD}
    so_far: Changes = {}
    for title, ingredient in INGREDIENTS.items():
        arms[title] = so_far = so_far | ingredient
    arms |= {"Width slicing, the `paper` recipe": WIDTH, "Width slicing, `plus`": WIDTH | PLUS}
    rows = (
        [title, *(f"{score(seeds_of(arm)[0]):.1f}" for score in SCORES.values())]
        for title, arm in arms.items()
    )
    return table(["Seed 0", *SCORES], rows)


def traffic() -> str:
    tiers = list(zip(seeds_of(DROD)[0].tiers, seeds_of(PLUS)[0].tiers, strict=True))
    rows = [
        ["Bytes sent", *(f"{new.bytes_sent / old.bytes_sent:.3f}×" for old, new in tiers)],
        ["Bytes received", *(f"{new.bytes_received / old.bytes_received:.3f}×" for old, new in tiers)],
    ]
    return table(["`plus` against the `paper` recipe", *TIERS], rows)


TABLES = (recipes, conditions, ingredients, traffic)
