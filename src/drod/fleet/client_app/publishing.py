"""Copies a client's model to a folder that other users of its machine can read."""

import filecmp
import shutil
import tempfile
from pathlib import Path

from drod._utils.errors import DrodError
from drod._utils.files import cannot_write, make_folder, remove_partial_files, replacing
from drod.runs import ONNX_FILE
from drod.runs.metadata_file import metadata_path


def prepare_to_publish(client_folder: Path, target: Path) -> None:
    """Make `target`, and publish any model that is there. A folder that exists keeps its permissions."""
    if target.resolve().is_relative_to(client_folder.resolve()):
        raise DrodError(f"--publish needs a folder outside {client_folder}, which holds the client's key.")
    try:
        for folder in reversed([path for path in (target, *target.parents) if not path.exists()]):
            make_folder(folder)
            folder.chmod(0o755)
        remove_partial_files(target)
        tempfile.TemporaryFile(dir=target).close()
    except OSError as error:
        raise cannot_write(target, error) from error
    publish(client_folder, target)


def publish(client_folder: Path, target: Path) -> None:
    """The metadata goes first, so that whoever sees the new model finds its classes too."""
    model = client_folder / ONNX_FILE
    for source in filter(Path.is_file, (metadata_path(model), model)):
        copy = target / source.name
        if not (copy.is_file() and filecmp.cmp(source, copy, shallow=False)):
            with replacing(copy) as partial:
                shutil.copyfile(source, partial)
                partial.chmod(0o644)
