"""The cells of an Excel workbook, as text."""

import warnings
import zipfile
from datetime import datetime
from pathlib import Path

from drod.data.formats.text import MAX_COLUMNS, UnreadableTableError, require_small


def read_sheets(path: Path) -> list[list[list[str]]]:
    """The rows of each visible sheet. A formula gives the value that the spreadsheet last stored."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            require_small(path, sum(member.file_size for member in archive.infolist()))
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of styles that it drops
            sheets = []
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # some writers state a wrong size
                    sheets.append([_cells(row, path) for row in sheet.iter_rows(values_only=True)])
            return sheets
    except UnreadableTableError:
        raise
    except Exception as error:  # openpyxl passes on the errors of its zip and XML readers
        raise UnreadableTableError(
            f"Cannot read {path} as a workbook: {error}. Save it as CSV UTF-8."
        ) from error


def _cells(row: tuple[object, ...], path: Path) -> list[str]:
    if any(row[MAX_COLUMNS:]):  # empty cells that only have a style do not count
        require_small(path, columns=len(row))
    return list(map(_text, row[:MAX_COLUMNS]))


def _text(value: object) -> str:
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool):  # as the spreadsheet shows it, and saves it in CSV
        return str(value).upper()
    return "" if value is None else str(value).strip()
