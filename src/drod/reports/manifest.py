"""What a sweep leaves beside its cells, so that a report knows which are missing, and why."""

import json
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from drod.errors import DrodError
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
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored["format"]) != MANIFEST_FORMAT:
            raise DrodError(f"{path} has format {version}; this drod reads {MANIFEST_FORMAT}. Upgrade drod.")
        return Manifest.model_validate(stored)
    except OSError as error:
        raise DrodError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DrodError(
            f"{path} is damaged, or from a newer drod. Delete it, or run its sweep again to rewrite it."
        ) from error


def failure_file(cell_folder: Path) -> Path:
    """Says why the cell last failed, in its first line. A cell's own folder holds only what a run writes."""
    return cell_folder.with_name(f"{cell_folder.name}.failed.txt")
