"""Recipes: named sets of settings, which `method.recipe` selects."""

from typing import Any

from drod._utils.errors import DrodError, listing
from drod.settings.keys import as_flat
from drod.settings.schema import Settings

RECIPE_KEY = "method.recipe"
_PLUS = {
    "train.prior_correction": True,
    "train.recalibrate": True,
    "method.server": "orthogonal",
    "train.one_way": True,
    "train.favour_own_tier": True,
    "continual.buffer_split": "gentle",
}
_PLUS2 = {
    "train.epochs": 2,
    "train.replay": 0.5,
    "train.shuffle_replay": True,
    "options.orthogonal.step": 0.3,
    "options.orthogonal.final": 0.08,
    "options.orthogonal.task_decay": 0.5,
}
RECIPES: dict[str, dict[str, Any]] = {
    "paper": {},
    "plus": _PLUS,
    "plus2": _PLUS | _PLUS2,
}
OPTION_DEFAULTS = {
    "options.orthogonal.step": 0.175,
    "options.orthogonal.final": 0.12,
    "options.orthogonal.task_decay": 0.0,
}
"""Of the options that a recipe sets. Reading them from the method would import PyTorch."""


def switch_recipe(settings: dict[str, Any], recipe: Any) -> dict[str, Any]:
    """Flat `settings` with their recipe's values replaced by `recipe`'s. The user's own values are kept."""
    if RECIPE_KEY not in settings:
        return RECIPES.get(str(recipe), {}) | settings
    defaults = as_flat(Settings()) | OPTION_DEFAULTS
    old, new = (defaults | RECIPES.get(str(name), {}) for name in (settings.get(RECIPE_KEY), recipe))
    changed = [key for key in new if new[key] != old[key] and settings.get(key, old[key]) == old[key]]
    return settings | {key: new[key] for key in changed}


def check_recipe(settings: Settings) -> None:
    """Raise if all that a recipe adds is overridden, as after editing a config.toml's recipe alone."""
    flat, recipe = as_flat(settings), RECIPES[settings.method.recipe]
    for part in (_PLUS, _PLUS2):
        keys = [key for key in part if key in recipe and key not in OPTION_DEFAULTS]
        if keys and all(flat[key] != recipe[key] for key in keys):
            raise DrodError(
                f"{RECIPE_KEY} is {settings.method.recipe}, but {listing(keys)} are all set against it. "
                f"Delete those lines, or pass --set {RECIPE_KEY}={settings.method.recipe} instead."
            )
