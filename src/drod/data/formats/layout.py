"""Where the labels of a folder of images come from: a table, the folders' names, or the files' names."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from drod._utils.errors import DrodError, listing
from drod.data.catalog import Catalog, Part, TooManySkippedError, make_catalog, shown
from drod.data.file_tree import Folder
from drod.data.formats import file_names, folders, foreign, table
from drod.data.formats.account import take_account
from drod.data.formats.columns import AmbiguousError, NoLabelColumnError, NotLabelsError
from drod.data.formats.folders import FolderLabels
from drod.data.formats.manifest import (
    Entry,
    Ids,
    Manifest,
    catalog_of,
    ids_without_labels,
    read_manifest,
    with_ids,
)
from drod.data.formats.paths import ImageIndex, PathResolver
from drod.data.formats.readings import Change, DoubtError
from drod.data.formats.text import UnreadableTableError
from drod.data.names import ROLES, Role, folded, from_file_name, role_in_any_spelling
from drod.settings.data import DataSettings

OTHER_SHEETS = (".xls", ".ods", ".numbers")
LIKELY_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", *OTHER_SHEETS)

_MOST_TABLES_IN_A_FOLDER = 30
_NEVER_LABELS = re.compile(r"submission|^predictions?\b|^~\$|^(readme|licen[cs]e)|_boxes\.txt", re.I)
_NAMED_LIKE_LABELS = re.compile(r"label|annot|class|train|truth|target|^gt", re.I)
_LARGE_FOLDER = 0.2
_SAMPLE = 500


class NoLabelsError(DoubtError):
    pass


def read(tree: Folder, settings: DataSettings) -> Catalog:
    try:
        return _read(tree, settings)
    except DoubtError as doubt:
        doubt.changes += [{"source": str(path)} for path in folders.datasets_inside(tree)]
        raise


def _read(tree: Folder, settings: DataSettings) -> Catalog:
    layout = settings.layout
    by_folders = folders.read(tree, settings) if layout != "names" else None
    ids: list[Ids] = []
    manifests, doubts = (
        _find_tables(tree, settings, by_folders, ids) if layout in ("auto", "table") else ([], [])
    )
    if by_folders and layout == "auto" and settings.class_level:
        manifests, doubts = [], []
    if manifests and by_folders and layout == "auto":
        manifests = _tables_that_override_folders(manifests, by_folders, doubts, tree, settings)
    catalog, found, used = _labelled(tree, settings, by_folders, manifests, doubts)

    account = take_account(tree, used, {manifest.path for manifest in manifests})
    if _may_ask(settings) and (fault := account.fault(f"Read by {catalog.layout}, {tree.path}")):
        if layout == "auto":
            raise DoubtError(fault, _other_readings(tree, found))
        if open_doubts := [doubt for doubt in doubts if isinstance(doubt, DoubtError)]:
            raise open_doubts[0]
    unused = [f"A table is not used. {doubt}" for doubt in doubts]
    notes, warnings = (*account.notes, *catalog.notes), (*catalog.warnings, *unused, *account.warnings())
    return with_ids(replace(catalog, notes=notes, warnings=warnings), ids)


def _labelled(
    tree: Folder,
    settings: DataSettings,
    by_folders: FolderLabels | None,
    manifests: list[Manifest],
    doubts: list[DrodError],
) -> tuple[Catalog, str, set[Path]]:
    """The catalog, the `data.layout` that it comes from, and the files that have a label in any split."""
    layout = settings.layout
    if manifests:
        try:
            is_chosen = layout == "table" or bool(settings.label_column)
            catalog = _from_tables(tree, manifests, by_folders, is_chosen)
        except DrodError as error:
            raise _with_folders_offered(error, by_folders) from error
        listed = {entry.file for manifest in manifests for entry in manifest.entries}
        return catalog, "table", listed | _files(catalog.parts())
    if doubts and (layout == "table" or not (by_folders or file_names.read(tree, is_chosen=False))):
        raise _no_labels(tree, settings) if _foreign_data(tree) else doubts[0]
    may_be_in_names = layout in ("auto", "names") and _names_come_first(by_folders)
    if may_be_in_names and (parts := file_names.read(tree, layout == "names")):
        guess = (
            "There is no table and there are no class folders, so the labels are read from the files' names. "
            "Check the classes. data.layout=names silences this."
        )
        catalog = make_catalog(tree.path, parts, warnings=[guess] * (layout == "auto"), layout="file names")
        return catalog, "names", _files(parts.values())
    if not by_folders or layout == "table":
        raise _no_labels(tree, settings)
    if layout == "auto" and _may_ask(settings):
        _require_clear_folders(tree, by_folders, doubts)
    catalog = make_catalog(
        tree.path,
        by_folders.parts,
        declared_classes=by_folders.empty_classes,
        notes=by_folders.notes,
        warnings=[*by_folders.warnings, *(_names_warning(by_folders) if layout == "auto" else ())],
        layout=by_folders.layout,
    )
    return catalog, _layout_of(by_folders), _files(by_folders.parts.values())


def _files(parts: Iterable[Part]) -> set[Path]:
    return {file for part in parts for file in part.files}


def _may_ask(settings: DataSettings) -> bool:
    """Not once the user has said where the classes are."""
    return settings.reader > 1 and not (settings.class_level or settings.label_column)


def _require_clear_folders(tree: Folder, by_folders: FolderLabels, doubts: list[DrodError]) -> None:
    if by_folders.is_weak and (boxes := foreign.detection_boxes(_other_files(tree), tree.all_images())):
        raise DoubtError(f"{tree.path} has no classes. {boxes}", [{"layout": "folders"}])
    if by_folders.doubt:
        by_folders.doubt.changes += [{"layout": "table"}] * bool(doubts)
        raise by_folders.doubt


def _other_readings(tree: Folder, layout: str) -> list[Change]:
    """Besides the `layout` that was found: the others that may apply, and each large folder by itself."""
    layouts = [layout, "table", "folders", *["names"] * bool(file_names.read(tree, is_chosen=False))]
    # Unlike the layout `folders`, this takes no folder such as `unsorted` for a class.
    changes: list[Change] = [{"class_level": 1}] if layout == "folders" else []
    changes += [{"layout": name} for name in dict.fromkeys(layouts)]
    least = _LARGE_FOLDER * len(tree.all_images())
    return changes + [
        {"source": str(child.path)} for child in tree.subfolders if len(child.all_images()) >= least
    ]


def _find_tables(
    tree: Folder, settings: DataSettings, by_folders: FolderLabels | None, ids: list[Ids]
) -> tuple[list[Manifest], list[DrodError]]:
    """The tables that label images of `tree`, and what keeps others from being read. Fills `ids`."""
    index, manifests = ImageIndex(tree.all_images), []
    doubts: list[DrodError] = []
    unlikely: list[DrodError] = []
    for path in _candidates(tree):
        is_likely = _is_likely(path)
        try:
            if path.name.casefold().endswith(OTHER_SHEETS):
                raise UnreadableTableError(f"If {path} holds the labels, save it as .xlsx or as CSV UTF-8.")
            manifests.append(read_manifest(path, index, settings, _role_of(path, tree)))
            ids.append(manifests[-1].ids)
        except NotLabelsError as error:
            if isinstance(error, NoLabelColumnError) and error.table:
                resolver = PathResolver(path.parent, index)
                ids.append(ids_without_labels(error.table, error.path_place, resolver, settings))
            unlikely += [error] * is_likely
        except (AmbiguousError, UnreadableTableError) as error:
            (doubts if is_likely else unlikely).append(error)
            if by_folders and _may_correct_folders(error, path, by_folders, index, settings):
                raise _with_folders_offered(error, by_folders) from error
        except DrodError as error:
            if isinstance(error, TooManySkippedError) and by_folders and settings.layout == "auto":
                # Deleting images from class folders leaves such a table behind.
                lenient = settings.model_copy(update={"max_skipped": 1})
                if not _tables_that_override_folders(
                    [read_manifest(path, index, lenient, _role_of(path, tree))],
                    by_folders,
                    [],
                    tree,
                    settings,
                ):
                    continue
            if is_likely and not (by_folders and settings.class_level):
                raise _with_folders_offered(error, by_folders) from error
            unlikely.append(error)
    # A table that gives each image its own label lists ids or classes. A line of prose can name one image.
    manifests = [m for m in manifests if len(m.entries) > 1 or _is_likely(m.path)]
    manifests = [m for m in manifests if len({entry.label for entry in m.entries}) < max(3, len(m.entries))]
    manifests = _without_placeholders(manifests, tree, by_folders, doubts)
    if not manifests and doubts and by_folders and by_folders.is_weak:
        raise _with_folders_offered(doubts[0], by_folders)
    is_wanted = settings.label_column or settings.layout == "table" or not by_folders or by_folders.is_weak
    return _without_repeats(manifests, tree), doubts + (unlikely if is_wanted and not manifests else [])


def _is_likely(path: Path) -> bool:
    return bool(_NAMED_LIKE_LABELS.search(path.name)) or path.name.casefold().endswith(LIKELY_SUFFIXES)


def _may_correct_folders(
    error: DrodError, path: Path, by_folders: FolderLabels, index: ImageIndex, settings: DataSettings
) -> bool:
    """Whether a table that is named for labels has several columns of them, and none repeats the folders."""
    is_open = settings.layout == "auto" and _may_ask(settings)
    if not (is_open and isinstance(error, AmbiguousError) and _NAMED_LIKE_LABELS.search(path.name)):
        return False
    of_folders, disagree = _folder_labels(by_folders), []
    for change in error.changes:
        with suppress(DrodError):
            entries = read_manifest(path, index, settings.model_copy(update=change), None).entries
            pairs = {(of_folders[e.file][0], e.label) for e in entries if e.file in of_folders}
            disagree.append(not _match(pairs) and 3 * len(entries) > len(of_folders))
    return bool(disagree) and all(disagree)


def _without_placeholders(
    manifests: list[Manifest], tree: Folder, by_folders: FolderLabels | None, doubts: list[DrodError]
) -> list[Manifest]:
    """Drop the tables that list a competition's test images with a dummy label, or only with other facts."""
    tests = [m for m in manifests if _lists_test_images(m, tree)]
    training = [m for m in manifests if not any(m is test for test in tests)]
    classes = {folded(entry.label) for manifest in training for entry in manifest.entries}
    if by_folders and "train" in by_folders.parts:
        classes |= set(map(folded, by_folders.parts["train"].labels))
    if not classes:  # the training table could not be read, or this is data to evaluate on
        return [manifest for manifest in manifests if not (manifest.is_guess and doubts)]
    for manifest in tests:
        labels = {folded(entry.label) for entry in manifest.entries}
        # Numbers in any column can match the classes by chance.
        has_classes = labels <= classes and not (training and all(map(str.isdecimal, labels)))
        if manifest.is_guess and not (has_classes or any(m.columns == manifest.columns for m in training)):
            continue
        if len(labels) == 1 < len(classes) and len(manifest.entries) >= 2 * len(classes):
            label = manifest.entries[0].label
            doubts.append(DrodError(f"{manifest.path} gives every test image the label {label}."))
        else:
            training.append(manifest)
    return training


def _candidates(tree: Folder) -> Iterator[Path]:
    """The files that may be tables. Those named after an image, or very many of a kind, each describe one."""
    for folder in tree.walk():
        suffixes = (*table.SUFFIXES, *OTHER_SHEETS)
        if files := [path for path in folder.other_files if path.name.casefold().endswith(suffixes)]:
            sidecars = {name for image in folder.images for name in (image.stem, image.name)}
            files = [
                path for path in files if path.stem not in sidecars and not _NEVER_LABELS.search(path.name)
            ]
            counts = Counter(path.suffix for path in files)
            yield from (
                path for path in files if counts[path.suffix] <= _MOST_TABLES_IN_A_FOLDER and path.is_file()
            )


def _with_folders_offered(error: DrodError, by_folders: FolderLabels | None) -> DrodError:
    """A table's `error`, with the folders' names as another reading if they can be labels."""
    if not by_folders or isinstance(error, TooManySkippedError):
        hint = "\nTo use the folders' names instead, set data.layout=folders." if by_folders else ""
        error.args = (f"{error}{hint}",)
        return error
    as_found: list[Change] = [{"layout": _layout_of(by_folders)}]
    as_found += [{"class_level": 1}] * (by_folders.layout == folders.CLASS_FOLDERS)
    own = error.changes if isinstance(error, DoubtError) else []
    return DoubtError(str(error), own + (by_folders.doubt.changes if by_folders.doubt else as_found))


def _layout_of(by_folders: FolderLabels) -> str:
    return "folders" if by_folders.layout == folders.CLASS_FOLDERS else "sites"


def _role_of(path: Path, tree: Folder) -> Role | None:
    """The split that a table's path names. In a split's folder that is read alone, it names none."""
    role = role_in_any_spelling(shown(path.with_suffix(""), tree.path))
    return None if role == ROLES.get(tree.path.absolute().name.casefold()) != "train" else role


def _lists_test_images(manifest: Manifest, tree: Folder) -> bool:
    if role := _role_of(manifest.path, tree):
        return role == "test"
    folders = {entry.file.parent for entry in manifest.entries}
    return all(
        folder.is_relative_to(tree.path) and role_in_any_spelling(shown(folder, tree.path)) == "test"
        for folder in folders
    )


def _without_repeats(manifests: list[Manifest], tree: Folder) -> list[Manifest]:
    """Drop a table whose images other tables label alike, as `all.csv` beside `train.csv` and `test.csv`."""
    kept, taken = [], dict[Path, Entry]()
    for manifest in sorted(
        manifests, key=lambda m: (m.is_guess, not _role_of(m.path, tree), -len(m.entries))
    ):
        role = _role_of(manifest.path, tree)
        pairs = [(taken[entry.file], entry) for entry in manifest.entries if entry.file in taken]
        if not pairs or (role and role != _role_of(pairs[0][0].table, tree) and not manifest.is_guess):
            kept.append(manifest)
            taken |= {entry.file: entry for entry in manifest.entries}
        elif not manifest.is_guess and not _match({(old.label, new.label) for old, new in pairs}):
            raise DrodError(
                f"{pairs[0][0].table} and {manifest.path} label the same images differently. "
                "Name one as the data."
            )
    return kept


def _match(pairs: set[tuple[str, str]]) -> bool:
    """Whether two labellings divide images alike, under the same names or others."""
    return len(pairs) == len({first for first, _ in pairs}) == len({second for _, second in pairs})


def _folder_labels(by_folders: FolderLabels | None) -> dict[Path, tuple[str, Role]]:
    parts = by_folders.parts if by_folders else {}
    return {
        file: (label, role)
        for role, part in parts.items()
        for file, label in zip(part.files, part.labels, strict=True)
    }


def _tables_that_override_folders(
    manifests: list[Manifest],
    by_folders: FolderLabels,
    doubts: list[DrodError],
    tree: Folder,
    settings: DataSettings,
) -> list[Manifest]:
    """A table wins over the folders' names, unless it adds nothing to them or may not hold labels at all."""
    of_folders = _folder_labels(by_folders)
    entries = [entry for manifest in manifests for entry in manifest.entries]
    pairs = {(of_folders[entry.file][0], entry.label) for entry in entries if entry.file in of_folders}
    roles = {of_folders[entry.file][1] for entry in entries if entry.file in of_folders} or {
        entry.split or _role_of(entry.table, tree) or "train" for entry in entries
    }
    in_folders = sum(len(part.labels) for role, part in by_folders.parts.items() if role in roles)
    is_partial = 2 * len(entries) < in_folders
    has_splits = len({role_in_any_spelling(manifest.path.stem) for manifest in manifests}) > 1
    adds_more = any(e.file not in of_folders or e.split or e.client or e.task or e.group for e in entries)
    agrees = _match(pairs) and not by_folders.is_weak and not _renames(pairs)
    if agrees and (is_partial or not (adds_more or (has_splits and len(by_folders.parts) == 1))):
        return []
    if settings.label_column:  # which only a table has
        return manifests
    may_be_no_labels = all(m.is_guess and not _NAMED_LIKE_LABELS.search(m.path.name) for m in manifests)
    if is_partial or (pairs and may_be_no_labels and not by_folders.is_weak and not agrees):
        doubts.append(
            DrodError(
                f"{manifests[0].path} may label {len(entries):,} of the images ({manifests[0].columns}). "
                "To use it instead of the folders' names, set data.layout=table."
            )
        )
        return []
    return manifests


def _renames(pairs: set[tuple[str, str]]) -> bool:
    """Whether a table gives the folders' classes other names, and not just numbers."""
    return any(folded(old) != folded(new) and not new.isdecimal() for old, new in pairs)


def _from_tables(
    tree: Folder, manifests: list[Manifest], by_folders: FolderLabels | None, is_chosen: bool
) -> Catalog:
    """Splits and sites that the tables' columns lack come from the tables' places and the images' folders."""
    of_folders = _folder_labels(by_folders)
    pairs = {(of_folders[e.file][0], e.label) for m in manifests for e in m.entries if e.file in of_folders}
    # Numbers that stand for the folders' names get those names.
    name_of = {new: old for old, new in pairs} if _match(pairs) and not _renames(pairs) else {}
    sites = _sites(tree, manifests, by_folders)
    placed = []
    for manifest in manifests:
        role = _role_of(manifest.path, tree)
        entries = [
            entry._replace(
                label=name_of.get(entry.label, entry.label),
                split=entry.split or role or of_folders.get(entry.file, ("", None))[1],
                client=entry.client or sites.get(entry.file, ""),
            )
            for entry in manifest.entries
        ]
        placed.append(manifest._replace(entries=entries))
    listed = {entry.file for manifest in placed for entry in manifest.entries}
    classes = {folded(entry.label) for manifest in placed for entry in manifest.entries}
    more: dict[Role, Part] = {
        role: part
        for role, part in (by_folders.parts if by_folders else {}).items()
        if listed.isdisjoint(part.files) and not classes.isdisjoint(map(folded, part.labels))
    }
    catalog = catalog_of(tree.path, placed, more)
    if not by_folders or not pairs or name_of:
        return catalog
    text = "The table wins over the folders' names. To use those, set data.layout=folders."
    # A model's output or a list of credits would silently spoil class folders that were right.
    contradicts = any(folded(old) in classes and folded(old) != folded(new) for old, new in pairs)
    is_plain = any(
        (_NAMED_LIKE_LABELS.search(m.path.name) or "metadata" in m.path.name) and not m.is_guess
        for m in manifests
    )
    if is_chosen or by_folders.is_weak or _match(pairs) or (is_plain and not contradicts):
        return replace(catalog, notes=(*catalog.notes, text))
    doubt = f"{manifests[0].path} and the folders disagree. {text} data.layout=table silences this."
    return replace(catalog, warnings=(*catalog.warnings, doubt))


def _sites(tree: Folder, manifests: list[Manifest], by_folders: FolderLabels | None) -> dict[Path, str]:
    """Each image's site, if the folders name sites or each of several folders has a table of its own."""
    training = [manifest for manifest in manifests if _role_of(manifest.path, tree) in (None, "train")]
    if by_folders and (part := by_folders.parts.get("train")) and part.clients:
        sites = dict(zip(part.files, part.clients, strict=True))
        return (
            sites if all(entry.file in sites or entry.split for m in training for entry in m.entries) else {}
        )
    names = {
        manifest.path: "/".join(
            name for name in manifest.path.relative_to(tree.path).parts[:-1] if not role_in_any_spelling(name)
        )
        for manifest in training
    }
    has_classes = any(len({entry.label for entry in manifest.entries}) > 1 for manifest in training)
    if len(set(names.values())) < 2 or not all(names.values()) or not has_classes:
        return {}
    return {entry.file: from_file_name(names[m.path]) for m in training for entry in m.entries}


def _names_come_first(by_folders: FolderLabels | None) -> bool:
    return not by_folders or {label for part in by_folders.parts.values() for label in part.labels} == {
        "train"
    }


def _names_warning(by_folders: FolderLabels) -> list[str]:
    """If the files' names hold labels that cut across the folders, those may be the classes."""
    if not (part := by_folders.parts.get("train")):
        return []
    step = len(part.files) // _SAMPLE + 1
    labels = [file_names.label_in(file) for file in part.files[::step]]
    classes, pairs = file_names.classes_in(labels), set(zip(labels, part.labels[::step], strict=True))
    if (
        not classes
        or all(map(str.isdecimal, classes))
        or (len(pairs) < 1.5 * len(classes) and len(set(part.labels)) > 1)
    ):
        return []
    return [
        f"The folders' names are the labels, but the files' names hold others: {listing(classes)}. "
        "To use those, set data.layout=names."
    ]


def _other_files(tree: Folder) -> list[Path]:
    return [path for folder in tree.walk() for path in folder.other_files]


def _foreign_data(tree: Folder) -> str:
    """What the files are, if they are of a kind that drod does not learn from."""
    files, images = _other_files(tree), tree.all_images()
    count, unread = foreign.unread_formats(files)
    if count > len(images):
        return unread
    if masks := [mask for folder in tree.walk() for mask in folder.masks]:
        return (
            f"Files such as {shown(masks[0], tree.path)} are segmentation masks, which drod does not learn "
            "from. It learns one class for each image."
        )
    return foreign.detection_boxes(files, images)


def _no_labels(tree: Folder, settings: DataSettings) -> NoLabelsError:
    if what := _foreign_data(tree):
        return NoLabelsError(f"{tree.path} has no images with class labels. {what}")
    if settings.layout != "auto":
        return NoLabelsError(
            f"data.layout is {settings.layout}, but {tree.path} has no labels in that form. Set it to auto."
        )
    beside = [path for path in tree.path.parent.glob("*") if path.name.casefold().endswith(LIKELY_SUFFIXES)]
    return NoLabelsError(
        f"{tree.path} has no images in class folders, no table of labels, and no labels in its files' "
        "names. Arrange them as CLASS/image.jpg or train/CLASS/image.jpg, or add a CSV file with the "
        "columns path and label.",
        [Change(layout="folders"), *(Change(source=str(path)) for path in sorted(beside))],
    )
