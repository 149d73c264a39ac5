"""A zip or tar archive, unpacked once into the cache and then read as a folder."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from drod._utils import machine
from drod._utils.errors import DrodError
from drod._utils.files import PARTIAL_SUFFIX, make_folder, move_into_place
from drod.data.cache import content_name, require_room
from drod.data.file_tree import MAX_DEPTH

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_RATIO = 100
ANY_RATIO_BYTES = 2**28
"""An archive may unpack to this much, or to `MAX_RATIO` times its own size if that is more."""

_NAME_IS_UTF8 = 0x800
_BLOCK_BYTES = 4096
_CANNOT_UNPACK = (OSError, ValueError, RuntimeError, MemoryError)
_DAMAGED = (EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError)


class _Member(NamedTuple):
    name: str
    size: int
    """As the archive declares it. Neither library reads past that."""
    content: Callable[[], IO[bytes] | None] | None
    """None for a folder."""


def is_archive(path: Path) -> bool:
    return path.name.casefold().endswith(SUFFIXES)


def unpacked(path: Path) -> Path:
    from filelock import FileLock

    folder = _archives() / content_name([path])[:32]
    if not folder.is_dir():
        make_folder(folder.parent)
        unfinished = folder.with_suffix(PARTIAL_SUFFIX)
        with FileLock(folder.with_suffix(".lock")):
            try:
                if not folder.is_dir():
                    shutil.rmtree(unfinished, ignore_errors=True)
                    _unpack(path, unfinished)
                    move_into_place(unfinished, folder)
            except _DAMAGED as error:
                raise DrodError(f"{path} is damaged, or is no archive. Download it again.") from error
            except _CANNOT_UNPACK as error:
                cause = "it needs a password" if "encrypted" in str(error) else error
                raise DrodError(f"Cannot unpack {path}: {cause}. Unpack it, and name the folder.") from error
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
    return folder


def is_unpacked(path: Path) -> bool:
    return path.is_relative_to(_archives())


def _archives() -> Path:
    return machine.cache_folder() / "archives"


def _unpack(path: Path, folder: Path) -> None:
    """Only plain files and folders are written, and only inside `folder`."""
    allowed = max(ANY_RATIO_BYTES, MAX_RATIO * path.stat().st_size)
    folder.mkdir()
    for member in _zip_members(path) if path.suffix.casefold() == ".zip" else _tar_members(path):
        if (allowed := allowed - member.size - _BLOCK_BYTES) < 0:
            raise ValueError(f"it would grow over {MAX_RATIO} times, which is the limit")
        name = PureWindowsPath(member.name)  # Windows may write backslashes
        if name.anchor or ".." in name.parts or len(name.parts) > MAX_DEPTH:
            if not member.content:
                continue
            raise ValueError(f"{member.name} lies outside it, or over {MAX_DEPTH} folders deep")
        target = folder.joinpath(*name.parts)
        (target.parent if member.content else target).mkdir(parents=True, exist_ok=True)
        if member.content and (source := member.content()):
            require_room(
                folder.parent, member.size, f"The files in {path}", "Set DROD_CACHE to a larger disk."
            )
            with source, target.open("wb") as file:
                shutil.copyfileobj(source, file)


def _zip_members(path: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:
        # With the largest first, an archive that is too large is refused before much is written.
        for member in sorted(archive.infolist(), key=lambda member: -member.file_size):
            name = member.filename
            if not member.flag_bits & _NAME_IS_UTF8:  # macOS writes UTF-8 without saying so
                with suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            is_folder = name.endswith(("/", "\\"))
            yield _Member(name, member.file_size, None if is_folder else partial(archive.open, member))


def _tar_members(path: Path) -> Iterator[_Member]:
    with tarfile.open(path) as archive:
        for member in archive:
            if member.issym() or member.islnk():
                raise ValueError(f"{member.name} is a link")
            if member.isfile() or member.isdir():
                content = partial(archive.extractfile, member) if member.isfile() else None
                yield _Member(member.name, member.size, content)
        archive.fileobj.read(tarfile.RECORDSIZE * 100)  # gzip verifies its checksum only on reaching the end
