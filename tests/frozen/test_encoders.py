import importlib.util
import sqlite3
import sys
import types
from contextlib import closing

import numpy as np
import onnx
import pytest
import toy_encoders as toy
from onnx import TensorProto, helper
from PIL import Image

import drod
from drod._utils.onnx_session import open_session
from drod.data.digests import digests
from drod.frozen import from_timm
from drod.frozen.encoders import cache_folder, prepare, prepare_all
from drod.frozen.features import STEPS, Extractor, encoder_file, keep_encoder

QUIET = drod.Display()
FLATTEN = helper.make_node("Flatten", ["x"], ["y"])


def features_of(encoder, images, folder=None):
    extractor = Extractor([encoder], folder or cache_folder(), threads=1)
    return extractor.features(encoder.features, images, np.arange(len(images)), digests(images))


HALVING = (
    np.array(
        [
            [4, 3, 1, 0, 0, 0, 0, 0],
            [0, 1, 3, 3, 1, 0, 0, 0],
            [0, 0, 0, 1, 3, 3, 1, 0],
            [0, 0, 0, 0, 0, 1, 3, 4],
        ]
    )
    / 8
)
RESIZED = {
    4: lambda plane: HALVING @ plane @ HALVING.T,
    8: lambda plane: plane,
    12: lambda plane: Image.fromarray(plane).resize((12, 12), Image.Resampling.BICUBIC),
}


@pytest.mark.parametrize("size", RESIZED)
def test_features_are_the_encoders_output_on_the_resized_image_at_length_one(tmp_path, size):
    images, _ = toy.photos(["a", "b"], 3)
    encoder = prepare(toy.save(toy.encoder(size, 9), tmp_path / "e.onnx"), 8, QUIET)
    planes = images.transpose(0, 3, 1, 2).reshape(-1, 8, 8).astype(np.float32) / 255
    resized = np.array([RESIZED[size](plane) for plane in planes])
    expected = np.tanh((resized.reshape(6, -1) - 0.5) @ toy.projection(size, 9))
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(features_of(encoder, images) / STEPS, expected, atol=1e-4)
    assert (encoder.features, encoder.params) == (9, 3 * size**2 * 9 + 1)
    assert encoder.macs == 3 * size**2 * 9 + (size == 12) * 3 * (8 * 12 * 8 + 12 * 12 * 8)


def test_the_cache_finds_features_by_content_and_by_encoder(tmp_path):
    images, _ = toy.photos(["a"], 5, seed=77)
    first, second = (
        prepare(toy.save(toy.encoder(8, 9, seed), tmp_path / "e.onnx"), 8, QUIET) for seed in (1, 2)
    )
    computed = features_of(first, images)
    np.testing.assert_equal(features_of(first, images[::-1], folder=tmp_path / "none"), computed[::-1])
    for encoder, others in ((second, images), (first, 255 - images)):
        with pytest.raises(drod.DrodError, match="Cannot read"):
            features_of(encoder, others, folder=tmp_path / "none")


@pytest.mark.parametrize("entry", [bytes(4), b"\xff\x7f" * 9, None])
def test_a_damaged_entry_of_the_cache_is_not_learnt_from(tmp_path, monkeypatch, entry):
    monkeypatch.setenv("DROD_CACHE", str(tmp_path))
    encoder, (images, _) = (
        prepare(toy.save(toy.encoder(8, 9), tmp_path / "e.onnx"), 8, QUIET),
        toy.photos(["a"], 3),
    )
    features_of(encoder, images)
    with closing(sqlite3.connect(next(tmp_path.glob("features/*")))) as cache, cache:
        cache.execute("UPDATE features SET value = ? WHERE rowid = 2", (entry,))
    with pytest.raises(drod.DrodError, match=r"\.sqlite: an entry is damaged\. Delete that file"):
        features_of(encoder, images)


def test_a_cached_encoder_is_built_again_if_damaged_and_shared_if_write_protected(tmp_path, monkeypatch):
    monkeypatch.setenv("DROD_CACHE", str(tmp_path))
    encoder = prepare(source := toy.save(toy.encoder(8, 9), tmp_path / "e.onnx"), 8, QUIET)
    content = (cached := encoder_file(cache_folder(), encoder)).read_bytes()
    cached.write_bytes(content[::-1])
    assert prepare(source, 8, QUIET) == encoder
    cached.chmod(0o444)  # as happens when a run that links to it is write-protected
    keep_encoder(cache_folder(), tmp_path / "run", encoder)
    assert encoder_file(tmp_path / "run", encoder).read_bytes() == content


def test_ordinary_exports_are_accepted(tmp_path):
    pooled = toy.graph(
        [helper.make_node("GlobalAveragePool", ["x"], ["y"])], shape=("N", 3, "H", "W"), output=("N", 3, 1, 1)
    )
    assert prepare(toy.save(pooled, tmp_path / "any size.ONNX") + "@6", 8, QUIET).features == 3
    assert (
        prepare(toy.save(toy.encoder(8, 5, batch=1, opset=11), tmp_path / "one.onnx"), 8, QUIET).features == 5
    )


def in_a_branch(node):
    branch = helper.make_graph(
        [node], "branch", [], [helper.make_tensor_value_info("z", TensorProto.FLOAT, None)]
    )
    choice = helper.make_node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch)
    return toy.graph([choice], {"yes": np.array(True)})


def after_flattening(operator, second):
    nodes = [helper.make_node("Flatten", ["x"], ["row"]), helper.make_node(operator, ["row", "k"], ["y"])]
    return toy.graph(nodes, {"k": second})


UNSUITABLE = {
    "com.example.Mine. An encoder may use only": toy.graph(
        [helper.make_node("Mine", ["x"], ["y"], domain="com.example")]
    ),
    "com.microsoft.Gelu": in_a_branch(helper.make_node("Gelu", ["x"], ["z"], domain="com.microsoft")),
    "is not valid ONNX": toy.graph([helper.make_node("NoSuchThing", ["x"], ["y"])]),
    "input of .* is int64": toy.graph([FLATTEN], kind=TensorProto.INT64),
    r"is \[\?, 4, 8, 8\]": toy.graph([FLATTEN], shape=("N", 4, 8, 8)),
    r"is \[\?, 3, 8, 6\]": toy.graph([FLATTEN], shape=("N", 3, 8, 6)),
    "any size. Choose one": toy.graph([FLATTEN], shape=("N", 3, "H", "W")),
    "fails on a batch": after_flattening("Reshape", np.array([1, 192])),
    "not finite": after_flattening("Div", np.array(0, np.float32)),
    "same features for every image": after_flattening("Mul", np.array(0, np.float32)),
}


@pytest.mark.parametrize("message", UNSUITABLE)
def test_an_unsuitable_file_is_refused_before_any_work(tmp_path, message):
    path = toy.save(UNSUITABLE[message], tmp_path / "bad.onnx")
    overrides = {"model.encoders": [path], "data.image_size": 8, "data.source": tmp_path / "never read"}
    with pytest.raises(drod.DrodError, match=message):
        drod.run(drod.load_settings("frozen", overrides), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_other_faults_of_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(toy.encoder(8, 40), "split.onnx", save_as_external_data=True, location="weights.bin")
    (tmp_path / "weights.bin").rename(tmp_path / "away.bin")
    (tmp_path / "text.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    toy.save(toy.encoder(8, 4), "fixed.onnx")
    faults = {
        "split.onnx": r"Cannot read the encoder weights\.bin",
        "text.onnx": "is not an ONNX file",
        "absent.onnx": "Cannot read the encoder",
        "fixed.onnx@16": "takes images of 8 pixels, not 16",
    }
    for name, message in faults.items():
        with pytest.raises(drod.DrodError, match=message):
            prepare(name, 8, QUIET)
    (tmp_path / "away.bin").rename(tmp_path / "weights.bin")
    # A device runs what its server sends without parsing it, and must not read its own files for it.
    with pytest.raises(Exception, match=r"weights\.bin|xternal"):
        open_session((tmp_path / "split.onnx").read_bytes(), threads=1)


def test_a_name_without_timm_says_which_extra_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(drod.DrodError, match=r"extra timm: pip install '\.\[timm\]'"):
        prepare_all(["resnet18.a1_in1k@64"], 64, QUIET)


def test_an_unknown_name_is_refused_before_any_download_and_a_failed_download_is_named(monkeypatch):
    def create_model(name, **options):
        raise ConnectionError("no route")

    timm = types.ModuleType("timm")
    timm.__spec__ = importlib.util.spec_from_loader("timm", None)
    timm.list_pretrained, timm.create_model = lambda: ["resnet18.a1_in1k"], create_model
    timm.get_pretrained_cfg = lambda name: types.SimpleNamespace(fixed_input_size=False)
    monkeypatch.setitem(sys.modules, "timm", timm)
    with pytest.raises(
        drod.DrodError, match=r"no pretrained model resnet81\.a1_in1k\. Did you mean resnet18"
    ):
        prepare_all(["resnet18.a1_in1k@64", "resnet81.a1_in1k@32"], 64, QUIET)
    with pytest.raises(drod.DrodError, match=r"Cannot download .*no route"):
        prepare_all(["resnet18.a1_in1k@64"], 64, QUIET)
    assert not from_timm.cached_file("resnet18.a1_in1k", 64).exists()


def test_a_name_whose_file_is_cached_needs_no_timm(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    cache_folder().mkdir(exist_ok=True)
    toy.save(toy.encoder(8, 7), from_timm.cached_file("toynet.in1k", 8))
    assert prepare_all(["timm/toynet.in1k@8"], 8, QUIET)[0].features == 7
