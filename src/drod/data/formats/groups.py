"""Finds the images that belong together, such as one patient's, so that a hold-out keeps them on one side."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from drod._utils.errors import DrodError, listing
from drod.data.catalog import Catalog, Part, shown
from drod.data.formats.folder_names import PEOPLE, SUBJECTS, subject_in
from drod.data.formats.levels import Lineage, lineages
from drod.data.names import folded, in_natural_order, letters, words
from drod.settings.data import NO_GROUPS, DataSettings

FEWEST_FOLDERS = 3
"""With fewer inner folders in a class, holding out one would take too much of it."""

_FEWEST_UNDER_ANY_ID = 5
_MOST_IN_ONE_GROUP = 2 / 3
_PERSON = rf"{PEOPLE}|pat|pid|subj|individual"
_SUBJECT_COLUMN = re.compile(
    rf"({SUBJECTS}|{_PERSON}|study|exam|visit|seq(uence)?|recording)"
    r"(id|uid|instanceuid|no|nb?r|num(ber)?|code|name)?"
)
# These recur too, but say nothing of what an image shows, or say what its class is.
_OTHER_ID = re.compile(
    r"label|class|categor|species|taxon|genus|family|breed|type|annotat|rater|worker|review|licen|project"
    r"|dataset|source|fold|split|client|task"
)
_GAPS = {"", "-", "?", "-1", "na", "n/a", "nan", "null", "none", "unknown"}
_FLAGS = {"0", "1", "no", "yes", "false", "true"}


class _Grouping(NamedTuple):
    title: str
    """Where the groups come from, as messages say it."""
    names: list[str]
    """Each image's group, or "". The test images follow the training images."""
    is_of_subjects: bool
    """Whether its name says that it tells patients, videos or the like apart."""
    is_of_people: bool = False

    def rank(self) -> tuple[bool, bool, int]:
        """The lowest is used. Of a video and its clips, the coarser keeps both together."""
        units = len(set(self.names) - {""}) + self.names.count("")
        return not self.is_of_people, not self.is_of_subjects, units


def is_id_column(title: str, settings: DataSettings) -> bool:
    """Whether a table's column may say which images belong together."""
    if settings.group_column:
        return letters(title) == letters(settings.group_column)
    ends_in_id = words(re.sub(r"(?<=[a-z])(?=I[Dd]$)", " ", title))[-1:] in (["id"], ["uid"])
    return is_subject_column(title) or (ends_in_id and not _OTHER_ID.search(letters(title)))


def is_subject_column(title: str) -> bool:
    return bool(_SUBJECT_COLUMN.fullmatch(letters(title)))


def with_groups(catalog: Catalog, settings: DataSettings) -> Catalog:
    """`catalog` with the groups of `data.group_column`, or else with those that its ids or folders give."""
    train, chosen = catalog.train, settings.group_column
    if chosen == NO_GROUPS:
        return _with_names(catalog, None)
    if not train or (not chosen and (train.groups or settings.reader == 1)):
        return catalog
    candidates = list(_by_columns(catalog, chosen))
    if chosen and candidates:
        return _grouped(catalog, candidates[0], settings)
    if chosen and catalog.has_columns:
        raise DrodError(
            f"data.group_column is {chosen}, which {settings.source} lacks. Name a column of ids."
        )
    if train.has_a_file_each:
        ids = _subjects_in([file for part in catalog.parts() for file in part.files], catalog.root)
        are_people = bool(re.match(PEOPLE, max(ids, default="")))
        candidates.append(_Grouping("the ids in the paths", ids, True, are_people))
    candidates = sorted((found for found in candidates if _says_more(found, catalog)), key=_Grouping.rank)
    if usable := [found for found in candidates if _can_be_held_out(found, train)]:
        return _grouped(catalog, usable[0], settings)
    if candidates and candidates[0].is_of_subjects and not catalog.test:
        warning = (
            f"By {candidates[0].title}, most classes have only one patient or recording, so its images are "
            "both trained on and held out. The score may not hold for others."
        )
        return replace(catalog, warnings=(*catalog.warnings, warning))
    return _by_inner_folders(catalog, train, settings) if train.has_a_file_each else catalog


def _subjects_in(files: Sequence[Path], root: Path) -> list[str]:
    """Each file's id, such as `patient 12`, if most paths have one and the ids recur. Else blanks."""
    names = [subject_in(shown(file, root)) for file in files]
    named = list(filter(None, names))
    return names if 2 * len(named) > len(names) and len(set(named)) < len(named) else [""] * len(names)


def groups_by_paths(files: Sequence[Path], labels: Sequence[str]) -> list[str]:
    """Each file's group, or a blank, for paths that start inside a folder of class folders."""
    subjects = _subjects_in(files, Path())
    # A lone id, such as the owner's, would put all the photos on one side.
    return subjects if len(set(subjects) - {""}) > 1 else _folder_groups(lineages(files, labels, Path()))


def _folder_groups(paths: Sequence[Lineage]) -> list[str]:
    """Each image's inner folder, at the first level at which its class has enough of them. Else a blank.

    The class is no part of the name, so that a patient's folders in two classes stay together.
    """
    by_class: dict[str, Counter[Lineage]] = defaultdict(Counter)
    for path, count in Counter(paths).items():
        by_class[path[0]][path] = count
    group_of: dict[Lineage, str] = {}
    for counts in by_class.values():
        for level in range(2, max(map(len, counts)) + 1):
            sizes = Counter[Lineage]()
            for path, count in counts.items():
                sizes[path[1:level]] += count
            del sizes[()]
            if len(sizes) >= FEWEST_FOLDERS and max(sizes.values()) <= _MOST_IN_ONE_GROUP * counts.total():
                group_of |= {path: "/".join(path[1:level]) for path in counts}
                break
    return [group_of.get(path, "") for path in paths]


def _by_columns(catalog: Catalog, chosen: str) -> Iterator[_Grouping]:
    def columns(part: Part) -> Mapping[str, Sequence[str]]:
        own = {"client": part.clients, "task": part.tasks, "group": part.groups}
        return {**part.ids, **{title: cells for title, cells in own.items() if cells and title == chosen}}

    assert catalog.train is not None
    for title in columns(catalog.train):
        cells = [
            cell for part in catalog.parts() for cell in columns(part).get(title, [""] * len(part.labels))
        ]
        # A spreadsheet may have saved one id in several ways.
        names = ["" if cell.casefold() in _GAPS else folded(cell.removesuffix(".0")) for cell in cells]
        is_of_subjects = is_subject_column(title)
        is_of_people = is_of_subjects and bool(re.match(_PERSON, letters(title)))
        yield _Grouping(f"the column {title}", names, is_of_subjects, is_of_people)


def _says_more(found: _Grouping, catalog: Catalog) -> bool:
    """Whether the ids recur, and are not just flags, or the classes or the clients under other names."""
    named = list(filter(None, found.names))
    if set(named) <= _FLAGS:
        return False
    assert catalog.train is not None

    def repeats(column: Sequence[str]) -> bool:
        pairs = set(zip(found.names, column, strict=False))
        return 0 < len(pairs) == len({name for name, _ in pairs}) == len(set(column))

    is_class = repeats(catalog.train.labels) and not re.search("patient|video", found.title, re.I)
    return len(set(named)) < len(named) and not is_class and not repeats(catalog.train.clients or ())


def _can_be_held_out(found: _Grouping, train: Part) -> bool:
    """Whether the classes of most images have several groups. An image without one is its own."""
    units = {
        (label, name or row) for row, (label, name) in enumerate(zip(train.labels, found.names, strict=False))
    }
    counts = Counter(label for label, _ in units)
    sizes = Counter(filter(None, found.names))
    is_enough = found.is_of_subjects or (
        len(sizes) >= _FEWEST_UNDER_ANY_ID and max(sizes.values()) <= _MOST_IN_ONE_GROUP * len(found.names)
    )
    return is_enough and 2 * sum(counts[label] > 1 for label in train.labels) > len(train.labels)


def _by_inner_folders(catalog: Catalog, train: Part, settings: DataSettings) -> Catalog:
    paths = lineages(train.files, train.labels, catalog.root)
    if not (inner := in_natural_order(path[1] for path in set(paths) if len(path) > 1)):
        return catalog
    note = f"The inner folders, such as {listing(inner[:3])}, are read as parts of their classes."
    if not catalog.has_columns:
        note += " If they are the classes, data.class_level names their level."
    names = _folder_groups(paths)
    if not catalog.test and (
        few := {path[0] for path, name in zip(paths, names, strict=True) if len(path) > 1 and not name}
    ):
        note += f" These classes have too few to hold one out whole: {listing(in_natural_order(few))}."
    catalog = replace(catalog, notes=(*catalog.notes, note))
    # Folders are often numbered anew in each split, so their names show no leak between the two.
    names += [""] * len(catalog.test.labels if catalog.test else ())
    return (
        _grouped(catalog, _Grouping("the inner folders", names, False), settings) if any(names) else catalog
    )


def _grouped(catalog: Catalog, found: _Grouping, settings: DataSettings) -> Catalog:
    assert catalog.train is not None
    first = len(catalog.train.labels)
    trained = set(found.names[:first]) - {""}
    if leaked := [name for name in found.names[first:] if name in trained]:
        warning = (
            f"By {found.title}, {len(leaked):,} of the {len(found.names) - first:,} test images are of a "
            f"group that training has too: {listing(in_natural_order(leaked))}. The source made this split, "
            "so it stands, and it flatters the score."
        )
        catalog = replace(catalog, warnings=(*catalog.warnings, warning))
    if catalog.test and not settings.validation:  # nothing is held out, and groups count in the fingerprint
        return catalog
    note = (
        f"By {found.title}, the images form {len(trained):,} groups, and each is held out whole or not at "
        f"all. data.group_column names another column, or {NO_GROUPS}."
    )
    return _with_names(replace(catalog, notes=(*catalog.notes, note)), found.names[:first])


def _with_names(catalog: Catalog, names: list[str] | None) -> Catalog:
    """`names` are the training images' groups."""
    train, test = catalog.train, catalog.test
    return replace(
        catalog, train=train and replace(train, groups=names), test=test and replace(test, groups=None)
    )
