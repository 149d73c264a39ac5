"""Dataset formats, one module each. `open_source` detects the format and reads its catalog."""

from dataclasses import replace
from pathlib import Path

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing, suggestion
from drod._utils.files import as_path
from drod.data.catalog import Catalog
from drod.data.file_tree import Folder, scan
from drod.data.formats import builtin, cifar, folders, idx, manifest, npz, parquet
from drod.settings.data import DataSettings


def open_source(settings: DataSettings, display: Display) -> Catalog:
    if settings.source in builtin.CLASS_COUNTS:
        return builtin.read(settings, display)
    path = as_path(settings.source)
    try:
        if path.is_dir():
            return _read_folder(scan(path), settings.label_column)
        if path.is_file():
            return _read_file(path, settings.label_column)
        raise _not_found(path)
    except OSError as error:
        raise DrodError(
            f"Cannot read {error.filename or path}: {error.strerror}. Check data.source."
        ) from error


def _not_found(path: Path) -> DrodError:
    beside = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = suggestion(path.name, [*beside, *builtin.CLASS_COUNTS])
    if not hint.startswith("Did you mean"):
        hint = f"Give the path of your images, or one of: {listing(builtin.CLASS_COUNTS)}."
    return DrodError(f"The data source {path} is not a file or a folder. {hint}")


def _read_file(path: Path, label_column: str) -> Catalog:
    name = path.name.casefold()
    if name.endswith(".npz"):
        return npz.read(path)
    if name.endswith(parquet.SUFFIXES):
        return parquet.read(path, [path], label_column)
    if name.endswith(manifest.SUFFIXES):
        return manifest.read(path, label_column)
    if name.endswith(cifar.ARCHIVE_SUFFIXES):
        return cifar.read_archive(path, label_column)
    if idx.is_idx(path):
        hint = f"Name its folder, {path.parent}, which has the labels too."
    elif name.endswith((".xlsx", ".xls", ".ods", ".numbers")):
        hint = "Save the sheet as CSV UTF-8."
    elif name.endswith((".zip", ".7z", ".rar")):
        hint = "Unpack it, and name the folder."
    else:
        hint = "Give a folder of images, a CSV manifest, an .npz or Parquet file, or a CIFAR archive."
    raise DrodError(f"{path} is not a dataset that drod reads. {hint}")


def _read_folder(tree: Folder, label_column: str) -> Catalog:
    manifests = [path for path in tree.other_files if manifest.is_manifest(path, label_column)]
    # One folder of pictures is no set of classes: a manifest may label them, or they may be illustrations.
    if sum(bool(folder.images) for folder in tree.walk() if folder is not tree) < 2:
        if catalog := _read_packed(tree, label_column):
            return catalog
        if manifests:
            return manifest.read(_single(manifests, tree), label_column)
    try:
        catalog = folders.read(tree)
    except folders.NoClassesError:
        if not manifests:
            raise
        return manifest.read(_single(manifests, tree), label_column)
    if manifests:
        hint = f"The folders' names are the labels. To use {manifests[0]} instead, name it as the data."
        return replace(catalog, notes=(*catalog.notes, hint))
    return catalog


def _read_packed(tree: Folder, label_column: str) -> Catalog | None:
    """Read the one dataset in `tree` whose files each hold many images, if there is any."""
    files = [path for folder in tree.walk() for path in folder.other_files]
    if found := [path for path in files if path.name.casefold().endswith(parquet.SUFFIXES)]:
        return parquet.read(tree.path, found, label_column)
    if found := [path for path in files if idx.is_idx(path)]:
        return idx.read(_single(sorted({path.parent for path in found}), tree), found)
    if unpacked := {f.path: f.other_files for f in tree.walk() if cifar.is_unpacked(f.other_files)}:
        folder = _single(list(unpacked), tree)
        return cifar.read_unpacked(folder, unpacked[folder], label_column)
    found = [
        path for path in tree.other_files if path.name.casefold().endswith((".npz", *cifar.ARCHIVE_SUFFIXES))
    ]
    return _read_file(_single(found, tree), label_column) if found and not tree.with_images() else None


def _single(candidates: list[Path], tree: Folder) -> Path:
    if len(candidates) > 1:
        raise DrodError(f"{tree.path} holds several datasets: {listing(candidates)}. Name one of them.")
    return candidates[0]
