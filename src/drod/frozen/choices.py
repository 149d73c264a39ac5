"""The settings that frozen encoders choose for themselves, wherever the user has left them open."""

from collections.abc import Mapping

from drod._utils.display import Display
from drod._utils.sizes import SMALLEST_SIZE
from drod.data import suggest_settings
from drod.data.auto_settings import largest_side, named_tasks
from drod.frozen.encoders import input_size
from drod.settings import Config, Settings, load_settings
from drod.settings.config_file import spelled_out
from drod.settings.learners import ENCODERS_KEY, HEAD_KEYS, is_unused


def choose_settings(
    config: Config | None, overrides: Mapping[str, object], display: Display, has_data: bool
) -> dict[str, object]:
    if config is None or isinstance(config, Settings):  # these leave nothing open
        return {}
    base = load_settings(config, overrides)
    given = spelled_out(config) | dict(overrides)
    encoders_size = max(map(input_size, base.model.encoders)) if "data.image_size" not in given else None
    chosen: dict[str, object] = {ENCODERS_KEY: list(base.model.encoders)}
    if encoders_size:
        chosen["data.image_size"] = encoders_size
    is_all_given = {"data.image_size", "data.tasks", "data.partition", "fleet.clients"} <= given.keys()
    if is_all_given or not has_data:
        return chosen
    # Any division into tasks ends in the same model, and one task is the quickest.
    chosen["data.tasks"] = named_tasks(base.data, display) or 1
    # Clients are chosen as for the trained learner with as many tiers, and whatever tasks the user asks for.
    shared = {key: value for key, value in given.items() if key not in (ENCODERS_KEY, "seed", *HEAD_KEYS)}
    shared |= {"data.tasks": chosen["data.tasks"], "fleet.budgets": base.fleet.budgets}
    suggested = suggest_settings(base.data.source, shared, display, trains=False)
    chosen = {key: value for key, value in suggested.items() if not is_unused(key, base)} | chosen
    if encoders_size:
        chosen["data.image_size"] = max(SMALLEST_SIZE, largest_side(base.data, encoders_size, display))
    return chosen
