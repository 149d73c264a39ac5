"""A `.zip`, unpacked once into the cache and then read as a folder."""

import lzma
import shutil
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from drod._utils import machine
from drod._utils.errors import DrodError
from drod._utils.files import PARTIAL_SUFFIX, make_folder, move_into_place
from drod.data.cache import content_name, require_room
from drod.data.file_tree import MAX_DEPTH

MAX_RATIO = 100
ANY_RATIO_BYTES = 2**28
"""An archive may unpack to this much, or to `MAX_RATIO` times its own size if that is more."""

_NAME_IS_UTF8 = 0x800
_BLOCK_BYTES = 4096
_CANNOT_UNPACK = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


def unpacked(path: Path) -> Path:
    from filelock import FileLock

    folder = _archives() / content_name([path])[:32]
    if not folder.is_dir():
        make_folder(folder.parent)
        partial = folder.with_suffix(PARTIAL_SUFFIX)
        with FileLock(folder.with_suffix(".lock")):
            try:
                if not folder.is_dir():
                    shutil.rmtree(partial, ignore_errors=True)
                    _unpack(path, partial)
                    move_into_place(partial, folder)
            except _CANNOT_UNPACK as error:
                cause = "it needs a password" if "encrypted" in str(error) else error
                raise DrodError(f"Cannot unpack {path}: {cause}. Unpack it, and name the folder.") from error
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def is_unpacked(path: Path) -> bool:
    return path.is_relative_to(_archives())


def _archives() -> Path:
    return machine.cache_folder() / "archives"


def _unpack(path: Path, folder: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        # zipfile never reads past a member's declared size, so this sum can be trusted.
        total = sum(member.file_size + _BLOCK_BYTES for member in members)
        if total > max(ANY_RATIO_BYTES, MAX_RATIO * path.stat().st_size):
            raise ValueError(f"it would grow over {MAX_RATIO} times, which is the limit")
        require_room(folder.parent, total, f"The files in {path}", "Set DROD_CACHE to a larger disk.")
        folder.mkdir()
        for member in members:
            name = _name(member)
            if name.anchor or ".." in name.parts or len(name.parts) > MAX_DEPTH:
                if member.is_dir():
                    continue
                raise ValueError(f"{member.filename} lies outside it, or over {MAX_DEPTH} folders deep")
            target = folder.joinpath(*name.parts)
            if member.filename.endswith(("/", "\\")):
                target.mkdir(parents=True, exist_ok=True)
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, target.open("wb") as file:
                    shutil.copyfileobj(source, file)


def _name(member: zipfile.ZipInfo) -> PureWindowsPath:
    """Windows may write backslashes, and macOS writes UTF-8 without saying so."""
    name = member.filename
    if not member.flag_bits & _NAME_IS_UTF8:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return PureWindowsPath(name)
