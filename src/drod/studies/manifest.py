"""What a sweep leaves beside its cells, so that a report knows which are missing, and why."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from drod._utils.files import read_json
from drod.settings import Settings

MANIFEST_FORMAT = 1
MANIFEST_SUFFIX = ".sweep.json"


class ExpectedCell(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    folder: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    """The name of a folder beside the manifest."""
    settings: Settings
    arm: str = ""
    """What the user's grid calls this cell's arm. Empty for a cell that is named after its methods."""


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    format: int = MANIFEST_FORMAT
    cells: tuple[ExpectedCell, ...]


def read_manifest(path: Path) -> Manifest:
    return read_json(path, MANIFEST_FORMAT, Manifest, "Delete it, or run its sweep again to rewrite it.")


def failure_file(cell_folder: Path) -> Path:
    """Says why the cell last failed, in its first line. A cell's own folder holds only what a run writes."""
    return cell_folder.with_name(f"{cell_folder.name}.failed.txt")
