"""Tables with a row for each image: its file and label, and perhaps its split, client, task and group."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from drod._utils.errors import DrodError, listing
from drod.data.catalog import (
    Catalog,
    Part,
    image_files,
    make_catalog,
    require_few_enough,
    require_few_skipped,
    shown,
)
from drod.data.formats.columns import NotLabelsError, choose_columns, header_rank, id_columns
from drod.data.formats.labels import read_labels
from drod.data.formats.paths import ImageIndex, PathResolver
from drod.data.formats.table import MAX_ROWS_ABOVE_HEADER, Table, column_values, find_table
from drod.data.names import ROLES, Role, in_natural_order, role_in_any_spelling, tidy
from drod.data.tasks import have_plain_order, task_order
from drod.settings.data import DataSettings

_LIKE_A_GAP = {"-", "?", "n/a", "na", "nan", "null"}
_SAMPLE = 2000


class Entry(NamedTuple):
    table: Path
    line: int
    file: Path
    label: str
    split: Role | None = None
    client: str = ""
    task: str = ""
    group: str = ""


Ids = dict[str, dict[Path, str]]
"""For each column that may say which images belong together, each file's cell."""


class Manifest(NamedTuple):
    """The rows that have a label and a file."""

    path: Path
    entries: list[Entry]
    columns: str
    """Which columns were read, for the user."""
    is_guess: bool
    notes: list[str]
    warnings: list[str]
    ids: Ids


def read(path: Path, settings: DataSettings) -> Catalog:
    manifest = read_manifest(path, ImageIndex.around(path), settings, role_in_any_spelling(path.stem))
    return with_ids(catalog_of(path, [manifest]), [manifest.ids])


def with_ids(catalog: Catalog, tables: Sequence[Ids]) -> Catalog:
    """Whichever source the labels have, any table can say which images belong together."""
    joined: Ids = {}
    for ids in tables:
        for title, cells in ids.items():
            joined.setdefault(title, {}).update(cells)

    def filled(part: Part | None) -> Part | None:
        return part and replace(
            part, ids={title: [cells.get(file, "") for file in part.files] for title, cells in joined.items()}
        )

    return replace(catalog, train=filled(catalog.train), test=filled(catalog.test))


def ids_without_labels(table: Table, path_place: int, resolver: PathResolver, settings: DataSettings) -> Ids:
    if not (places := id_columns(table, path_place, settings)):
        return {}
    found = ((row.line, resolver.find(row.cells[path_place])) for row in table.rows)
    return _ids(table, places, {line: files[0] for line, files in found if len(files) == 1})


def _ids(table: Table, places: Sequence[int], file_in_line: Mapping[int, Path]) -> Ids:
    rows = (
        [(file_in_line[row.line], row.cells) for row in table.rows if row.line in file_in_line]
        if places
        else []
    )
    return {table.header[place]: {file: tidy(cells[place]) for file, cells in rows} for place in places}


def read_manifest(path: Path, index: ImageIndex, settings: DataSettings, role: Role | None) -> Manifest:
    """`role` is the split that the table's name suggests, which tells apart images that share an id."""
    resolver = PathResolver(path.parent, index)
    table = find_table(path, partial(header_rank, settings=settings), lambda cell: bool(resolver.find(cell)))
    if table is None or not table.rows:
        raise NotLabelsError(
            f"{path} has no header with the columns path and {settings.label_column or 'label'}, and no row "
            f"that names an image in its folder and a label, in its first {MAX_ROWS_ABOVE_HEADER} rows."
        )
    require_few_enough(path, len(table.rows))
    columns = choose_columns(table, path, resolver, settings)
    sample = [row.cells[columns.places["path"]] for row in table.rows[:: len(table.rows) // _SAMPLE + 1]]
    if len(sample) < len(table.rows) and not any(map(resolver.find, sample)):  # seeking all would take long
        raise NotLabelsError(_skipped_rows(path, [*sample[:3], "and so on"], [], table.is_unicode))
    cells = {name: column_values(table.rows, place, name, path) for name, place in columns.places.items()}
    cells["label"], warnings = read_labels(table, columns, path, bool(settings.label_column))

    id_places = id_columns(table, columns.places["path"], settings)
    used = {*columns.places.values(), *columns.one_hot, *id_places}
    ignored = [title for place, title in enumerate(table.header) if title and place not in used]
    ignored += [name for name, values in cells.items() if not any(values)]
    notes = [f"These columns of {path.name} are not used: {listing(ignored)}."] if ignored else []
    for name, values in cells.items():
        if gaps := sorted(value for value in set(values) if value.casefold() in _LIKE_A_GAP):
            notes.append(f"In {path.name}, {listing(gaps)} counts as a {name} like any other, not as a gap.")
    names = {name for column in ("label", "client", "task") for name in cells.get(column, ())}
    if not table.is_unicode and (accented := in_natural_order(name for name in names if not name.isascii())):
        notes.append(
            f"{path} is not Unicode, and is read as Windows-1252. "
            f"If these names look wrong, save it as CSV UTF-8: {listing(accented)}."
        )

    lines, blank = [row.line for row in table.rows], [""] * len(table.rows)
    roles = _roles(cells.get("split", blank), lines, path)
    fields = (cells.get(name, blank) for name in ("client", "task", "group"))
    rows = list(zip(lines, cells["path"], cells["label"], roles, *fields, strict=True))
    if not any(cells["label"]):
        raise NotLabelsError(f"{path} has no labels. Fill them in, or set data.label_column.")
    for unlabelled in sorted(set(filter(None, roles)) - {"train"} - {row[3] for row in rows if row[2]}):
        notes.append(
            f"The {unlabelled} split has no labels, so its {roles.count(unlabelled):,} rows are left out."
        )
        rows = [row for row in rows if row[3] != unlabelled]

    entries, missing, without_label = [], [], []
    for line, written, label, split, *rest in rows:
        if not (written and label):
            without_label.append(f"Line {line} of {path} has no {'label' if written else 'path'}")
        elif len(files := resolver.find(written, split or role, label)) > 1:
            raise DrodError(
                f"Line {line} of {path} names {written}, which could be {listing(files)}. "
                "Write the folder too."
            )
        elif files:
            entries.append(Entry(path, line, files[0], label, split, *rest))
        else:
            missing.append(f"{written} (line {line})")
    if faults := _skipped_rows(path, missing, without_label, table.is_unicode):
        if not entries:
            raise NotLabelsError(faults)
        require_few_skipped(faults, len(rows) - len(entries), len(rows), settings.max_skipped)
        warnings.append(
            f"{len(rows) - len(entries):,} rows are left out, as data.max_skipped allows. {faults}"
        )

    title = {name: table.header[place] for name, place in columns.places.items()}
    labels = f"labels in column {title['label']}" if "label" in title else "a column for each class"
    ids = _ids(table, id_places, {entry.line: entry.file for entry in entries})
    return Manifest(
        path, entries, f"images in column {title['path']}, {labels}", columns.is_guess, notes, warnings, ids
    )


def _roles(splits: list[str], lines: list[int], path: Path) -> list[Role | None]:
    roles = [ROLES.get(split.casefold()) for split in splits]
    if any(splits) and None in roles:
        row = roles.index(None)
        fault = f"the split {splits[row]}" if splits[row] else "no split"
        raise DrodError(f"Line {lines[row]} of {path} has {fault}. Write train, test or val.")
    return roles


def _skipped_rows(path: Path, missing: list[str], without_label: list[str], is_unicode: bool) -> str:
    faults = []
    if without_label:
        more = f", and {len(without_label) - 1:,} more rows lack one" if len(without_label) > 1 else ""
        faults.append(f"{without_label[0]}{more}.")
    if missing:
        faults.append(f"{path} lists files that do not exist: {listing(missing)}.")
        faults.append("They are sought from the table's own folder, and by name in the folders below it.")
        if not (is_unicode or all(map(str.isascii, missing))):
            faults.append("If these names look wrong, save the manifest as CSV UTF-8.")
    return " ".join(faults)


def catalog_of(source: Path, manifests: Sequence[Manifest], more: dict[Role, Part] | None = None) -> Catalog:
    """One dataset of all the `manifests`' rows. `more` supplies the splits that they lack."""
    by_role: dict[Role, list[Entry]] = {}
    for entry in (entry for manifest in manifests for entry in manifest.entries):
        by_role.setdefault(entry.split or "train", []).append(entry)
    parts = (more or {}) | {role: _part(entries, role) for role, entries in by_role.items()}
    _require_consistent(by_role)
    notes = [note for manifest in manifests for note in manifest.notes]
    if tasks := task_order(parts["train"].tasks or ()) if "train" in parts else ():
        _require_known_tasks([entry for own in by_role.values() for entry in own], set(tasks))
        notes.append(
            f"The tasks arrive in this order: {listing(tasks)}."
            if have_plain_order(tasks)
            else f"The tasks arrive in the order of their first rows: {listing(tasks)}. "
            "To have them sorted, number them or write dates as 2025-03-31."
        )
    names = listing(dict.fromkeys(manifest.path.name for manifest in manifests))
    catalog = make_catalog(
        source,
        parts,
        tasks=tasks,
        notes=list(dict.fromkeys(notes)),
        warnings=[warning for manifest in manifests for warning in manifest.warnings],
        layout=f"the table {names}, with {manifests[0].columns}",
    )
    return replace(catalog, has_columns=True)


def _part(entries: list[Entry], role: Role) -> Part:
    def column(name: str, *, complete: bool) -> list[str] | None:
        values = [getattr(entry, name) for entry in entries]
        if not any(values):
            return None
        if complete and "" in values:
            entry = entries[values.index("")]
            raise DrodError(
                f"Line {entry.line} of {entry.table} has no {name}. Fill it in, or remove the row."
            )
        return values

    return replace(
        image_files([entry.file for entry in entries], [entry.label for entry in entries]),
        clients=column("client", complete=role == "train"),
        tasks=column("task", complete=role == "train"),
        groups=column("group", complete=False),
    )


def _require_consistent(by_role: dict[Role, list[Entry]]) -> None:
    """A file has one label, and neither a file nor a group is both trained on and scored."""
    labelled: dict[Path, Entry] = {}
    sides: dict[Path | str, tuple[bool, Entry]] = {}
    for role, entries in by_role.items():
        if role == "val" and "test" in by_role:  # it goes unused
            continue
        for entry in entries:
            if (first := labelled.setdefault(entry.file, entry)).label != entry.label:
                raise DrodError(
                    f"{_both(first, entry)} label {_written(entry)} as both {first.label} and {entry.label}. "
                    "Keep one label for each image: drod learns neither multi-label data nor detection boxes."
                )
            for unit in (entry.file, entry.group) if entry.group else (entry.file,):
                trained_on, first = sides.setdefault(unit, (role == "train", entry))
                if trained_on != (role == "train"):
                    name = _written(entry) if unit is entry.file else f"the group {unit}"
                    raise DrodError(
                        f"{_both(first, entry)} put {name} in both training and testing. "
                        "Keep it on one side, or remove the split column."
                    )


def _both(first: Entry, second: Entry) -> str:
    if first.table == second.table:
        return f"Lines {first.line} and {second.line} of {first.table}"
    return f"Line {first.line} of {first.table} and line {second.line} of {second.table}"


def _written(entry: Entry) -> str:
    return shown(entry.file, entry.table.parent)


def _require_known_tasks(entries: list[Entry], tasks: set[str]) -> None:
    for entry in entries:
        if entry.task and entry.task not in tasks:
            raise DrodError(
                f"Line {entry.line} of {entry.table} names the task {entry.task}, which has no training "
                "images. Check its spelling, or leave the cell empty."
            )
