"""Files and folders that their owner alone can read."""

from contextlib import AbstractContextManager
from pathlib import Path

from drod._utils.files import cannot_write, locked, replacing


def make_private_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
    except OSError as error:
        raise cannot_write(folder, error) from error


def write_private(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.touch(mode=0o600)
        partial.write_text(text, encoding="utf-8", newline="\n")


def private_lock(lock_file: Path, seconds: float = 0) -> AbstractContextManager[None]:
    return locked(lock_file, "Stop it, or wait for it.", seconds, mode=0o600)
