"""`FILE.onnx.json`: an export's metadata, for the runtimes that cannot read it from the file."""

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from drod._utils.files import write_text

_PLAIN_TEXT = ("resize",)


def metadata_path(export: Path) -> Path:
    return export.with_name(f"{export.name}.json")


def write_metadata(export: Path, metadata: Mapping[str, str], content: bytes) -> None:
    """With numbers and lists as such, and the hash of the file's `content`, by which to pair the two."""
    fields = {name: text if name in _PLAIN_TEXT else _parsed(text) for name, text in metadata.items()}
    fields["sha256"] = hashlib.sha256(content).hexdigest()
    write_text(metadata_path(export), json.dumps(fields, indent=1) + "\n")


def _parsed(text: str) -> Any:
    # JSON has no infinity, and null would compare as 0 in JavaScript. No probability reaches 2 either.
    return 2 if text == str(math.inf) else json.loads(text)
