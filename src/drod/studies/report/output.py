"""Writes a report's files. Only unedited files of an earlier report are overwritten."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from drod._utils.errors import DrodError, listing
from drod._utils.files import cannot_write, replacing, write_text
from drod.results.document import REPORT_FORMAT, Chart, Document, Table
from drod.results.figures import render
from drod.results.formats.csv import to_csv
from drod.results.formats.html import to_html
from drod.results.formats.latex import table_to_latex, to_latex
from drod.results.formats.markdown import to_markdown

PAGE_FILE = "report.html"
INDEX_FILE = ".drod-report.json"
"""Stores a hash of each written file, so that the user's edits are detected."""


def write_files(folder: Path, document: Document, raw: Table) -> None:
    files = {
        PAGE_FILE: to_html(document).encode(),
        "report.md": to_markdown(document).encode(),
        "report.tex": to_latex(document).encode(),
        f"{raw.name}.csv": to_csv(raw),
    }
    for part in document.parts:
        if isinstance(part, Table):
            files |= {f"{part.name}.csv": to_csv(part), f"{part.name}.tex": table_to_latex(part).encode()}
        elif isinstance(part, Chart):
            files[f"{part.name}.pdf"], files[f"{part.name}.png"] = render(part, "pdf", "png")
    try:
        _replace_report(folder, files)
    except OSError as error:
        raise cannot_write(folder, error) from error


def _replace_report(folder: Path, files: Mapping[str, bytes]) -> None:
    fresh = {(name, _hash(content)) for name, content in files.items()}
    written = _read_index(folder)
    names = {name for name, _ in fresh | written}
    present = {
        (path.name, _hash(path.read_bytes()) if path.is_file() else "")
        for path in (folder.iterdir() if folder.exists() else ())
        if path.name in names
    }
    if foreign := sorted(name for name, _ in present - written - fresh if name in files):
        raise DrodError(
            f"In {folder}, these were edited or are not from drod report: {listing(foreign)}.\n"
            "Move them away, or choose another folder with --out."
        )
    _write_index(folder, fresh | (present & written))  # after an interruption, both sets are recognised
    for name, content in files.items():
        with replacing(folder / name) as partial:
            partial.write_bytes(content)
    for name, _ in present & written:
        if name not in files:  # a table or figure that these runs no longer give
            (folder / name).unlink()
    _write_index(folder, fresh)


def _read_index(folder: Path) -> set[tuple[str, str]]:
    try:
        return {(name, digest) for name, digest in json.loads((folder / INDEX_FILE).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def _write_index(folder: Path, files: Iterable[tuple[str, str]]) -> None:
    write_text(folder / INDEX_FILE, json.dumps({"format": REPORT_FORMAT, "files": sorted(files)}))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
