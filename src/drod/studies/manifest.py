"""A sweep's manifest and failure files, which tell a report which runs are missing and why."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from drod._utils.files import read_json
from drod.settings.stored import StoredSettings

MANIFEST_FORMAT = 1
MANIFEST_SUFFIX = ".sweep.json"


class ExpectedCell(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    folder: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    """The name of a folder beside the manifest."""
    settings: StoredSettings
    arm: str = ""
    """What the user's grid calls this cell's arm. Empty for a cell that is named after its methods."""


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    format: int = MANIFEST_FORMAT
    cells: tuple[ExpectedCell, ...]


def read_manifest(path: Path) -> Manifest:
    return read_json(path, MANIFEST_FORMAT, Manifest, "Delete it, or run its sweep again to rewrite it.")


def failure_file(cell_folder: Path) -> Path:
    """The file beside a cell's folder that records its last failure. The first line is the reason."""
    return cell_folder.with_name(f"{cell_folder.name}.failed.txt")
