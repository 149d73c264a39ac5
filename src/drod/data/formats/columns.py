"""Which columns of a table hold the images and the labels: by their headers, and else by their content."""

import re
from pathlib import Path
from typing import NamedTuple

from drod._utils.errors import DrodError, listing, suggestion
from drod.data.file_tree import IMAGE_NAME
from drod.data.formats.groups import is_id_column, is_subject_column
from drod.data.formats.paths import PathResolver
from drod.data.formats.readings import Change, DoubtError
from drod.data.formats.table import Table
from drod.data.names import ROLES, letters
from drod.settings.data import NO_GROUPS, DataSettings

# Each column's headers, of which the earliest that a table has is the one used.
_HEADERS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "labels", "class", "classname", "category"),
    "split": ("split", "subset"),
    "client": ("client", "clientid"),
    "task": ("task", "taskid"),
    "group": ("group", "groupid"),
}
_LIKE_A_PATH = re.compile(r"id|name|image|img|file|path|photo|pic|url|uri|fname")
_LIKE_A_LABEL = re.compile(
    r"(?!pred(icted|iction)?(label|class|categor|species)).*(label|class|categor(y|ies)|species)(s|es|id|idx|index|name)?"
    r"|choices?|targets?|tags?|breed|diagnosis|dx|y|gt|groundtruth"
)
_NEVER_A_LABEL = re.compile(
    r"k?fold|width|height|size|licen[cs]e|author|photographer|annotator|source|site|camera|location|set|usage"
    r"|caption|text|prompt|description|notes?|comments?|remarks?|id|index|(is)?(train|valid|test)"
    r"|.*(date|time|timestamp|edat|url|annotationid|patientid)|unnamed\d*|pred|predict.*"
)
_YES = {"1", "1.0", "1,0", "1.00", "1,00", "true", "x", "yes"}
_NO = {"", "0", "0.0", "0,0", "0.00", "0,00", "-1", "false", "no"}
_SAMPLE = 64
_MOST_GRADES = 10


class NotLabelsError(DrodError):
    """The table does not label images."""


class NoLabelColumnError(NotLabelsError):
    """The table names images, in the column `path_place`, but gives them no labels."""

    def __init__(self, fault: str, table: Table | None = None, path_place: int = 0) -> None:
        super().__init__(fault)
        self.table, self.path_place = table, path_place


class AmbiguousError(DoubtError):
    """Several columns could be meant."""


class Columns(NamedTuple):
    places: dict[str, int]
    """Of `path`, and of whichever the table has of `label`, `split`, `client`, `task` and `group`."""
    one_hot: list[int]
    """The columns that each stand for a class, if there is no `label`."""
    is_guess: bool = False
    """Whether the labels' column was taken only because no other could be it."""


def header_rank(cells: list[str], settings: DataSettings) -> int:
    """2 for a row with the usual titles of images and labels, 1 for one with likely titles, and else 0."""
    if {"path", "label"} <= _by_header(cells, settings).keys():
        return 2
    titles = [letters(cell) for cell in cells if not IMAGE_NAME.fullmatch(cell) and "/" not in cell]
    labels = [title for title in titles if _LIKE_A_LABEL.fullmatch(title)]
    paths = [
        title for title in titles if _LIKE_A_PATH.search(title) and title.isalpha() and title not in labels
    ]
    return int(bool(labels and paths))


def choose_columns(table: Table, path: Path, resolver: PathResolver, settings: DataSettings) -> Columns:
    places = _by_header(table.header, settings)
    for column, chosen in (("path", settings.path_column), ("label", settings.label_column)):
        if chosen and column not in places:
            hint = suggestion(chosen, filter(None, table.header))
            raise NotLabelsError(f"data.{column}_column is {chosen}, which {path} lacks. {hint}")
    used = {letters(table.header[place]) for place in places.values()}
    for place, title in enumerate(table.header):
        if place not in places.values() and letters(title) in used:
            raise DrodError(f"{path} has two columns called {title}. Rename or remove one.")
    if not settings.path_column:
        places["path"] = _path_column(table, places, path, resolver)
    if "label" in places:
        return Columns(places, [])

    others = {
        place: [row.cells[place] for row in table.rows]
        for place, title in enumerate(table.header)
        if title and place not in places.values()
    }
    others = {place: cells for place, cells in others.items() if any(cells) or table.has_header}
    for place, cells in list(others.items()):
        if "split" not in places and {cell.casefold() for cell in cells} <= ROLES.keys():
            places["split"] = place
            del others[place]
    title_of = {place: letters(table.header[place]) for place in others}
    named = [place for place in others if _LIKE_A_LABEL.fullmatch(title_of[place]) and any(others[place])]
    flags = [
        place
        for place, cells in others.items()
        if {cell.casefold() for cell in cells} <= _YES | _NO and not _NEVER_A_LABEL.fullmatch(title_of[place])
    ]
    ticked = [sum(is_ticked(row.cells[place]) for place in flags) for row in table.rows]
    is_one_hot = len(flags) > 1 and ticked.count(1) > len(ticked) / 2
    if is_one_hot and (not named or (set(named) <= set(flags) and max(ticked) == 1)):
        return Columns(places, flags)
    candidates = named or [
        place
        for place, cells in others.items()
        if _is_categorical(cells) and not _NEVER_A_LABEL.fullmatch(title_of[place])
    ]
    if not named and len(flags) > 1 and candidates and set(candidates) <= set(flags):
        return Columns(places, flags)  # which will be refused as multi-label
    candidates = _without_equivalents(candidates, others)
    if not named:  # ids of patients and boxes around objects recur too, but are the last to be labels
        facts = {
            *_box_columns(others),
            *(place for place in candidates if _is_group(table.header[place], settings)),
        }
        candidates = [place for place in candidates if place not in facts] or candidates
    if len(candidates) == 1:
        return Columns(places | {"label": candidates[0]}, [], is_guess=not named)
    titles = listing(table.header[place] for place in candidates or others)
    hint = f"Set data.label_column to one of: {titles}." if titles else "Add one."
    if candidates:
        raise AmbiguousError(
            f"Several columns of {path} could hold the labels. {hint}", _each("label", table, candidates)
        )
    raise NoLabelColumnError(f"{path} seems to have no column of labels. {hint}", table, places["path"])


def other_label_columns(table: Table, columns: Columns) -> list[Change]:
    """The changes that would take the labels from one column alone."""
    places = [
        place
        for place, title in enumerate(table.header)
        if title
        and (place == columns.places.get("label") or place not in columns.places.values())
        and _is_categorical([row.cells[place] for row in table.rows])
        and not _NEVER_A_LABEL.fullmatch(letters(title))
    ]
    return _each("label", table, [place for place in places if place not in columns.one_hot] or places)


def id_columns(table: Table, path_place: int, settings: DataSettings) -> list[int]:
    return [
        place
        for place, title in enumerate(table.header)
        if place != path_place and is_id_column(title, settings)
    ]


def _each(column: str, table: Table, places: list[int]) -> list[Change]:
    return [{f"{column}_column": table.header[place]} for place in places]


def _is_group(title: str, settings: DataSettings) -> bool:
    return is_id_column(title, settings) if settings.group_column else is_subject_column(title)


def _box_columns(cells: dict[int, list[str]]) -> list[int]:
    """The last four columns, if they are whole numbers that follow a column of words."""
    are_numbers = [all(map(str.isdecimal, own)) for own in list(cells.values())[-5:]]
    return list(cells)[-4:] if are_numbers == [False, True, True, True, True] else []


def is_ticked(cell: str) -> bool:
    return cell.casefold() in _YES


def _by_header(header: list[str], settings: DataSettings) -> dict[str, int]:
    chosen = {"path": settings.path_column, "label": settings.label_column}
    headers = _HEADERS | {column: (letters(title),) for column, title in chosen.items() if title}
    if settings.group_column == NO_GROUPS:
        del headers["group"]
    place_of = {letters(title): place for place, title in enumerate(header)}
    found = {
        column: [place_of[name] for name in names if name in place_of] for column, names in headers.items()
    }
    return {column: places[0] for column, places in found.items() if places}


def _path_column(table: Table, places: dict[str, int], path: Path, resolver: PathResolver) -> int:
    """The column whose cells name the most different images."""
    sample = table.rows[:: len(table.rows) // _SAMPLE + 1]

    def files(place: int) -> list[tuple[Path, ...]]:
        return [tuple(resolver.find(row.cells[place])) for row in sample]

    def count(found: list[tuple[Path, ...]]) -> int:
        return len(set(filter(None, found)))

    if "path" in places and 2 * sum(map(bool, files(places["path"]))) >= len(sample):
        return places["path"]
    has_suffix = [
        any(IMAGE_NAME.fullmatch(row.cells[place]) for row in sample) for place in range(len(table.header))
    ]
    found = {
        place: files(place)
        for place, title in enumerate(table.header)
        # Under any other header, bare numbers are a counter that matches numbered images by chance.
        if (place not in places.values() or place == places.get("path"))
        and (
            _LIKE_A_PATH.search(letters(title))
            or not table.has_header
            or not all(row.cells[place].isdecimal() for row in sample)
        )
    }
    if not (most := max(map(count, found.values()), default=0)):
        if "path" in places:
            return places["path"]
        raise NotLabelsError(
            f"No column of {path} names images in its folder. Put it beside the images. "
            "If a column holds their numbers, name it with data.path_column."
        )
    best = [place for place in found if count(found[place]) > most / 2]
    best = [place for place in best if has_suffix[place]] or best
    best = list({tuple(found[place]): place for place in reversed(best)}.values())
    if len(best) > 1:
        titles = listing(table.header[place] for place in sorted(best))
        raise AmbiguousError(
            f"Several columns of {path} name images. Set data.path_column to one of: {titles}.",
            _each("path", table, sorted(best)),
        )
    return best[0]


def _is_categorical(cells: list[str]) -> bool:
    values = set(cells) - {""}
    has_fractions = any(re.fullmatch(r"-?[0-9]*[.,][0-9]*[1-9][0-9]*", value) for value in values)
    # Fractions are measurements, unless they are a few grades.
    most = min(_MOST_GRADES, len(cells) / 4) if has_fractions else max(2, 0.8 * len(cells))
    return 0 < len(values) <= most


def _without_equivalents(candidates: list[int], cells: dict[int, list[str]]) -> list[int]:
    """Of columns that divide the rows alike, such as a class's number and its name, keep the name."""
    candidates = [place for place in candidates if len(set(cells[place])) > 1] or candidates
    kept: dict[tuple[int, ...], int] = {}
    for place in sorted(candidates, key=lambda place: all(map(str.isdecimal, cells[place]))):
        numbers: dict[str, int] = {}
        kept.setdefault(tuple(numbers.setdefault(cell, len(numbers)) for cell in cells[place]), place)
    return sorted(kept.values())
