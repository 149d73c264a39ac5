"""Reading TOML and versioned JSON files, file locks, and writes that survive a crash or a power cut."""

import errno
import json
import os
import re
import tomllib
import unicodedata
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from drod._utils.errors import DrodError

if TYPE_CHECKING:
    from pydantic import BaseModel

MAX_TOML_BYTES = 4 * 2**20
PARTIAL_SUFFIX = ".partial"

Source = str | os.PathLike[str]
Record = TypeVar("Record", bound="BaseModel")


def as_path(typed: Source) -> Path:
    """A path as the user typed it, with `~` for a home folder."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111 (Path's own raises for unknown users)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TOML_BYTES + 1)
        if len(content) > MAX_TOML_BYTES:
            raise DrodError(f"{path} is over {MAX_TOML_BYTES >> 20} MB, the limit for a TOML file.")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise DrodError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise DrodError(f"{path} is not UTF-8 text, which TOML requires. Save it as UTF-8.") from error
    except ValueError as error:
        hint = _invisible_character(content.decode("utf-8-sig"), str(error)) or (
            "Text goes in straight quotes, decimals take a point, and paths take forward slashes."
        )
        raise DrodError(f"{path} is not valid TOML: {error}. {hint}") from error
    except RecursionError as error:
        raise DrodError(f"{path} nests lists or tables too deeply.") from error


def _invisible_character(text: str, error: str) -> str:
    """A hint that names a pasted space or other unseen character, if the line of the `error` has one."""
    number = re.search(r"at line (\d+)", error)
    for char in text.split("\n")[int(number[1]) - 1 if number else -1]:
        if not char.isascii() and unicodedata.category(char) in ("Zs", "Zl", "Zp", "Cf"):
            name = unicodedata.name(char, "character").lower()
            return f"That line has an invisible {name} (U+{ord(char):04X}). Delete it, or type a plain space."
    return ""


def require_format(path: Path, found: object, known: int) -> None:
    if str(found) != str(known):  # in a file that people edit, the number may be in quotes
        raise DrodError(f"{path} has format {found}, and this drod reads {known}. Upgrade drod.")


def read_json(path: Path, version: int | tuple[int, ...], record: type[Record], hint: str) -> Record:
    """Parse a JSON file of this format `version` into `record`. `hint` says what to do if it is damaged."""
    from pydantic import ValidationError

    try:
        stored = json.loads(path.read_bytes())
        known = version if isinstance(version, tuple) else (version,)
        if stored["format"] not in known:
            require_format(path, stored["format"], known[-1])
        return record.model_validate(stored)
    except OSError as error:
        raise DrodError(f"Cannot read {path}: {error.strerror}.") from error
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        raise DrodError(
            f"{path} is damaged, or from a newer drod: {field}: {fault['msg']}. {hint}"
        ) from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DrodError(f"{path} is damaged: it is not the JSON that drod writes. {hint}") from error


@contextmanager
def locked(lock_file: Path, hint: str, seconds: float = 0, **options: Any) -> Iterator[None]:
    """Hold a file lock, or raise after `seconds`. The operating system releases it if the process dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(lock_file, timeout=seconds, **options)
    try:
        make_folder(lock_file.parent)
        lock.acquire()
    except Timeout as error:
        raise DrodError(f"Another process is using {lock_file.parent}. {hint}") from error
    except OSError as error:
        raise cannot_write(lock_file.parent, error) from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which on success replaces `path` atomically and durably."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        make_folder(path.parent)
        try:
            yield partial
            move_into_place(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from error


def move_into_place(source: Path, target: Path) -> None:
    """Rename a file, a link or a folder. After a power cut, `target` is as before or else whole.

    The content reaches the disk before the new name does, and the name does before this returns.
    """
    if not source.is_symlink():  # a link's content is part of its folder
        sync_tree(source)
    source.replace(target)
    sync(target.parent)


def make_folder(folder: Path, mode: int = 0o777) -> None:
    """Make `folder` and its missing parents durably, since a lost folder takes its files along."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(mode, parents=True, exist_ok=True)
    for path in reversed(missing):
        sync(path.parent)


def sync_tree(root: Path) -> None:
    """Wait until a file, or a folder with all that is in it, is on the disk."""
    if root.is_dir() and os.name != "nt":
        os.sync()  # an archive may hold a million files, and syncing each would wait for the disk each time
    else:
        for path in (*root.rglob("*"), root):
            sync(path)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    if not path.is_dir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    elif os.name != "nt":  # Windows cannot open a folder, and NTFS journals changes of names
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            # Some network file systems sync no folder, and a folder may be writable yet unreadable.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF, errno.EACCES):
                raise


def remove_partial_files(folder: Path) -> None:
    """Delete what `replacing` left in `folder` when its process was killed."""
    for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
        leftover.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def write_private(path: Path, text: str) -> None:
    """Write a file that only its owner can read."""
    with replacing(path) as partial:
        partial.touch(mode=0o600)
        partial.write_text(text, encoding="utf-8", newline="\n")


def make_private_folder(folder: Path) -> None:
    try:
        make_folder(folder, mode=0o700)
        folder.chmod(0o700)
    except OSError as error:
        raise cannot_write(folder, error) from error


def private_lock(lock_file: Path, seconds: float = 0) -> AbstractContextManager[None]:
    return locked(lock_file, "Stop it, or wait for it.", seconds, mode=0o600)


def is_system_fault(error: BaseException) -> bool:
    """Whether the machine failed, as with a full disk, and not the work that it was given."""
    return any(isinstance(fault, OSError | MemoryError) for fault in (error, error.__cause__))


def cannot_write(path: Path, error: OSError) -> DrodError:
    return DrodError(
        f"Cannot write {path}: {error.strerror or error}. Fix that and run the same command again."
    )
