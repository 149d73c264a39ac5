"""Where the labels of a folder of images come from: a table, the folders' names, or the files' names."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from drod._utils.errors import DrodError, listing
from drod.data.catalog import Catalog, Part, TooManySkippedError, make_catalog, shown
from drod.data.file_tree import Folder
from drod.data.formats import file_names, folders, table
from drod.data.formats.columns import AmbiguousError, NotLabelsError
from drod.data.formats.folder_names import is_unlabelled
from drod.data.formats.folders import FolderLabels
from drod.data.formats.manifest import Entry, Manifest, catalog_of, read_manifest
from drod.data.formats.paths import ImageIndex
from drod.data.formats.text import UnreadableTableError
from drod.data.names import Role, folded, from_file_name, role_in_any_spelling
from drod.settings.data import DataSettings

OTHER_SHEETS = (".xls", ".ods", ".numbers")

_MOST_TABLES_IN_A_FOLDER = 30
_NEVER_LABELS = re.compile(
    rf"submission|^predictions?\b|^~\$|^(readme|licen[cs]e)|^{folders.TINY_IMAGENET_LABELS}|_boxes\.txt", re.I
)
_NAMED_LIKE_LABELS = re.compile(r"label|annot|class|train|truth|target|^gt", re.I)
_LIKELY_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", *OTHER_SHEETS)
_MANY_LOST = 0.25
_SAMPLE = 500


class NoLabelsError(DrodError):
    pass


def read(tree: Folder, settings: DataSettings) -> Catalog:
    layout = settings.layout
    by_folders = folders.read(tree, layout) if layout != "names" else None
    manifests, doubts = _find_tables(tree, settings, by_folders) if layout in ("auto", "table") else ([], [])
    if manifests and by_folders and layout == "auto":
        manifests = _tables_that_override_folders(manifests, by_folders, doubts)

    if manifests:
        try:
            catalog = _from_tables(tree, manifests, by_folders, is_chosen=layout == "table")
        except DrodError as error:
            raise _add_layout_hint(error, by_folders) from error
    elif doubts and (layout == "table" or not (by_folders or file_names.read(tree, is_chosen=False))):
        raise doubts[0]
    elif (
        layout in ("auto", "names")
        and _names_come_first(by_folders)
        and (parts := file_names.read(tree, layout == "names"))
    ):
        guess = (
            "There is no table and there are no class folders, so the labels are read from the files' names. "
            "Check the classes. data.layout=names silences this."
        )
        catalog = make_catalog(tree.path, parts, warnings=[guess] * (layout == "auto"), layout="file names")
    elif by_folders and layout != "table":
        catalog = make_catalog(
            tree.path,
            by_folders.parts,
            declared_classes=by_folders.empty_classes,
            notes=by_folders.notes,
            warnings=[*by_folders.warnings, *(_names_warning(by_folders) if layout == "auto" else ())],
            layout=by_folders.layout,
        )
    else:
        raise _no_labels(tree, layout)
    unused = [f"A table is not used. {doubt}" for doubt in doubts]
    notes, lost = _left_out(tree, catalog, by_folders if not manifests else None, manifests)
    return replace(catalog, notes=(*notes, *catalog.notes), warnings=(*catalog.warnings, *unused, *lost))


def _find_tables(
    tree: Folder, settings: DataSettings, by_folders: FolderLabels | None
) -> tuple[list[Manifest], list[DrodError]]:
    """The tables that label images of `tree`, and what keeps others from being read."""
    index, manifests = ImageIndex(tree.all_images), []
    doubts: list[DrodError] = []
    unlikely: list[DrodError] = []
    for path in _candidates(tree):
        is_likely = _NAMED_LIKE_LABELS.search(path.name) or path.name.casefold().endswith(_LIKELY_SUFFIXES)
        try:
            if path.name.casefold().endswith(OTHER_SHEETS):
                raise UnreadableTableError(f"If {path} holds the labels, save it as .xlsx or as CSV UTF-8.")
            manifests.append(read_manifest(path, index, settings, _role_of(path, tree)))
        except NotLabelsError as error:
            unlikely += [error] * bool(is_likely)
        except (AmbiguousError, UnreadableTableError) as error:
            (doubts if is_likely else unlikely).append(error)
        except DrodError as error:
            if isinstance(error, TooManySkippedError) and by_folders and settings.layout == "auto":
                # Deleting images from class folders leaves such a table behind.
                lenient = settings.model_copy(update={"max_skipped": 1})
                if not _tables_that_override_folders(
                    [read_manifest(path, index, lenient, _role_of(path, tree))], by_folders, []
                ):
                    continue
            if is_likely:
                raise _add_layout_hint(error, by_folders) from error
            unlikely.append(error)
    # A table that gives each image its own label lists ids or classes.
    manifests = [m for m in manifests if len({entry.label for entry in m.entries}) < max(3, len(m.entries))]
    manifests = _without_placeholders(manifests, tree, by_folders, doubts)
    if not manifests and doubts and by_folders and by_folders.is_weak:
        raise _add_layout_hint(doubts[0], by_folders)
    is_wanted = settings.label_column or settings.layout == "table" or not by_folders or by_folders.is_weak
    return _without_repeats(manifests, tree), doubts + (unlikely if is_wanted and not manifests else [])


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


def _add_layout_hint(error: DrodError, by_folders: FolderLabels | None) -> DrodError:
    hint = "\nTo use the folders' names instead, set data.layout=folders." if by_folders else ""
    return type(error)(f"{error}{hint}")


def _role_of(path: Path, tree: Folder) -> Role | None:
    return role_in_any_spelling(shown(path.with_suffix(""), tree.path))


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
    manifests: list[Manifest], by_folders: FolderLabels, doubts: list[DrodError]
) -> list[Manifest]:
    """A table wins over the folders' names, unless it adds nothing to them or may not hold labels at all."""
    of_folders = _folder_labels(by_folders)
    entries = [entry for manifest in manifests for entry in manifest.entries]
    pairs = {(of_folders[entry.file][0], entry.label) for entry in entries if entry.file in of_folders}
    roles = {of_folders[entry.file][1] for entry in entries if entry.file in of_folders}
    is_partial = 2 * len(entries) < sum(len(by_folders.parts[role].labels) for role in roles)
    has_splits = len({role_in_any_spelling(manifest.path.stem) for manifest in manifests}) > 1
    adds_more = any(e.file not in of_folders or e.split or e.client or e.task or e.group for e in entries)
    agrees = _match(pairs) and not by_folders.is_weak and not _renames(pairs)
    if agrees and (is_partial or not (adds_more or (has_splits and len(by_folders.parts) == 1))):
        return []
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


def _no_labels(tree: Folder, layout: str) -> NoLabelsError:
    if layout != "auto":
        return NoLabelsError(
            f"data.layout is {layout}, but {tree.path} has no labels in that form. Set it to auto."
        )
    beside = [
        path.name
        for path in tree.path.parent.glob("*")
        if path.name.casefold().endswith((".csv", ".xlsx", ".jsonl"))
    ]
    return NoLabelsError(
        f"{tree.path} has no images in class folders, no table of labels, and no labels in its files' "
        "names. Arrange them as CLASS/image.jpg or train/CLASS/image.jpg, or add a CSV file with the "
        "columns path and label. If its folders are classes after all, set data.layout=folders."
        + (
            f"\nIf {listing(sorted(beside))} beside it has the labels, name that as the data."
            if beside
            else ""
        )
    )


def _left_out(
    tree: Folder, catalog: Catalog, by_folders: FolderLabels | None, manifests: list[Manifest]
) -> tuple[list[str], list[str]]:
    """Notes on the files that are not used, and a warning if many are images that seem meant for training."""
    parts = (
        by_folders.parts.values() if by_folders and by_folders.layout == catalog.layout else catalog.parts()
    )
    used = {path for part in parts for path in part.files}
    used |= {
        path
        for manifest in manifests
        for path in (manifest.path, *(entry.file for entry in manifest.entries))
    }
    skipped = {
        "Images without a label": [path for path in tree.all_images() if path not in used],
        "Thumbnails": [path for folder in tree.walk() for path in folder.thumbnails],
        "Files that are not images": [
            path
            for folder in tree.walk()
            for path in folder.other_files
            if path not in used and path.name != folders.TINY_IMAGENET_LABELS
        ],
    }
    notes = [
        f"{kind} are left out: {listing(shown(path, tree.path) for path in paths)}."
        for kind, paths in skipped.items()
        if paths
    ]
    folders_of = Counter(
        path.parent for path in skipped["Images without a label"] if role_in_any_spelling(path.stem) != "test"
    )
    lost = sum(
        count
        for folder, count in folders_of.items()
        if not any(
            is_unlabelled(name) or role_in_any_spelling(name) in ("test", "val")
            for name in folder.relative_to(tree.path).parts
        )
    )
    warning = f"{lost:,} images have no label, and are left out. data.layout says where labels come from."
    return notes, [warning] * (lost > _MANY_LOST * len(used))
