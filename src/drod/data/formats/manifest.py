"""A CSV or TSV table with a row for each image: path and label, and perhaps split, client, task and group."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from drod._utils.errors import DrodError, listing
from drod.data.catalog import Catalog, Part, image_files, make_catalog, require_few_enough
from drod.data.formats.paths import PathResolver
from drod.data.formats.table import MAX_ROWS_ABOVE_HEADER, Table, column_values, find_table
from drod.data.formats.text import read_text
from drod.data.names import ROLES, Role, in_natural_order, letters
from drod.data.tasks import have_plain_order, task_order

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")

_Headers = dict[str, tuple[str, ...]]

# Each column's headers, of which the earliest that a table has is the one used.
_HEADERS: _Headers = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "labels", "class", "classname", "category"),
    "split": ("split", "subset"),
    "client": ("client", "clientid"),
    "task": ("task", "taskid"),
    "group": ("group", "groupid"),
}
_LIKE_A_GAP = {"-", "?", "n/a", "na", "nan", "null"}


class _Entry(NamedTuple):
    line: int
    path: str
    label: str
    split: str = ""
    client: str = ""
    task: str = ""
    group: str = ""


def read(path: Path, label_column: str) -> Catalog:
    text, is_unicode = read_text(path)
    headers = _headers(label_column)
    table = _table(text, path, headers)
    if table is None:
        raise DrodError(
            f"{path} has no header with the columns path and {label_column or 'label'} in its first "
            f"{MAX_ROWS_ABOVE_HEADER} rows. Add one, or name the column of labels with data.label_column."
        )
    entries, notes = _entries(table, headers, path)
    if not is_unicode and (accented := _accented_names(entries)):
        notes.append(
            f"{path} is not Unicode, and is read as Windows-1252. "
            f"If these names look wrong, save it as CSV UTF-8: {listing(accented)}."
        )
    by_role = _by_role(entries, path)
    for role in [role for role, own in by_role.items() if role != "train" and not any(e.label for e in own)]:
        notes.append(f"The {role} split has no labels, so its {len(by_role.pop(role)):,} rows are left out.")
    resolver = PathResolver(path.parent)
    parts = {role: _part(own, role, path, resolver, is_unicode) for role, own in by_role.items()}
    _require_consistent(by_role, parts, path)
    tasks = task_order(parts["train"].tasks or ()) if "train" in parts else ()
    if tasks:
        _require_known_tasks([entry for own in by_role.values() for entry in own], set(tasks), path)
        notes.append(
            f"The tasks arrive in this order: {listing(tasks)}."
            if have_plain_order(tasks)
            else f"The tasks arrive in the order of their first rows: {listing(tasks)}. "
            "To have them sorted, number them or write dates as 2025-03-31."
        )
    return make_catalog(path, parts, tasks=tasks, notes=notes)


def is_manifest(path: Path, label_column: str) -> bool:
    if path.suffix.casefold() not in (".csv", ".tsv") or not path.is_file():
        return False
    try:
        return _table(read_text(path).text, path, _headers(label_column)) is not None
    except DrodError:
        return False


def _headers(label_column: str) -> _Headers:
    return _HEADERS | ({"label": (letters(label_column),)} if label_column else {})


def _table(text: str, path: Path, headers: _Headers) -> Table | None:
    return find_table(text, path, lambda cells: {"path", "label"} <= _places(cells, headers).keys())


def _places(header: list[str], headers: _Headers) -> dict[str, int]:
    place_of = {letters(title): place for place, title in enumerate(header)}
    found = {
        column: [place_of[name] for name in names if name in place_of] for column, names in headers.items()
    }
    return {column: places[0] for column, places in found.items() if places}


def _entries(table: Table, headers: _Headers, path: Path) -> tuple[list[_Entry], list[str]]:
    places = _places(table.header, headers)
    used = {letters(table.header[place]) for place in places.values()}
    ignored = [title for place, title in enumerate(table.header) if title and place not in places.values()]
    if repeated := [title for title in ignored if letters(title) in used]:
        raise DrodError(f"{path} has two columns called {repeated[0]}. Rename or remove one.")
    rows = []
    for row in table.rows:
        rows.append(row)
        require_few_enough(path, len(rows))
    columns = {column: column_values(rows, place, column, path) for column, place in places.items()}
    blank = [""] * len(rows)
    fields = [columns.get(column, blank) for column in _Entry._fields[1:]]
    entries = [_Entry(row.line, *values) for row, *values in zip(rows, *fields, strict=True)]

    ignored += [column for column, values in columns.items() if not any(values)]
    notes = [f"These columns of {path.name} are not used: {listing(ignored)}."] if ignored else []
    for column, values in columns.items():
        if gaps := sorted(value for value in set(values) if value.casefold() in _LIKE_A_GAP):
            notes.append(
                f"In {path.name}, {listing(gaps)} counts as a {column} like any other, not as a gap."
            )
    return entries, notes


def _accented_names(entries: list[_Entry]) -> tuple[str, ...]:
    names = {name for entry in entries for name in (entry.label, entry.client, entry.task)}
    return in_natural_order(name for name in names if not name.isascii())


def _by_role(entries: list[_Entry], path: Path) -> dict[Role, list[_Entry]]:
    if not any(entry.split for entry in entries):
        return {"train": entries}
    by_role: dict[Role, list[_Entry]] = {}
    for entry in entries:
        if (role := ROLES.get(entry.split.casefold())) is None:
            fault = f"the split {entry.split}" if entry.split else "no split"
            raise DrodError(f"Line {entry.line} of {path} has {fault}. Write train, test or val.")
        by_role.setdefault(role, []).append(entry)
    return by_role


def _part(entries: list[_Entry], role: Role, path: Path, resolver: PathResolver, is_unicode: bool) -> Part:
    def column(name: str, *, complete: bool) -> list[str] | None:
        values = [getattr(entry, name) for entry in entries]
        if not any(values) and name not in ("path", "label"):
            return None
        if complete and "" in values:
            line = entries[values.index("")].line
            raise DrodError(f"Line {line} of {path} has no {name}. Fill it in, or remove the row.")
        return values

    files = [resolver.find(written) for written in column("path", complete=True) or ()]
    if missing := [entry for entry, file in zip(entries, files, strict=True) if file is None]:
        named = listing(f"{entry.path} (line {entry.line})" for entry in missing)
        hint = "A path starts from the manifest's own folder, unless it is absolute."
        if not (is_unicode or all(entry.path.isascii() for entry in missing)):
            hint += " If these names look wrong, save the manifest as CSV UTF-8."
        raise DrodError(f"{path} lists files that do not exist: {named}.\n{hint}")
    return replace(
        image_files([file for file in files if file], column("label", complete=True) or ()),
        clients=column("client", complete=role == "train"),
        tasks=column("task", complete=role == "train"),
        groups=column("group", complete=False),
    )


def _require_consistent(by_role: dict[Role, list[_Entry]], parts: dict[Role, Part], path: Path) -> None:
    """A file has one label, and neither a file nor a group is both trained on and scored."""
    labelled: dict[Path, _Entry] = {}
    sides: dict[Path | str, tuple[bool, int]] = {}
    for role, entries in by_role.items():
        if role == "val" and "test" in by_role:  # it goes unused
            continue
        for entry, file in zip(entries, parts[role].files, strict=True):
            if (first := labelled.setdefault(file, entry)).label != entry.label:
                raise DrodError(
                    f"Lines {first.line} and {entry.line} of {path} label {entry.path} as both "
                    f"{first.label} and {entry.label}. Keep one label for each image."
                )
            for unit in (file, entry.group) if entry.group else (file,):
                trained_on, line = sides.setdefault(unit, (role == "train", entry.line))
                if trained_on != (role == "train"):
                    name = entry.path if unit is file else f"the group {unit}"
                    raise DrodError(
                        f"Lines {line} and {entry.line} of {path} put {name} in both training and testing. "
                        "Keep it on one side, or remove the split column."
                    )


def _require_known_tasks(entries: list[_Entry], tasks: set[str], path: Path) -> None:
    for entry in entries:
        if entry.task and entry.task not in tasks:
            raise DrodError(
                f"Line {entry.line} of {path} names the task {entry.task}, which has no training images. "
                "Check its spelling, or leave the cell empty."
            )
