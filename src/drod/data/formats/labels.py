"""One label for each row of a table, or the news that the table gives images several."""

import re
from contextlib import suppress
from pathlib import Path

from drod._utils.errors import DrodError
from drod.data.formats.columns import Columns, is_ticked, other_label_columns
from drod.data.formats.readings import DoubtError
from drod.data.formats.table import Table, column_values
from drod.data.formats.text import read_text
from drod.data.names import letters, one_spelling, tidy

_LIST = re.compile(r"""(?:\{\s*"choices"\s*:\s*)?\[(.*)\]\s*\}?""")
_SEPARATORS = (r"\s*[,;|/&+#]\s*", r"[\s,;|]+")
_NAME_LISTS = ("synsets.txt", "classes.txt", "labels.txt", "class_names.txt")


def read_labels(table: Table, columns: Columns, path: Path, is_chosen: bool) -> tuple[list[str], list[str]]:
    """The labels, empty where a row has none, and warnings. With `is_chosen`, the user named the column."""
    if columns.one_hot:
        # Roboflow has a column for the images without a label.
        names = {place: tidy(table.header[place]) for place in columns.one_hot}
        names = {place: name for place, name in names.items() if letters(name) != "unlabeled"}
        cells = [[name for place, name in names.items() if is_ticked(row.cells[place])] for row in table.rows]
        hint = "Tick one column in each row, or set data.label_column."
    else:
        values = column_values(table.rows, columns.places["label"], "label", path)
        distinct = set(values)
        parts = {value: _parts(value, distinct) for value in distinct}
        cells = [parts[value] for value in values]
        title = table.header[columns.places["label"]]
        hint = f"Keep one, or make each combination a class by setting data.label_column to {title}."

    warnings = []
    if several := [(row.line, own) for row, own in zip(table.rows, cells, strict=True) if len(own) > 1]:
        fault = (
            f"{path} looks multi-label: {len(several):,} rows have several labels, such as "
            f"{' and '.join(several[0][1])} in line {several[0][0]}."
        )
        if not is_chosen:
            raise DoubtError(
                f"{fault}\ndrod learns one class for each image, and no detection boxes. {hint}",
                other_label_columns(table, columns),
            )
        warnings.append(f"{fault} Each combination is a class of its own.")
        labels = [value if len(own) > 1 else "".join(own) for value, own in zip(values, cells, strict=True)]
    else:
        labels = ["".join(own) for own in cells]
        warnings += _combinations_warning(set(labels), path)
    if all(label.isdecimal() for label in labels if label):
        spelled = one_spelling(labels)
        names_of = {} if table.has_header else _listed_names(path, spelled)
        labels = [names_of.get(label, spelled[label]) for label in labels]
    return labels, warnings


def _parts(value: str, values: set[str]) -> list[str]:
    """The items of a list, or the words of a cell if each is also another row's whole label."""
    if listed := _LIST.fullmatch(value):
        return [
            tidy(a or b or c) for a, b, c in re.findall(r""""([^"]*)"|'([^']*)'|([^\s,][^,]*)""", listed[1])
        ]
    for separator in _SEPARATORS:
        if len(parts := set(re.split(separator, value))) > 1 and "" not in parts and parts <= values:
            return sorted(parts)
    return [value] if value else []


def _combinations_warning(labels: set[str], path: Path) -> list[str]:
    """Tags that never stand alone still show, in many labels that are another label plus one word."""
    sets = {frozenset(re.split(_SEPARATORS[1], label)): label for label in sorted(labels) if label}
    longer = [label for tags, label in sets.items() if any(tags - {tag} in sets for tag in tags)]
    if len(longer) < max(3, len(sets) / 3):
        return []
    return [
        f"{path} may be multi-label, with labels such as {longer[0]}. Each combination is a class of "
        "its own. data.label_column chooses another column."
    ]


def _listed_names(path: Path, numbers: dict[str, str]) -> dict[str, str]:
    """A list of paths and numbers often has the classes' names beside it, one on each line."""
    for file in (path.with_name(name) for name in _NAME_LISTS if name != path.name):
        with suppress(DrodError, IndexError):
            names = [tidy(line) for line in read_text(file).text.splitlines() if line.strip()]
            if len(set(names)) == len(names) and not any(re.search(r"^\d+\s|\s\d+$", name) for name in names):
                return {number: names[int(number)] for number in numbers if number}
    return {}
