"""Images in one folder for each class, with or without folders for the splits and the sites."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from drod._utils.errors import DrodError, listing
from drod.data.catalog import Part, image_files
from drod.data.file_tree import Folder
from drod.data.formats import folder_names, levels
from drod.data.formats.readings import DoubtError
from drod.data.formats.sites import site_parts
from drod.data.formats.text import read_text
from drod.data.names import ROLES, Role, from_file_name, in_natural_order, role_in
from drod.settings.data import DataSettings

SITES = "SITE/CLASS folders"
CLASS_FOLDERS = "class folders"
TINY_IMAGENET_LABELS = "val_annotations.txt"
# Loaders that insist on class folders lead people to put unlabelled images in a folder like these.
_NOT_CLASSES = {"images", "unknown", "unlabeled", "unlabelled", *ROLES}
_NEARLY_ALL = 0.9
_DOUBTFUL = {"images", "imgs", "data", "dataset", "unknown", "annotations", "labels", "test", "val"}


class FolderLabels(NamedTuple):
    parts: dict[Role, Part]
    layout: str
    empty_classes: list[str]
    notes: list[str]
    warnings: list[str]
    is_weak: bool = False
    """Whether one folder has nearly all the images, or the names look like those of batches or dates."""
    doubt: DoubtError | None = None
    """If inner folders could as well be the classes."""


def read(tree: Folder, settings: DataSettings) -> FolderLabels | None:
    """None if the folders' names are not labels. With the layout `folders`, nothing is second-guessed."""
    found = _read(tree, settings)
    if not found or found.layout != CLASS_FOLDERS:
        return found
    if settings.class_level < 2:
        first = found.parts.get("train") or next(iter(found.parts.values()))
        return found._replace(doubt=levels.doubt_of_level(first, tree.path))
    paths = {role: levels.lineages(part.files, part.labels, tree.path) for role, part in found.parts.items()}
    names = levels.classes_at(settings.class_level, paths.values())
    parts = {
        role: replace(found.parts[role], labels=[names[path] for path in own]) for role, own in paths.items()
    }
    return found._replace(parts=parts, warnings=[], is_weak=False)


def datasets_inside(tree: Folder) -> list[Path]:
    """The folders below `tree` that have split folders of their own."""
    with_splits = (folder for folder in tree.walk() if sum(map(Folder.is_split, folder.subfolders)) > 1)
    most = _NEARLY_ALL * len(tree.all_images())  # such a folder is found anyway
    return [folder.path for folder in with_splits if len(folder.all_images()) < most]


def _read(tree: Folder, settings: DataSettings) -> FolderLabels | None:
    layout = settings.layout
    root = _inside_wrappers(tree, layout != "folders")
    notes = [] if root is tree else [f"The images are read from {root.path}."]
    splits = _split_folders(root)
    tops: dict[Role, Folder] = {role: _unwrapped(folder) for role, folder in splits.items()} or {
        "train": root
    }
    may_have_sites = layout == "sites" or (layout != "folders" and not settings.class_level)
    may_overrule = layout != "sites" and settings.reader > 1
    parts = site_parts(tops, layout == "sites") if may_have_sites else {}
    if parts and not (may_overrule and _are_for_filing(parts)):
        if may_overrule and _are_patients(parts):
            parts = {role: replace(part, clients=None) for role, part in parts.items()}
            return FolderLabels(parts, "PATIENT/CLASS folders", [], notes, [])
        return _with_sites(parts, notes, layout == "sites")
    if layout == "sites" and tree.path in (root.path, root.path.parent):  # a lone site looks like a wrapper
        lone = site_parts(_split_folders(tree) or {"train": tree}, is_chosen=True)
        return FolderLabels(lone, SITES, [], [], []) if lone else None

    if splits:
        parts = {role: _split_part(folder, role) for role, folder in splits.items()}
    else:
        parts = _splits_inside_classes(root) or {"train": _part(root.subfolders)}
    class_folders = tops["train"].subfolders if "train" in tops else []
    empty = [from_file_name(own.path.name) for own in class_folders if not (own.all_images() or own.masks)]
    found = FolderLabels(parts, CLASS_FOLDERS, empty, notes, [])
    labels = {label for part in parts.values() for label in part.labels}
    if layout == "folders":
        return found if labels else None
    # A lone folder called train can be a class that extends a run.
    if layout == "sites" or (folder_names.are_generic(labels) and labels != {"train"}):
        return None
    return _without_other_images(found, labels, [] if splits else class_folders)


def _are_for_filing(parts: dict[Role, Part]) -> bool:
    """Days recur in every class's folder, as classes do in every site's."""
    labels = {label for part in parts.values() for label in part.labels}
    return 2 * sum(map(folder_names.is_for_filing, labels)) > len(labels)


def _are_patients(parts: dict[Role, Part]) -> bool:
    """A patient is no client, and belongs on one side of the hold-out."""
    sites = {site for part in parts.values() for site in part.clients or () if site}
    return all(re.match(folder_names.PATIENTS, folder_names.subject_in(site)) for site in sites)


def _with_sites(parts: dict[Role, Part], notes: list[str], is_chosen: bool) -> FolderLabels:
    """Warns where `CLASS/SUBFOLDER` is as likely, since datasets tend to have more classes than sites."""
    sites = in_natural_order(site for part in parts.values() for site in part.clients or () if site)
    classes = in_natural_order(label for part in parts.values() for label in part.labels)
    text = (
        f"The same classes recur under {listing(sites)}, so those are sites. "
        "If they are the classes, set data.layout=folders. "
        "To hold sites out whole, set data.group_column=client."
    )
    if is_chosen or all(map(folder_names.is_batch, sites)):
        return FolderLabels(parts, SITES, [], [*notes, text], [])
    if folder_names.are_ids(classes) and not all(map(folder_names.is_place, sites)):
        fault = f"The folders {listing(classes)} recur under {listing(sites)}. Either could be the classes."
        return FolderLabels(
            parts, SITES, [], notes, [], doubt=DoubtError(fault, [{"class_level": 1}, {"layout": "sites"}])
        )
    if len(classes) > len(sites) and not all(map(str.isdecimal, classes)):
        return FolderLabels(parts, SITES, [], [*notes, text], [])
    doubt = f"{text} If the classes are {listing(classes)}, data.layout=sites silences this."
    return FolderLabels(parts, SITES, [], notes, [doubt])


def _without_other_images(found: FolderLabels, labels: set[str], beside: list[Folder]) -> FolderLabels | None:
    """Leave out unlabelled folders and masks, and warn of classes that may be none."""
    unlabelled = {label for label in labels if folder_names.is_unlabelled(label)}
    if len(labels - unlabelled) == 1:  # as in `control` and `test`
        unlabelled = {label for label in unlabelled if not role_in(label)}
    classes, warnings = labels - unlabelled, list(found.warnings)
    if folder_names.are_generic(classes) and labels != {"train"}:
        return None
    parts = dict(found.parts)
    for folder in beside:  # `test/CLASS` among the class folders, or a second copy of them all
        inner = {from_file_name(child.path.name) for child in folder.with_images()}
        name = from_file_name(folder.path.name)
        if len(inner) > 1 and inner <= classes - {name} and not folder.images:
            classes.discard(name)
            unlabelled.add(name)
            if (role := role_in(name)) in ("test", "val"):
                parts[role] = _part(folder.with_images())
                unlabelled.remove(name)
    with_masks = {
        folder
        for part in parts.values()
        for folder in {path.parent for path in part.files}
        if folder.name.casefold() in ("mask", "masks") and folder.parent.name in classes
    }
    for role, part in parts.items():
        rows = [row for row in zip(part.files, part.labels, strict=True) if row[1] in classes]
        rows = [row for row in rows if row[0].parent not in with_masks] if with_masks else rows
        parts[role] = image_files([file for file, _ in rows], [label for _, label in rows])
    if unlabelled:
        warnings.append(
            f"These folders seem to be no classes, and are left out: {listing(sorted(unlabelled))}. "
            "If they are classes, set data.layout=folders."
        )
    if with_masks:
        warnings.append("The classes' folders of masks are left out. To use them, set data.layout=folders.")
    are_batches = all(map(folder_names.is_batch, classes))
    doubtful = [name for name in classes if are_batches or name.casefold() in _DOUBTFUL]
    if doubtful:
        warnings.append(
            "These folders are read as classes, but are not named like any: "
            f"{listing(in_natural_order(doubtful))}. If they are none, move them or add a table of labels. "
            "data.layout=folders silences this."
        )
    sizes = Counter(label for part in parts.values() for label in part.labels)
    is_lone = len(classes) == 1 or max(sizes.values(), default=0) > 0.99 * sizes.total()  # beside a figure
    return found._replace(parts=parts, warnings=warnings, is_weak=are_batches or is_lone)


def _inside_wrappers(folder: Folder, past_others: bool) -> Folder:
    """Unpacking an archive often adds a folder around the dataset, perhaps with `docs` beside it."""
    inner = folder
    while not _split_folders(inner):
        children = inner.with_images()
        if past_others and len(children) > 1:
            sizes = [len(child.all_images()) for child in children]
            main = children[sizes.index(max(sizes))]
            holds_classes = len(main.with_images()) > 1 and not main.images
            if (
                folder_names.is_container(main.path.name)
                and holds_classes
                and max(sizes) >= _NEARLY_ALL * sum(sizes)
            ):
                children = [main]
        if len(children) != 1:
            break
        inner = children[0]
    is_dataset = _split_folders(inner) or (len(inner.with_images()) > 1 and not inner.images)
    return inner if is_dataset else folder


def _split_folders(root: Folder) -> dict[Role, Folder]:
    children = root.with_images()
    named = [(role, child) for child in children if (role := role_in(child.path.name))]
    class_counts = {child.path.name: len(_unwrapped(child).with_images()) for _, child in named}
    # Classes can be called train or test tube. A split has class folders of its own, and few siblings.
    plainly_named = [child for _, child in named if child.is_split() and class_counts[child.path.name]]
    if len(plainly_named) < 2 and max(class_counts.values(), default=0) <= len(children) - len(named):
        return {}
    splits: dict[Role, Folder] = {}
    for role, child in named:
        if (first := splits.setdefault(role, child)) is not child:
            raise DrodError(
                f"{root.path} has two {role} folders, {first.path.name} and {child.path.name}. "
                "Merge them, or move one away."
            )
    return splits


def _unwrapped(split: Folder) -> Folder:
    """The folder that holds a split's classes, which is one further down in `train/train/CLASS`."""
    children = split.with_images()
    wrapper_names = (split.path.name.casefold(), "images")
    is_wrapper = len(children) == 1 and children[0].path.name.casefold() in wrapper_names
    return children[0] if is_wrapper and children[0].with_images() else split


def _split_part(split: Folder, role: Role) -> Part:
    classes = _unwrapped(split).with_images()
    if len(classes) == 1 and classes[0].path.name.casefold() in _NOT_CLASSES:
        if (annotations := split.path / TINY_IMAGENET_LABELS) in split.other_files:
            return _annotated_part(classes[0].all_images(), annotations)
        if role != "train":
            return _part([])
    return _part(classes)


def _splits_inside_classes(root: Folder) -> dict[Role, Part]:
    """The layout `CLASS/train/…` and `CLASS/test/…`."""
    found: dict[Role, tuple[list[Path], list[str]]] = {}
    for folder in root.with_images():
        for child in folder.with_images():
            if (role := ROLES.get(child.path.name.casefold())) is None:
                return {}
            paths, labels = found.setdefault(role, ([], []))
            paths += (images := child.all_images())
            labels += [from_file_name(folder.path.name)] * len(images)
        if folder.images:
            return {}
    return {role: image_files(paths, labels) for role, (paths, labels) in found.items()}


def _part(class_folders: Iterable[Folder]) -> Part:
    paths: list[Path] = []
    labels: list[str] = []
    for folder in class_folders:
        paths += (images := folder.all_images())
        labels += [from_file_name(folder.path.name)] * len(images)
    return image_files(paths, labels)


def _annotated_part(images: list[Path], annotations: Path) -> Part:
    """Tiny-ImageNet labels its validation images in a table: a file name, a class and a box."""
    rows = (line.split() for line in read_text(annotations).text.splitlines())
    label_of = {row[0]: row[1] for row in rows if len(row) > 1}
    if unmatched := sorted(label_of.keys() ^ {image.name for image in images}):
        raise DrodError(
            f"{annotations} and the images beside it differ in {listing(unmatched)}. "
            "Unpack the download again."
        )
    return image_files(images, [label_of[image.name] for image in images])
