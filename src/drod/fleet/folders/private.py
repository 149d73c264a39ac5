"""Files and folders that their owner alone can read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from drod.errors import DrodError
from drod.files import cannot_write, replacing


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


@contextmanager
def held(lock_file: Path, seconds: float = 0) -> Iterator[None]:
    lock = FileLock(lock_file, timeout=seconds, mode=0o600)
    try:
        lock.acquire()
    except Timeout as error:
        raise DrodError(f"Another process is using {lock_file.parent}. Stop it, or wait for it.") from error
    except OSError as error:
        raise cannot_write(lock_file.parent, error) from error
    try:
        yield
    finally:
        lock.release()
