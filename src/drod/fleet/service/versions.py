"""The folders of the versions: starting a service, each tier's `model.onnx`, and pruning."""

import secrets
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from drod._utils.errors import DrodError, listing
from drod._utils.files import make_private_folder, remove_partial_files, sync_tree
from drod.fleet.folders.reading import ServerFolder
from drod.fleet.model_patch import make_patch
from drod.fleet.server_app.record import read_record
from drod.fleet.service.exporter import export_here, export_in_child
from drod.fleet.service.record import (
    CURRENT_LINK,
    RECORD_FILE,
    Kept,
    ServiceFolder,
    ServiceRecord,
    TierScore,
    Version,
)
from drod.learners import open_model
from drod.privacy.fixed_point import Arrays
from drod.results.metrics import percent
from drod.results.schema import Probabilities, Results, read_results
from drod.runs import CHECKPOINT_FILE, CONFIG_FILE
from drod.runs.array_file import read_arrays, read_header, write_arrays
from drod.runs.extension.settings import check_outside, check_unchanged, privacy_changes
from drod.settings import Settings, load_settings

PATCH_FORMAT = 1


def open_service(folder: ServiceFolder, home: ServerFolder, settings: Settings, extend: Path | None) -> None:
    """Begin a service in `folder`, from the finished run `extend` if given, unless one is there already."""
    remove_partial_files(folder.path)
    if not (folder.path / RECORD_FILE).exists():
        if (folder.path / CONFIG_FILE).exists():
            raise DrodError(
                f"{folder.path} holds a single run. To go on from it, name it with --extend, and give "
                "--watch another --out."
            )
        if any(folder.version(1).parent.glob("*")) or (folder.path / CURRENT_LINK).exists():
            raise DrodError(
                f"{folder.path} has versions, and no {RECORD_FILE}. Restore that, or choose another --out."
            )
        record = ServiceRecord(id=secrets.token_hex(4), learner=settings.learner, server="")
        if extend:
            _check_start(folder, settings, extend)
        folder.write(record)
    make_private_folder(folder.path)
    with folder.editing() as record:
        record.server = str(home.path.resolve())
        if extend and not record.versions:
            _start_from(folder, record, settings, extend)
        if record.in_service:
            _check_settings(folder.version(record.in_service), settings)
            _note_first_version(record, read_results(folder.version(record.in_service)))
        if record.batches and (changes := privacy_changes(record.privacy, settings.privacy)):
            raise DrodError(
                f"A service cannot change {listing(changes)}. Start a new one, with another --out."
            )
        record.learner = settings.learner
        record.privacy = settings.privacy
    folder.point_from(home.path)


def tier_scores(results: Results) -> list[TierScore]:
    return [
        TierScore(
            accuracy=tier.accuracy_per_image,
            images=sum(tier.test_images),
            by_site={name: 100 * own.hits / own.images for name, own in tier.by_client.items()},
            **_sure_shares(tier.probabilities),
        )
        for tier in results.tiers
    ]


def _sure_shares(figures: Probabilities | None) -> dict[str, float | None]:
    if not figures or figures.likeness is None:
        return {}
    sure = figures.sure()
    return {
        "sure": percent(sure.images, figures.images_from[0]),
        "right_when_sure": percent(sure.hits, sure.images),
    }


def build_patches(run: Path, tiers: Iterable[int], plugins: Iterable[str]) -> None:
    """Build the `model.onnx` of those `tiers` of a version that lack it. Each is checked against its tier."""
    if not (missing := [tier for tier in tiers if not _patch_file(run, tier).exists()]):
        return
    model = open_model(run)
    with tempfile.TemporaryDirectory(dir=run) as scratch:
        if model.encoder_files(0):
            export_here(run, Path(scratch), missing)
        else:
            export_in_child(run, Path(scratch), missing, plugins)
        for tier in missing:
            patch = make_patch(Path(scratch, f"{tier}.onnx"), model.encoder_files(tier))
            write_arrays(_patch_file(run, tier), PATCH_FORMAT, {}, patch)


def onnx_patch(run: Path, tier: int, plugins: Iterable[str]) -> Arrays:
    build_patches(run, [tier], plugins)  # for a device that was enrolled since
    return read_arrays(_patch_file(run, tier), PATCH_FORMAT, "Delete it, and it is built again.")[1]


def prune(folder: ServiceFolder, record: ServiceRecord) -> None:
    """Delete the folder of every version that the record does not keep, an unfinished one included."""
    for path in folder.version(1).parent.glob("[0-9]*"):
        if path.name.isdecimal() and int(path.name) not in record.kept:
            shutil.rmtree(path)


def _note_first_version(record: ServiceRecord, results: Results) -> None:
    """Keep, before any class is edited, what the clients' earlier files leave unsaid."""
    if not (record.first_classes or record.memo.edits):
        record.first_classes = list(results.classes)
        record.inherited_tiers = dict(results.config.fleet.roster) if record.inherited else {}


def _patch_file(run: Path, tier: int) -> Path:
    return run / "devices" / f"tier-{tier}.safetensors"


def _check_settings(run: Path, settings: Settings) -> None:
    finished = read_results(run).config
    own = {"fleet.budgets": finished.fleet.budgets} if settings.fleet.limits else {}
    check_unchanged(finished, load_settings(settings, own | {"data.extends": str(run)}))


def _check_start(folder: ServiceFolder, settings: Settings, run: Path) -> list[str]:
    """Returns the ids of `run` and of those that it extends."""
    check_outside(run, folder.path)
    _check_settings(run, settings)
    if not (earlier := read_record(run)):
        raise DrodError(f"{run} is not a fleet's run, and --watch can only go on from one.")
    return [earlier.plan.run, *earlier.plan.ancestors]


def _start_from(folder: ServiceFolder, record: ServiceRecord, settings: Settings, run: Path) -> None:
    record.inherited = _check_start(folder, settings, run)
    results = read_results(run)
    record.inherited_batches = read_header(run / CHECKPOINT_FILE).get("accepted", {})
    prune(folder, record)
    shutil.copytree(run, folder.version(1))
    sync_tree(folder.version(1))
    record.kept[1] = Kept()
    record.add_version(
        Version(
            parent=0,
            outcome="accepted",
            reason=f"Copied from {run}.",
            classes=len(results.classes),
            tiers=tier_scores(results),
        )
    )
