"""Folders above the classes: where the same names recur under several folders, those folders are sites."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from drod.data.catalog import Part, image_files
from drod.data.file_tree import Folder
from drod.data.formats.folder_names import is_batch, is_container, is_generic, is_unlabelled, is_variant
from drod.data.names import ROLES, Role, folded, from_file_name, one_spelling

_MOST_LEVELS = 3


class _Leaf(NamedTuple):
    images: list[Path]
    names: tuple[str, ...]
    """The folders down to the images, without those of splits and wrappers."""
    role: Role


def site_parts(splits: Mapping[Role, Folder], is_chosen: bool) -> dict[Role, Part]:
    """The images of `SITE/CLASS` with their sites as clients, or nothing if that is not the layout."""
    leaves = [leaf for role, folder in splits.items() for leaf in _leaves(folder, (), role)]
    depths = range(1, _MOST_LEVELS + 1)
    depth = next((depth for depth in depths if _classes_recur(leaves, depth, is_chosen)), int(is_chosen))
    if not depth:
        return {}
    spelled = one_spelling([leaf.names[depth] for leaf in leaves if len(leaf.names) > depth])
    rows: dict[Role, list[tuple[Path, str, str]]] = {}
    for images, names, role in leaves:
        if len(names) > depth and not is_unlabelled(names[depth]):
            label, site = spelled[names[depth]], "/".join(names[:depth])
        elif role != "train" and names and names[-1] in spelled:  # one test split for all the sites
            label, site = spelled[names[-1]], ""
        else:
            continue
        rows.setdefault(role, []).extend((image, label, site) for image in images)
    columns = {role: list(zip(*own, strict=True)) for role, own in rows.items()}
    return {
        role: replace(image_files(files, labels), clients=sites)
        for role, (files, labels, sites) in columns.items()
    }


def _leaves(folder: Folder, names: tuple[str, ...], role: Role) -> Iterator[_Leaf]:
    if folder.images:
        yield _Leaf(folder.images, names, role)
    children = folder.with_images()
    are_splits = all(child.path.name.casefold() in ROLES for child in children)
    for child in children:
        name = from_file_name(child.path.name)
        if are_splits:
            yield from _leaves(child, names, ROLES[name.casefold()])
        else:
            is_wrapper = len(children) == 1 and names and (is_container(name) or name == names[-1])
            yield from _leaves(child, names if is_wrapper else (*names, name), role)


def _classes_recur(leaves: list[_Leaf], depth: int, is_chosen: bool) -> bool:
    deep = [leaf for leaf in leaves if len(leaf.names) > depth]
    sites_of = Counter(name for _, name in {(leaf.names[:depth], folded(leaf.names[depth])) for leaf in deep})
    recurring = sum(count for count in sites_of.values() if count > 1)
    if len(sites_of) < 2 or 2 * recurring < sites_of.total():
        return False
    # Where many images lie right in the outer folders, in any split, those are the classes.
    outer = {leaf.names[0] for leaf in deep}
    shallow = [leaf for leaf in leaves if 0 < len(leaf.names) <= depth and leaf.names[0] in outer]
    weight = sum(len(leaf.images) * (4 if leaf.role == "train" else 20) for leaf in shallow)
    is_mixed = weight > sum(len(leaf.images) for leaf in deep)
    may_be_classes = not all(map(is_batch, outer))
    subdivisions = sum(
        is_batch(name) or is_generic(name) or (may_be_classes and is_variant(name)) for name in sites_of
    )
    return is_chosen or not (is_mixed or 2 * subdivisions > len(sites_of))
