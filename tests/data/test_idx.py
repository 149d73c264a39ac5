import gzip
import struct

import numpy as np
import pytest
from data.samples import load, names_of, noise

from drod._utils.errors import DrodError

GREY = noise(5)[..., 0]


def idx(array):
    return (
        struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    )


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(GREY[:3])))
    (tmp_path / "train-images.idx3-ubyte").write_bytes(idx(GREY[:3]))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(np.array([10, 2, 10])))
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(GREY[3:])))
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(idx(np.array([2, 10])))
    return tmp_path


def test_packed_and_unpacked_files(folder):
    dataset = load(folder)
    assert dataset.classes == ("2", "10")
    assert names_of(dataset, dataset.train) == ["10", "2", "10"]
    np.testing.assert_array_equal(dataset.train.images[..., 2], GREY[:3])
    np.testing.assert_array_equal(dataset.test.images[..., 0], GREY[3:])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t10k-images-idx3-ubyte.gz", idx(GREY[3:])[:-1], "ends too early"),
        ("t10k-images-idx3-ubyte.gz", gzip.compress(idx(GREY[3:]))[:-8] + bytes(8), "CRC"),
        ("t10k-images-idx3-ubyte.gz", b"<html>Not found</html>", "not an IDX file"),
        ("t10k-images-idx3-ubyte.gz", idx(GREY), "5 images, but .* 2 labels"),
        ("val-images-idx3-ubyte", idx(GREY), "no IDX file of labels beside it"),
        ("other-train-images-idx3-ubyte", idx(GREY), "several IDX datasets"),
    ],
    ids=["short", "checksum", "web page", "counts", "no labels", "two datasets"],
)
def test_faults_are_named(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(DrodError, match=message):
        load(folder)
