"""Images in one folder for each class, with or without folders for the splits."""

from collections.abc import Iterable
from pathlib import Path

from drod._utils.errors import DrodError, listing
from drod.data.catalog import Catalog, Part, image_files, make_catalog
from drod.data.file_tree import Folder
from drod.data.formats.text import read_text
from drod.data.names import ROLES, Role, from_file_name, role_in

_TINY_IMAGENET_LABELS = "val_annotations.txt"
# Loaders that insist on class folders lead people to put unlabelled images in a folder like these.
_NOT_CLASSES = {"images", "unknown", "unlabeled", "unlabelled", *ROLES}


class NoClassesError(DrodError):
    """The folders' names do not label the images."""


def read(tree: Folder) -> Catalog:
    root = _inside_wrappers(tree)
    notes = [] if root is tree else [f"The images are read from {root.path}."]
    if splits := _split_folders(root):
        parts = {role: _split_part(folder, role) for role, folder in splits.items()}
        class_folders = _unwrapped(splits["train"]).subfolders if "train" in splits else []
    else:
        class_folders = root.subfolders
        parts = _splits_inside_classes(root) or {"train": _part(class_folders)}
    labels = {label.casefold() for part in parts.values() for label in part.labels}
    if labels <= {"images"} or (len(labels) > 1 and labels <= _NOT_CLASSES):
        raise NoClassesError(
            f"{tree.path} has no images in class folders. Arrange them as CLASS/image.jpg or "
            "train/CLASS/image.jpg, or list them in a CSV manifest with the columns path and label."
        )
    notes += _left_out(tree, {path for part in parts.values() for path in part.files})
    empty = [from_file_name(folder.path.name) for folder in class_folders if not folder.all_images()]
    return make_catalog(tree.path, parts, declared_classes=empty, notes=notes)


def _inside_wrappers(folder: Folder) -> Folder:
    """Unpacking an archive often adds a folder around the dataset."""
    inner = folder
    while len(children := inner.with_images()) == 1 and not _split_folders(inner):
        inner = children[0]
    is_dataset = _split_folders(inner) or (len(inner.with_images()) > 1 and not inner.images)
    return inner if is_dataset else folder


def _split_folders(root: Folder) -> dict[Role, Folder]:
    children = root.with_images()
    named = [(role, child) for child in children if (role := role_in(child.path.name))]
    class_counts = {child.path.name: len(_unwrapped(child).with_images()) for _, child in named}
    # Classes can be called train or test tube. A split has class folders of its own, and few siblings.
    plainly_named = [name for name, count in class_counts.items() if count and name.casefold() in ROLES]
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
        if (annotations := split.path / _TINY_IMAGENET_LABELS) in split.other_files:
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


def _left_out(tree: Folder, used: set[Path]) -> list[str]:
    folders = list(tree.walk())
    skipped = {
        "Images outside every class folder": [path for path in tree.all_images() if path not in used],
        "Thumbnails": [path for folder in folders for path in folder.thumbnails],
        "Files that are not images": [
            path for folder in folders for path in folder.other_files if path.name != _TINY_IMAGENET_LABELS
        ],
    }
    return [
        f"{kind} are left out: {listing(path.relative_to(tree.path) for path in paths)}."
        for kind, paths in skipped.items()
        if paths
    ]
