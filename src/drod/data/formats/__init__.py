"""Dataset formats, one module each. `open_source` detects the format and reads its catalog."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing, suggestion
from drod._utils.files import as_path
from drod.data.catalog import Catalog
from drod.data.file_tree import Folder, scan
from drod.data.formats import (
    archive,
    builtin,
    cifar,
    foreign,
    idx,
    layout,
    manifest,
    npz,
    parquet,
    stored,
    table,
)
from drod.data.formats.groups import with_groups
from drod.data.formats.masks import set_masks_aside
from drod.data.formats.readings import Change, ChoiceError, DoubtError, working_readings
from drod.settings.data import DataSettings


def open_source(settings: DataSettings, display: Display) -> Catalog:
    """Raises a `ChoiceError` if the source can be read in several ways."""
    try:
        return with_groups(_read(settings, display), settings)
    except DoubtError as doubt:
        readings = list(working_readings(doubt, settings, lambda changed: _read(changed, display)))
        raise ChoiceError(str(doubt), readings) from doubt


def settled_by(known_classes: Sequence[str], settings: DataSettings, display: Display) -> Change:
    """What a model's classes say of how to read a source that is in doubt. Loading names any fault."""
    try:
        open_source(settings, display)
    except DrodError as error:
        return (error.change_for(known_classes) or {}) if isinstance(error, ChoiceError) else {}
    return {}


def _read(settings: DataSettings, display: Display) -> Catalog:
    if settings.source in builtin.CLASS_COUNTS:
        return replace(builtin.read(settings, display), layout="built in")
    if stored.is_stored(settings.source):
        return stored.read(settings.source)
    path = as_path(settings.source)
    try:
        if path.is_dir():
            return _read_folder(scan(path), settings)
        if path.is_file():
            return _read_file(path, settings)
        raise _not_found(path)
    except OSError as error:
        raise DrodError(
            f"Cannot read {error.filename or path}: {error.strerror}. Check data.source."
        ) from error


def as_first_release_read(settings: DataSettings) -> DataSettings:
    """Settings that read as version 0.1.0 did: class folders come first, and near-copies stay apart."""
    ungrouped = settings.model_copy(update={"near_copies": "ignore", "reader": 1})
    by_folders = ungrouped.model_copy(update={"layout": "folders"})
    with suppress(DrodError):  # there are no class folders
        if as_path(settings.source).is_dir() and len(open_source(by_folders, Display()).classes) > 1:
            return by_folders
    return ungrouped


def _not_found(path: Path) -> DrodError:
    beside = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = suggestion(path.name, [*beside, *builtin.CLASS_COUNTS])
    if not hint.startswith("Did you mean"):
        hint = f"Give the path of your images, or one of: {listing(builtin.CLASS_COUNTS)}."
    return DrodError(f"The data source {path} is not a file or a folder. {hint}")


def _read_file(path: Path, settings: DataSettings) -> Catalog:
    name = path.name.casefold()
    if name.endswith(".npz"):
        return npz.read(path, settings.intensity_range)
    if name.endswith(parquet.SUFFIXES):
        return parquet.read(path, [path], settings)
    if name.endswith(table.SUFFIXES):
        return manifest.read(path, settings)
    if archive.is_archive(path):
        return _read_archive(path, settings)
    if idx.is_idx(path):
        hint = f"Name its folder, {path.parent}, which has the labels too."
    elif name.endswith(layout.OTHER_SHEETS):
        hint = "Save the sheet as .xlsx or as CSV UTF-8."
    elif name.endswith((".7z", ".rar")):
        hint = "Unpack it, and name the folder."
    else:
        hint = foreign.unread_formats([path])[1] or (
            "Give a folder of images, a table of labels, a zip or tar archive, or an .npz or Parquet file."
        )
    raise DrodError(f"{path} is not a dataset that drod reads. {hint}")


def _read_archive(path: Path, settings: DataSettings) -> Catalog:
    if archive.is_unpacked(path):
        raise DrodError(f"{settings.source} holds another archive, {path.name}. Unpack the outer one.")
    folder = archive.unpacked(path)

    def renamed(text: str) -> str:
        return text.replace(str(folder), str(path))

    try:
        catalog = _read_folder(scan(folder), settings)
    except DrodError as error:
        error.args = (renamed(str(error)),)
        if isinstance(error, DoubtError):  # the user has no name for a folder inside
            error.changes = [change for change in error.changes if "source" not in change]
        raise
    notes, warnings = (tuple(map(renamed, texts)) for texts in (catalog.notes, catalog.warnings))
    return replace(catalog, notes=notes, warnings=warnings)


def _read_folder(tree: Folder, settings: DataSettings) -> Catalog:
    # One folder of pictures is no set of classes: they may be illustrations beside a packed dataset.
    is_flat = sum(bool(folder.images) for folder in tree.walk() if folder is not tree) < 2
    packed = _read_packed(tree, settings) if is_flat else None
    if packed and 2 * sum(len(part.labels) for part in packed.parts()) >= len(tree.all_images()):
        return packed
    if settings.reader > 1:
        set_masks_aside(tree)
    try:
        return layout.read(tree, settings)
    except layout.NoLabelsError:
        if catalog := packed or _read_packed(tree, settings):
            return catalog
        raise


def _read_packed(tree: Folder, settings: DataSettings) -> Catalog | None:
    """Read the one dataset in `tree` whose files each hold many images, if there is any."""
    files = [path for folder in tree.walk() for path in folder.other_files]
    if found := [path for path in files if path.name.casefold().endswith(parquet.SUFFIXES)]:
        return parquet.read(tree.path, found, settings)
    if found := [path for path in files if idx.is_idx(path)]:
        return idx.read(_single(sorted({path.parent for path in found}), tree), found)
    if unpacked := {f.path: f.other_files for f in tree.walk() if cifar.is_unpacked(f.other_files)}:
        folder = _single(list(unpacked), tree)
        return cifar.read_unpacked(folder, unpacked[folder], settings.label_column)
    while not tree.other_files and len(tree.subfolders) == 1:
        tree = tree.subfolders[0]
    if tree.with_images():
        return None
    if found := [path for path in tree.other_files if path.suffix.casefold() == ".npz"]:
        return _read_file(_single(found, tree), settings)
    if len(tree.images) > 1 or not (found := list(filter(archive.is_archive, tree.other_files))):
        return None
    if len(found) > 1 or any(path.suffix.casefold() in layout.LIKELY_SUFFIXES for path in tree.other_files):
        raise DrodError(f"{tree.path} has no unpacked images. Unpack {listing(found)}, or name one.")
    return _read_file(found[0], settings)


def _single(candidates: list[Path], tree: Folder) -> Path:
    if len(candidates) > 1:
        raise DrodError(f"{tree.path} holds several datasets: {listing(candidates)}. Name one of them.")
    return candidates[0]
