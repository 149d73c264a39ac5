"""Labels in the names of files, as in `cat.0.jpg`, `Maine_Coon_12.jpg` or `3_417.jpg`."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from drod.data.catalog import Part, image_files
from drod.data.file_tree import Folder
from drod.data.names import ROLES, Role, from_file_name, one_spelling, role_in_any_spelling

_NO_LABEL = re.compile(
    r"im(age|g)?|dsc[fn]?|_?mg|pxl|p|dji|gopr|pict?|photo|picture|frame|scan|sample|file|screenshot|whatsapp|wa"
    rf"|at|copy|of|jpe?g|png|rf|{'|'.join(ROLES)}",
    re.I,
)


def label_in(path: Path) -> str:
    """The words of the name, without its numbers and the words that cameras write. It may be empty."""
    tokens = re.findall(r"[^\W_]+", from_file_name(path.stem))
    if len(tokens) == 2 and all(map(str.isdecimal, tokens)) and len(tokens[0]) < 4:
        return str(tokens[0])
    words = [token.rstrip("0123456789") for token in tokens]
    return "_".join(word for word in words if word.isalpha() and not _NO_LABEL.fullmatch(word))


def classes_in(labels: Sequence[str]) -> list[str]:
    """The different `labels` of files, if they look like classes: nearly all files have one that recurs."""
    counts = Counter(filter(None, labels))
    recurring = [count for count in counts.values() if count > 2]
    return sorted(counts) if len(recurring) > 1 and sum(recurring) >= 0.9 * len(labels) else []


def read(tree: Folder, is_chosen: bool) -> dict[Role, Part]:
    """The images whose names hold labels, or nothing if the names do not look like labels."""
    rows: dict[Role, list[tuple[Path, str]]] = {}
    for folder in tree.walk():
        role = role_in_any_spelling(str(folder.path.relative_to(tree.path))) or "train"
        rows.setdefault(role, []).extend((image, label_in(image)) for image in folder.images)
    labels = [label for _, label in rows["train"] or [row for own in rows.values() for row in own]]
    if not (classes_in(labels) or (is_chosen and any(labels))):
        return {}
    spelled = one_spelling([label for own in rows.values() for _, label in own])
    classes = {spelled[label] for label in labels if label}
    kept = {role: [row for row in own if spelled[row[1]] in classes] for role, own in rows.items()}
    return {
        role: image_files([file for file, _ in own], [spelled[label] for _, label in own])
        for role, own in kept.items()
    }
