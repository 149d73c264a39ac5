"""The commands as functions. Heavy imports come late, so that a wrong setting is reported at once."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import Source, as_path
from drod.deploy.return_types import Evaluation, Export
from drod.results.schema import Probabilities, Results, TierPlan
from drod.settings import Config, Settings, load_settings
from drod.settings.keys import digest, flatten
from drod.settings.learners import ENCODERS_KEY

if TYPE_CHECKING:
    from drod.data.inspection import Inspection
    from drod.deploy.module import Network
    from drod.runs.round_log import OnRound

Data: TypeAlias = Source | Any
"""A path or a dataset's name, or images in memory as `store_data` takes them."""
Plugins: TypeAlias = Source | Iterable[Source]


def run(
    config: Config | None = None,
    *,
    data: Data | None = None,
    test: Any = None,
    clients: Any = None,
    out: Source | None = None,
    overrides: Mapping[str, Any] | None = None,
    on_round: Callable[[dict[str, Any]], object] | None = None,
    display: Display | None = None,
) -> Results:
    """Train a simulated fleet, or resume the one in `out`.

    `config` is a preset's name, a TOML file or `Settings`. Without one, settings are chosen to suit `data`.
    `overrides` has dotted keys, as in `{"train.rounds": 5}`. `out` defaults to a folder under `runs/` that
    is named after the settings.

    `data` is a path, a name, or images in memory. The last may come with `test` and `clients`, all as in
    `store_data`. `on_round` is called after each round with a dictionary of its numbers.
    """
    shown = display or Display()
    data = _source(data, shown, test, clients)
    settings = resolve_settings(config, data, overrides, shown, None if out is None else as_path(out))
    folder = default_folder(config, settings) if out is None else as_path(out)
    return _train(settings, folder, on_round, display)


def inspect(
    source: Data,
    *,
    config: Config | None = None,
    overrides: Mapping[str, Any] | None = None,
    page: Source | None = None,
    display: Display | None = None,
) -> "Inspection":
    """How `run` would read `source` under the same `config` and `overrides`. It needs no PyTorch.

    `page` names an HTML file to write, with thumbnails of each class.
    """
    from drod.data import suggest_settings
    from drod.data.inspection import inspect_source

    shown = display or Display()
    source = _source(source, shown) or ""

    def resolve(more: dict[str, Any]) -> Settings:
        given = flatten(overrides or {}) | more | {"data.source": os.fspath(source)}
        if config is None and not given.get(ENCODERS_KEY):  # the recipe would need PyTorch, and reads no data
            return load_settings("paper", suggest_settings(os.fspath(source), given, shown) | given)
        return resolve_settings(config, source, given, shown)

    return inspect_source(resolve, None if page is None else as_path(page), shown)


def plan(
    config: Config | None = None,
    *,
    data: Data | None = None,
    overrides: Mapping[str, Any] | None = None,
    latency: bool = False,
    display: Display | None = None,
) -> tuple[TierPlan, ...]:
    """Each tier's shape and cost, largest first. Nothing is trained or downloaded.

    With `latency`, each tier is also timed on this machine.
    """
    display = display or Display()
    settings = resolve_settings(config, _source(data, display), overrides, display)

    from drod.deploy.tier_plan import plan_tiers

    return plan_tiers(settings, display, latency)


def extend(
    run: Source,
    *,
    data: Data,
    test: Any = None,
    clients: Any = None,
    out: Source,
    overrides: Mapping[str, Any] | None = None,
    on_round: Callable[[dict[str, Any]], object] | None = None,
    display: Display | None = None,
) -> Results:
    """Teach the finished `run` the images in `data`, as a new run in `out`, or resume doing so.

    The other arguments are as in `run`.
    """
    from drod.runs.extension.settings import extension_settings

    shown = display or Display()
    settings = extension_settings(
        as_path(run), _source(data, shown, test, clients) or "", overrides or {}, shown
    )
    return _train(settings, as_path(out), on_round, display)


def load(run: Source, *, tier: int = 0, plugins: Plugins = ()) -> "Network":
    """One tier of a finished run as a `torch.nn.Module`, on the CPU and in evaluation mode.

    Here and in `predict`, `evaluate` and `export`, `plugins` names the plugin that has the run's backbone.
    """
    from drod.deploy.module import load_network
    from drod.runs.model import load_backbones

    load_backbones(plugins)
    return load_network(as_path(run), tier)


def evaluate(
    run: Source,
    *,
    data: Data | None = None,
    label_column: str = "",
    plugins: Plugins = (),
    display: Display | None = None,
) -> Evaluation:
    """Score each tier on the labelled images in `data`, or else on the run's held-out images."""
    from drod.deploy.evaluation import evaluate_run
    from drod.runs.model import load_backbones

    load_backbones(plugins)
    display = display or Display()
    return evaluate_run(as_path(run), _source(data, display), label_column, display)


def calibrate(
    run: Source,
    *,
    data: Data,
    out: Source,
    sure_accuracy: float | None = None,
    label_column: str = "",
    plugins: Plugins = (),
    display: Display | None = None,
) -> tuple[Probabilities, ...]:
    """Copy `run` to the new folder `out`, with its sure and unknown answers fitted to the images in `data`.

    `sure_accuracy` is the share of sure answers that should be right, by default the run's own. Returns each
    tier's figures on those images.
    """
    from drod.deploy.field_calibration import calibrate_run
    from drod.runs.model import load_backbones

    load_backbones(plugins)
    display = display or Display()
    source = _source(data, display) or ""
    return calibrate_run(as_path(run), source, as_path(out), label_column, sure_accuracy, display)


def export(
    run: Source,
    *,
    out: Source,
    tier: int = 0,
    format: str | None = None,
    int8: bool = False,
    data: Data | None = None,
    label_column: str = "",
    plugins: Plugins = (),
    display: Display | None = None,
) -> Export:
    """Write one tier to the new file `out`, as `onnx` or `pt2`, and check it against the original.

    The check, and the calibration of `int8`, use the images in `data`, or else the run's held-out images.
    """
    from drod.deploy.tier_export import export_tier
    from drod.runs.model import load_backbones

    load_backbones(plugins)
    display = display or Display()
    return export_tier(
        as_path(run), as_path(out), tier, format, int8, _source(data, display), label_column, display
    )


def _train(settings: Settings, folder: Path, on_round: "OnRound | None", display: Display | None) -> Results:
    from drod.learners import learner_for
    from drod.runs.simulator import simulate

    if not (on_round is None or callable(on_round)):
        raise DrodError(f"on_round must be a function that takes a round's record, and not {on_round!r}.")
    shown = display or Display()
    results = simulate(learner_for(settings), settings, folder, shown, on_round)
    if results.forgetting_note and not display:  # the command prints it under its table
        shown.warn(results.forgetting_note)
    shown.note(f"The model, the results and report.html are in {folder}.")
    return results


def resolve_settings(
    config: Config | None,
    data: Source | None,
    overrides: Mapping[str, Any] | None,
    display: Display,
    out: Path | None = None,
    has_data: bool = True,
) -> Settings:
    """The settings of a command. If the folder `out` holds its run already, what drod chose then stands.

    `has_data` is false where `data.source` does not stand for the images that will be learnt.
    """
    from drod.choices import load_with_choices, own_split_settings

    given = flatten(overrides or {})
    if config is None and given.get(ENCODERS_KEY):
        config = "frozen"
    if data is not None:
        given |= own_split_settings(os.fspath(data), config, given, display)
        given["data.source"] = os.fspath(data)
    elif config is None:
        config = "demo"
    settings = load_with_choices(config, given, display, has_data, out=out)
    if config is None and not settings.model.pretrained:
        display.note("With few photos, pretrained encoders do far better: try drod run frozen --data.")
    return settings


def default_folder(config: Config | None, settings: Settings, suffix: str = "") -> Path:
    """The folder under `runs/` that holds this run, or else a new one that is named after its settings."""
    from drod.learners import learner_for
    from drod.runs.folder import StoredRuns

    named = settings.data.source if config is None or isinstance(config, Settings) else config
    stem = re.sub(r"[^\w-]+", "-", Path(named).stem)[:40].strip("-") or "run"
    new = Path("runs", f"{stem}-{digest(settings)}{suffix}")
    others = list(new.parent.glob(f"{stem}-{'?' * 8}{suffix}"))
    return StoredRuns(others).find(learner_for(settings).resolve(settings)[0], new) if others else new


def _source(data: Data | None, display: Display, test: Any = None, clients: Any = None) -> str | None:
    """The name of `data`, which is stored first if it is in memory."""
    if not (data is None or isinstance(data, str | os.PathLike)):
        from drod.data.in_memory import store_data

        return store_data(data, test=test, clients=clients, display=display)
    if not (test is None and clients is None):
        raise DrodError(
            "test and clients go with images in memory. A path has its own, in split folders, site folders "
            "or a table's columns, and stored data has those that drod.store_data was given."
        )
    return None if data is None else os.fspath(data)
