"""Class folders read without guessing the layout: an image's class and split follow from its own path.

`folders.read` weighs the whole tree, so a new photo can change the others' labels. A service cannot allow
that, and neither can differential privacy.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from drod.data.file_tree import Folder, is_for_thumbnails
from drod.data.formats.folder_names import is_batch, is_generic, is_unlabelled
from drod.data.formats.levels import lineage
from drod.data.names import ROLES, folder_path, known_spellings
from drod.settings.data import DataSettings


class Place(NamedTuple):
    """What a path says of its images. The split and the site are empty if it names none."""

    label: str
    split: Literal["train", "test", ""]
    site: str


def by_listed_classes(tree: Folder, classes: Sequence[str]) -> dict[Folder, Place | None]:
    """Each folder's place, by the first of `classes` on its path. None if there is no such class."""
    places: dict[Folder, Place | None] = {}
    for folder in tree.walk():
        names = folder_path(folder.path, tree.path)
        spelled = known_spellings(names, classes)
        depth = next((depth for depth, name in enumerate(names) if spelled[name] in classes), None)
        places[folder] = None if depth is None else _place(names, depth, spelled[names[depth]])
    return places


def by_top_folders(tree: Folder, settings: DataSettings) -> dict[Folder, Place | None]:
    """Each folder's place in `CLASS/…` or `SPLIT/CLASS/…`. None if the folder is in no class.

    Folders of thumbnails are left out.
    """
    places: dict[Folder, Place | None] = dict.fromkeys(tree.walk())
    splits = [top for top in tree.subfolders if top.is_split()]
    has_test_split = any(ROLES[split.path.name.casefold()] != "train" for split in splits)
    classes = [top for top in tree.subfolders if top not in splits]
    classes += [folder for split in splits for folder in split.subfolders]
    for folder in classes:
        names = folder_path(folder.path, tree.path)
        if settings.layout == "folders" or _may_be_class(names[-1]):
            place = _place(names, len(names) - 1, names[-1])
            place = place if has_test_split else place._replace(split="")
            for inner in folder.walk():
                path = lineage(folder_path(inner.path, tree.path), place.label)
                places[inner] = place._replace(label=path[: settings.class_level or 1][-1])
    for folder in tree.walk():
        if folder is not tree and is_for_thumbnails(folder, may_be_class=folder in classes):
            for inside in folder.walk():
                places.pop(inside, None)
    return places


def _place(names: Sequence[str], depth: int, label: str) -> Place:
    """The place of a path whose class is at `depth`. The other `names` can give a split and a site."""
    roles = {ROLES.get(name.casefold()) for index, name in enumerate(names) if index != depth}
    sites = [name for name in names[:depth] if name.casefold() not in ROLES]
    site = sites[-1] if sites else ""
    if roles & {"test", "val"}:
        return Place(label, "test", site)
    return Place(label, "train" if "train" in roles else "", site)


def _may_be_class(name: str) -> bool:
    """Not `unsorted`, `images` or `2024-05`."""
    if name.isdecimal() or name.casefold() == "train":
        return True
    return not (is_unlabelled(name) or is_generic(name) or is_batch(name))
