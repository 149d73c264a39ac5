"""The folders inside class folders, which are either finer classes or groups of related images."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from drod._utils.errors import listing
from drod.data.catalog import Part
from drod.data.formats.folder_names import is_container, may_be_finer_class
from drod.data.formats.readings import Change, DoubtError
from drod.data.names import ROLES, folded, folder_path, in_natural_order

Lineage = tuple[str, ...]
"""A class folder's name, and those of the folders from there down to an image."""


def lineage(names: Sequence[str], label: str) -> Lineage:
    """Of a path's folder `names`, from the class `label` on. Wrappers and splits do not count."""
    depth = next((depth for depth, name in enumerate(names) if folded(name) == folded(label)), len(names))
    inner = [name for name in names[depth + 1 :] if not (is_container(name) or name.casefold() in ROLES)]
    return label, *(name for name in inner if name != label or name.isdecimal())


def lineages(files: Sequence[Path], labels: Sequence[str], root: Path) -> list[Lineage]:
    rows = [(file.parent, label) for file, label in zip(files, labels, strict=True)]
    found = {(folder, label): lineage(folder_path(folder, root), label) for folder, label in set(rows)}
    return [found[row] for row in rows]


def classes_at(level: int, splits: Collection[Collection[Lineage]]) -> dict[Lineage, str]:
    """Each path's class: its folder at `level`, or its last. Namesakes in a split go by their paths."""
    counts = (Counter(head[-1] for head in {path[:level] for path in paths}) for paths in splits)
    namesakes = {name for own in counts for name, count in own.items() if count > 1}
    heads = {path: path[:level] for paths in splits for path in set(paths)}
    return {path: "/".join(head) if head[-1] in namesakes else head[-1] for path, head in heads.items()}


def doubt_of_level(part: Part, root: Path) -> DoubtError | None:
    """If most images are in inner folders that could as well be the classes."""
    paths = lineages(part.files, part.labels, root)
    finer = {path for path in set(paths) if any(map(may_be_finer_class, path[1:2]))}
    pairs = {path[:2] for path in finer}
    names = in_natural_order(inner for _, inner in pairs)
    do_recur = len(names) < len(pairs)
    do_divide = len({path[:2] for path in paths}) > len({path[0] for path in paths})
    if 2 * sum(path in finer for path in paths) <= len(paths) or not (do_recur or do_divide):
        return None
    levels: list[Change] = [{"class_level": level + 1} for level in range(max(map(len, finer)))]
    return DoubtError(
        f"The classes of {root} could be its outer folders, or inner folders such as {listing(names)}.",
        [*levels, {"layout": "sites"}] if do_recur else levels,
    )
