import errno
import os
import stat
from pathlib import Path

import pytest

from drod._utils.errors import DrodError
from drod._utils.files import make_private_folder, move_into_place, write_text

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows cannot sync a folder")


@pytest.fixture
def steps(monkeypatch):
    """Each rename, and the inode of each sync, in order."""
    recorded = []
    replace = Path.replace

    def rename(source, target):
        recorded.append("rename")
        return replace(source, target)

    monkeypatch.setattr(os, "fsync", lambda descriptor: recorded.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "sync", lambda: recorded.append("everything"))
    monkeypatch.setattr(Path, "replace", rename)
    return recorded


def inode(path):
    return path.stat().st_ino


def fail_on_folders(monkeypatch, number):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)


def test_the_content_is_synced_before_the_rename_and_the_folder_after(tmp_path, steps):
    (path := tmp_path / "file").write_text("old")
    write_text(path, "new")
    assert steps == [inode(path), "rename", inode(tmp_path)]
    assert path.read_text() == "new"


def test_each_new_folder_is_synced_into_its_parent(tmp_path, steps):
    write_text(path := tmp_path / "a/b/file", "new")
    assert steps == [inode(tmp_path), inode(tmp_path / "a"), inode(path), "rename", inode(path.parent)]


def test_a_private_folder_is_synced_into_its_parent(tmp_path, steps):
    make_private_folder(tmp_path / "keys")
    assert steps == [inode(tmp_path)]


def test_a_whole_tree_is_synced_before_it_is_renamed(tmp_path, steps):
    (tmp_path / "partial/cats").mkdir(parents=True)
    (tmp_path / "partial/cats/a.png").touch()
    move_into_place(tmp_path / "partial", target := tmp_path / "photos")
    assert steps == ["everything", "rename", inode(tmp_path)]
    assert (target / "cats/a.png").is_file()


def test_a_link_is_renamed_without_syncing_what_it_leads_to(tmp_path, steps):
    (tmp_path / "version").mkdir()
    (tmp_path / ".current").symlink_to("version")
    move_into_place(tmp_path / ".current", tmp_path / "current")
    assert steps == ["rename", inode(tmp_path)]


def test_a_file_system_that_syncs_no_folder_still_takes_files(tmp_path, monkeypatch):
    fail_on_folders(monkeypatch, errno.EINVAL)
    write_text(tmp_path / "a/file", "new")
    assert (tmp_path / "a/file").read_text() == "new"


def test_a_failing_disk_is_reported(tmp_path, monkeypatch):
    fail_on_folders(monkeypatch, errno.EIO)
    with pytest.raises(DrodError, match="Cannot write"):
        write_text(tmp_path / "file", "new")
