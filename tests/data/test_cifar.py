import pickle
import struct
import tarfile

import numpy as np
import pytest
from data.samples import load, names_of, noise

from drod._utils.errors import DrodError

IMAGES = noise(12, size=32)
ROWS = IMAGES.transpose(0, 3, 1, 2).reshape(12, -1)
BATCHES = [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]


def as_python_2_wrote_it(rows):
    """A batch of two images, with the byte strings and the old module name of the official files."""
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x02M\x00\x0c\x86"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
    )
    pixels = struct.pack("<I", rows.size) + rows.tobytes()
    return b"\x80\x02}(U\x04data" + array + pixels + b"tbU\x06labels](K\x01K\x00eu."


def cifar10(write_batch, suffix=""):
    files = {name + suffix: write_batch(ROWS[2 * n : 2 * n + 2]) for n, name in enumerate(BATCHES)}
    if suffix:
        return files | {"batches.meta.txt": b"ship\ncat\n\n"}
    return files | {"batches.meta": pickle.dumps({b"label_names": [b"ship", b"cat"]}, 2)}


def cifar100_python():
    def batch(rows):
        return pickle.dumps(
            {"data": rows, "fine_labels": [1, 0] * (len(rows) // 2), "coarse_labels": [0] * len(rows)}
        )

    names = {"fine_label_names": ["ship", "cat"], "coarse_label_names": ["things"]}
    return {"train": batch(ROWS[:10]), "test": batch(ROWS[10:]), "meta": pickle.dumps(names)}


def cifar100_binary():
    records = np.column_stack([[0] * 12, [1, 0] * 6, ROWS]).astype(np.uint8)
    names = {"fine_label_names.txt": b"ship\ncat\n", "coarse_label_names.txt": b"things\n"}
    return {"train.bin": records[:10].tobytes(), "test.bin": records[10:].tobytes()} | names


VERSIONS = {
    "10 python": cifar10(as_python_2_wrote_it),
    "10 protocol 2": cifar10(lambda rows: pickle.dumps({b"data": rows, b"labels": [1, 0]}, 2)),
    "10 protocol 5": cifar10(
        lambda rows: pickle.dumps({"data": np.asfortranarray(rows), "labels": [1, 0]}, 5)
    ),
    "10 binary": cifar10(lambda rows: np.column_stack([[1, 0], rows]).astype(np.uint8).tobytes(), ".bin"),
    "100 python": cifar100_python(),
    "100 binary": cifar100_binary(),
}


def unpack(root, files):
    (folder := root / "cifar").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def pack(folder):
    with tarfile.open(path := folder.with_suffix(".tar.gz"), "w:gz") as archive:
        archive.add(folder, folder.name)
    return path


def test_the_handwritten_pickle_is_one_that_python_reads():
    np.testing.assert_array_equal(
        pickle.loads(as_python_2_wrote_it(ROWS[:2]), encoding="bytes")[b"data"], ROWS[:2]
    )


@pytest.mark.parametrize("files", VERSIONS.values(), ids=VERSIONS)
def test_every_version_packed_and_unpacked(tmp_path, files):
    folder = unpack(tmp_path, files)
    for source in (folder, pack(folder), tmp_path):
        dataset = load(source, image_size=32)
        assert dataset.classes == ("ship", "cat")
        assert names_of(dataset, dataset.train) == ["cat", "ship"] * 5
        np.testing.assert_array_equal(np.concatenate([dataset.train.images, dataset.test.images]), IMAGES)


@pytest.mark.parametrize("version", ["100 python", "100 binary"])
def test_coarse_labels(tmp_path, version):
    assert load(unpack(tmp_path, VERSIONS[version]), label_column="coarse_label").classes == ("things",)


def test_code_in_a_pickle_is_refused_and_never_runs(tmp_path):
    trap = f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode()
    with pytest.raises(DrodError, match=r"test in .* asks to run os\.mkdir"):
        load(unpack(tmp_path, VERSIONS["100 python"] | {"test": trap}))
    assert not (tmp_path / "ran").exists()


FAULTS = {
    "cut pickle": ("100 python", "test", VERSIONS["100 python"]["test"][:-9], "not a CIFAR file"),
    "huge memo index": ("100 python", "test", b"\x80\x02}r\xff\xff\xff\x7f.", "not an array"),
    "nesting": (
        "100 python",
        "test",
        b"\x80\x02}N" + b"\x85" * 500_000 + b"Ns.",
        "where text or bytes belong",
    ),
    "endless": ("100 python", "test", b"N" * 1_000_001, "over 1,000,000 operations"),
    "floats": ("100 python", "test", pickle.dumps({"data": ROWS / 255}), "not an array of bytes"),
    "cut binary": ("100 binary", "test.bin", bytes(4000), "ends in the middle of an image"),
    "label": ("100 binary", "test.bin", b"\x07" * 3074, "beyond its 2 classes"),
}


@pytest.mark.parametrize(("version", "name", "content", "message"), FAULTS.values(), ids=FAULTS)
def test_damaged_files_are_named(tmp_path, version, name, content, message):
    with pytest.raises(DrodError, match=message):
        load(unpack(tmp_path, VERSIONS[version] | {name: content}))


def test_an_incomplete_download(tmp_path):
    folder = unpack(tmp_path, VERSIONS["10 binary"])
    archive = pack(folder)
    archive.write_bytes(archive.read_bytes()[:-4])
    with pytest.raises(DrodError, match="is damaged"):
        load(archive)
    (folder / "data_batch_3.bin").unlink()
    with pytest.raises(DrodError, match=r"lacks data_batch_3\.bin"):
        load(folder)
