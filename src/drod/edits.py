"""`drod classes` and `drod forget` as functions. Each takes a fleet's folder, or a finished run."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.files import Source, as_path
from drod.api import Plugins
from drod.results.labels import counted
from drod.results.schema import RESULTS_FILE, read_results
from drod.runs import CHECKPOINT_FILE

if TYPE_CHECKING:
    from drod.runs.forgotten import Forgotten
    from drod.runs.revision import Revision


def classes(
    target: Source,
    *,
    rename: Mapping[str, str] | None = None,
    retire: str | Iterable[str] = (),
    out: Source | None = None,
    plugins: Plugins = (),
    display: Display | None = None,
) -> tuple[str, ...]:
    """Rename and retire classes, and return those that are left. Renaming two to one name merges them.

    `target` is the folder of a server with `--watch`, whose next version has the edits, or a finished run,
    which stays as it is while the edited run goes to `out`.
    """
    from drod.data.aliases import ClassMap, with_edits
    from drod.fleet.service.commands import edit_classes
    from drod.fleet.service.record import ServiceFolder
    from drod.runs.array_file import read_header
    from drod.runs.revision import Revision, require_simulated

    folder = as_path(target)
    retired = [retire] if isinstance(retire, str) else list(retire)
    if not _is_run(folder, out):
        return edit_classes(ServiceFolder.find(folder), rename or {}, retired)
    require_simulated(folder, "Name the folder of its server, once that runs with --watch and --extend.")
    earlier = read_header(folder / CHECKPOINT_FILE).get("ledger", {}).get("aliases", {})
    results = read_results(folder)
    aliases = with_edits(earlier, results.classes, rename or {}, retired)
    overrides = {}
    if listed := results.config.privacy.classes:
        overrides["privacy.classes"] = (
            ClassMap.of(listed, aliases).classes or ClassMap.of(results.classes, aliases).classes
        )
    return _revise(folder, out, Revision(folder, aliases), overrides, plugins, display or Display())


def forget(
    target: Source,
    photos: Source | Iterable[Source],
    *,
    out: Source | None = None,
    now: bool = False,
    plugins: Plugins = (),
    display: Display | None = None,
) -> "Forgotten":
    """Take `photos`, which are files or folders of them, out of the model, the records and the caches.

    `target` is a client's folder, or a finished run, which stays as it is while the new run goes to `out`.
    Under secure aggregation, `now` does not wait for a total to hide the photos from the server.
    """
    from drod.data.cache import forget_decoded
    from drod.runs.forgotten import Forgotten, read_given
    from drod.runs.revision import Revision, require_simulated

    folder = as_path(target)
    shown = display or Display()
    paths = [as_path(path) for path in ([photos] if isinstance(photos, str | os.PathLike) else photos)]
    if not _is_run(folder, out):
        from drod._utils.extras import require_extra

        require_extra("flower", "A fleet")
        from drod.fleet.client_app.erasure import forget_on_client
        from drod.fleet.folders.reading import ClientFolder

        return forget_on_client(ClientFolder.find(folder), paths, now, shown)
    require_simulated(folder, "Name the folder of the client that has the photos.")
    if now:
        raise DrodError("--now is for a client's folder. A run's photos are forgotten at once without it.")
    given = read_given(paths, read_results(folder).config.data)
    revision = Revision(folder, forgotten=given)
    _revise(folder, out, revision, {}, plugins, shown)
    forget_decoded(given.images, given.signed)
    found, limits = revision.forgetting
    done = (
        f"{out} is without them. {folder} kept {counted(found, 'photo')} of these from its training, and "
        f"{revision.held_out_forgotten:,} as held-out images."
    )
    unreached = (
        f"{folder} and the runs that it extends are unchanged, and extending with the files learns them "
        "again."
    )
    return Forgotten(len(given.keys), (done,), (*limits, unreached, *given.limits()))


def _is_run(folder: Path, out: Source | None) -> bool:
    is_run = os.path.isfile(folder / RESULTS_FILE)  # noqa: PTH113 (Path's own raises for too long a name)
    if is_run and out is None:
        raise DrodError(
            f"{folder} is a finished run, which stays as it is. Name a folder for the new one with --out."
        )
    if out is not None and not is_run:
        raise DrodError(f"--out goes with a finished run, and {folder} has no {RESULTS_FILE}.")
    return is_run


def _revise(
    run: Path,
    out: Source | None,
    revision: "Revision",
    overrides: dict[str, Any],
    plugins: Plugins,
    display: Display,
) -> tuple[str, ...]:
    """Returns the new run's classes."""
    from drod.learners import learner_for
    from drod.runs.driver import drive
    from drod.runs.extension.settings import NOT_INHERITED, ONE_DOMAIN
    from drod.settings import load_settings

    assert out is not None
    finished = read_results(run).config
    named = [
        os.fspath(plugin) for plugin in ([plugins] if isinstance(plugins, str | os.PathLike) else plugins)
    ]
    if finished.plugins and not named:
        raise DrodError(
            f"{run} was trained with the plugins {listing(finished.plugins)}, and a stored run cannot make "
            "drod run code. If you trust them, name them again with --plugin."
        )
    own = {"data.extends": str(run), "plugins": named}
    settings = load_settings(finished, NOT_INHERITED | ONE_DOMAIN | overrides | own)
    return drive(learner_for(settings), settings, as_path(out), revision, display).classes
