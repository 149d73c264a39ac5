"""The settings that a run chooses for itself, and how the user is told of them."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.data.formats import stored
from drod.data.names import in_natural_order
from drod.data.safeguards import FOR_UNSEEN_IMAGES, safeguards
from drod.learners import learner_for
from drod.runs.folder import stored_settings
from drod.settings import Config, Settings, load_settings
from drod.settings.config_file import spelled_out
from drod.settings.data import READING_KEYS
from drod.settings.keys import as_flat, derived, differences, flatten
from drod.settings.learners import HEAD_KEYS, is_unused


def load_with_choices(
    config: Config | None,
    overrides: Mapping[str, object],
    display: Display,
    has_data: bool = True,
    earlier: dict[str, dict[str, object]] | None = None,
    out: Path | None = None,
) -> Settings:
    """As `load_settings`, but the learner chooses what neither a file nor `overrides` gives, and says so.

    Without a `config`, the defaults are those of `paper`, and `overrides` must have `data.source`.
    Without `has_data`, as for a fleet whose images are with its clients, no image is looked at.
    Calls for one `config` that share the dictionary `earlier` make and tell each choice once.
    If the folder `out` holds this run already, its choices stand.
    """
    flat = flatten(overrides)
    # Without a config the overrides alone may be invalid, as with two budgets and three counts of clients.
    base = Settings() if config is None else load_settings(config, flat)
    if base.data.extends or isinstance(config, Settings):
        return base
    given = flat if config is None else spelled_out(config) | flat
    are_images_elsewhere = not has_data
    has_data = has_data and not base.privacy.adds_noise  # a chosen setting would tell of the photos

    def with_choices(chosen: Mapping[str, object]) -> Settings:
        own = {key: value for key, value in chosen.items() if key not in given}
        return load_settings("paper", own | flat) if config is None else load_settings(base, own)

    earlier = {} if earlier is None else earlier
    deciding = repr({key: value for key, value in given.items() if key not in ("seed", *HEAD_KEYS)})
    if deciding not in earlier:
        chosen = learner_for(base).choose_settings(config, flat, display, has_data)
        if are_images_elsewhere or (config is not None and has_data):
            needed = FOR_UNSEEN_IMAGES if are_images_elsewhere else _safeguards(base, given, earlier, display)
            preset = as_flat(base)
            chosen |= {
                key: value
                for key, value in needed.items()
                if value != preset[key] and not is_unused(key, base)
            }
        earlier[deciding] = _as_begun(out, chosen, with_choices)
        source = with_choices(earlier[deciding]).data.source
        _tell(source if has_data else "images that drod has not seen", earlier[deciding], given, display)
    return with_choices(earlier[deciding])


def own_split_settings(
    source: str, config: Config | None, given: Mapping[str, object], display: Display
) -> dict[str, object]:
    """The settings under which a run uses the clients that came with data from Python."""
    train = stored.read(source).train if stored.is_stored(source) else None
    if not (train and train.clients):
        return {}
    said = dict(given)
    if isinstance(config, Settings):
        said = {key: value for key, (value, _) in differences(config, Settings()).items()} | said
    elif config is not None:
        said = spelled_out(config) | said
    is_chosen_later = config in (None, "frozen") and "fleet.clients" not in said
    if is_chosen_later or said.get("data.partition", "natural") != "natural":
        return {}
    base = load_settings(config or "paper", given)
    names = in_natural_order(train.clients)
    if base.data.scenario == "domain" and not train.tasks:
        return {}
    chosen: dict[str, object] = {"data.partition": "natural"}
    tiers = list(base.fleet.members().values())
    if not base.fleet.roster and not (set(names) <= set(base.fleet.members()) and "fleet.clients" in said):
        if len(tiers) != len(names):
            if "fleet.clients" in said:
                raise DrodError(
                    f"fleet.clients adds up to {len(tiers)}, and the data has {len(names)} clients."
                )
            count = len(base.fleet.budgets)
            tiers = [rank * count // max(count, len(names)) for rank in range(len(names))]
        chosen["fleet.roster"] = dict(zip(names, tiers, strict=True))
    _tell("your clients", chosen, said, display)
    return chosen


def _safeguards(
    base: Settings, given: Mapping[str, object], earlier: dict[str, dict[str, object]], display: Display
) -> dict[str, object]:
    """For a run with a configuration. The cells of a sweep look at their data once."""
    if given.keys() >= {"data.resize", "data.flip", "data.intensity_range"}:
        return {}
    looks = {
        "source",
        "label_column",
        "intensity_range",
        *(key.removeprefix("data.") for key in READING_KEYS),
    }
    if (key := base.data.model_dump_json(include=looks)) not in earlier:
        earlier[key] = {}
        with suppress(DrodError):  # loading names the fault, and a plan or a report may need no data
            earlier[key] = safeguards(base.data, display)
    return earlier[key]


def _as_begun(
    out: Path | None, chosen: dict[str, object], with_choices: Callable[[dict[str, object]], Settings]
) -> dict[str, object]:
    """The values that the run in `out` has for the keys of `chosen`, if nothing else sets the two apart."""
    if not (stored := out and stored_settings(out)):
        return chosen
    flat = as_flat(stored)
    kept = {key: flat.get(key, value) for key, value in chosen.items()}
    with suppress(DrodError):  # another run's choices need not suit this command
        differing = differences(stored, with_choices(kept)).keys() - {*READING_KEYS, *derived(stored)}
        if all(key.startswith("options.") for key in differing):  # these are written out only later
            return kept
    return chosen


def _tell(subject: str, chosen: Mapping[str, object], given: Mapping[str, object], display: Display) -> None:
    lines = [
        f"  {key} = {json.dumps(value, ensure_ascii=False)}"
        for key, value in sorted(chosen.items())
        if key not in given
    ]
    if lines:
        display.note(
            "\n".join([f"Settings chosen for {subject}. --set KEY=VALUE changes any of them.", *lines])
        )
