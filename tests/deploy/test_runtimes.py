"""One file gives the same answers in ONNX Runtime, OpenCV and onnxruntime-web."""

import json
import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import tiny
import toy_encoders as toy
import toy_mobilenet
from onnx.helper import make_node

import drod
from drod.frozen.encoders import is_at_hand
from drod.runs.held_out import read_held_out
from drod.runs.model import as_input

pytestmark = pytest.mark.usefixtures("no_report")


def gated_encoder(size):
    """With MobileNetV3's gate and a transformer's GELU, as PyTorch writes them."""
    rng = np.random.default_rng(size)
    weights = {
        "w": rng.normal(size=(48, 3, 3, 3)),
        "gate": rng.normal(size=(48, 48, 1, 1)),
        "bias": rng.normal(size=48),
    }
    weights |= {"root": 2**0.5, "one": 1, "half": 0.5}
    nodes = [
        make_node("Sub", ["x", "half"], ["centred"]),
        make_node("Conv", ["centred", "w"], ["a"], kernel_shape=[3, 3]),
        make_node("GlobalAveragePool", ["a"], ["mean"]),
        make_node("Conv", ["mean", "gate", "bias"], ["b"], kernel_shape=[1, 1]),
        make_node("HardSigmoid", ["b"], ["open"], alpha=1 / 6),
        make_node("Mul", ["a", "open"], ["c"]),
        make_node("Div", ["c", "root"], ["d"]),
        make_node("Erf", ["d"], ["e"]),
        make_node("Add", ["e", "one"], ["f"]),
        make_node("Mul", ["half", "f"], ["g"]),
        make_node("Mul", ["c", "g"], ["h"]),
        make_node(
            "MaxPool", ["h"], ["pooled"], kernel_shape=[size // 2 - 1] * 2, strides=[size // 2 - 1] * 2
        ),
        make_node("Flatten", ["pooled"], ["y"]),
    ]
    floats = {name: np.array(value, np.float32) for name, value in weights.items()}
    return toy.graph(nodes, floats, ("N", 3, size, size), opset=18)


def in_opencv(path, images):
    network = cv2.dnn.readNetFromONNX(str(path))
    logits = []
    for image in images:
        network.setInput(image[np.newaxis])
        logits.append(network.forward().copy())
    return np.concatenate(logits)


@pytest.fixture(scope="session")
def on_the_web(tmp_path_factory):
    if not shutil.which("npm"):
        pytest.skip("onnxruntime-web needs Node.js and npm")
    folder = tmp_path_factory.mktemp("web")
    subprocess.run(["npm", "install", "--silent", "--prefix", folder, "onnxruntime-web"], check=True)

    def run(path, images):
        images.tofile(folder / "images")
        arguments = [folder, path, folder / "images", len(images), images.shape[-1]]
        command = ["node", Path(__file__).with_name("run_on_the_web.mjs"), *map(str, arguments)]
        printed = subprocess.run(command, check=True, capture_output=True).stdout
        return np.reshape(json.loads(printed), (len(images), -1))

    return run


@pytest.fixture(params=["opencv", pytest.param("web", marks=pytest.mark.slow)])
def runtime(request):
    return in_opencv if request.param == "opencv" else request.getfixturevalue("on_the_web")


def assert_agrees(runtime, run, out, tier=0, int8=False, tolerance=0.01):
    path = drod.export(run, tier=tier, out=out, int8=int8).path
    known = as_input(read_held_out(run).images[::7][:12])
    images = np.concatenate([known, np.zeros_like(known[:1])])
    expected = onnxruntime.InferenceSession(path).run(None, {"images": images})[0]
    # Not the largest error, since an image at the very limit of being unknown may fall on either side.
    errors = np.abs(runtime(path, images) - expected).max(axis=1)
    assert np.quantile(errors, 0.8) < tolerance * np.abs(expected).max()
    assert np.ptp(expected[:-1], axis=0).max() > 0.3 * np.abs(expected).max()


@pytest.mark.parametrize("int8", [False, True])
def test_frozen_encoders_that_shrink_and_enlarge(runtime, toy_photos, tmp_path, int8):
    encoders = [toy.save(gated_encoder(size), tmp_path / f"{size}.onnx") for size in (12, 6)]
    toy.run(encoders, toy_photos, tmp_path / "run", {"data.image_size": 8})
    assert_agrees(runtime, tmp_path / "run", tmp_path / "m.onnx", int8=int8)


@pytest.mark.slow
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("backbone", ["resnet18", "mobilenetv2", "vit_tiny"])
def test_trained_networks(runtime, patterns, tmp_path, backbone, int8):
    settings = {"model.backbone": backbone, "model.width": 12, "data.tasks": 1, "train.rounds": 6}
    if backbone == "mobilenetv2":
        settings = toy_mobilenet.as_for_photos(toy_mobilenet.write_weights(tmp_path)) | {
            "fleet.clients": [1, 1],
            "data.image_size": 64,
        }
    tiny.run(patterns, tmp_path / "run", settings | {"train.recalibrate": True})
    assert_agrees(
        runtime,
        tmp_path / "run",
        tmp_path / "m.onnx",
        1,
        int8,
        0.15 if (backbone, int8) == ("resnet18", True) else 0.01,
    )


@pytest.mark.slow
def test_the_default_encoders(runtime, tmp_path, monkeypatch):
    monkeypatch.delenv("DROD_CACHE")
    if not all(map(is_at_hand, drod.load_settings("frozen").model.encoders)):
        pytest.skip("The default encoders are not in the cache. drod run frozen puts them there.")
    photos = [toy.photos(["ant", "bee", "cat"], count, seed) for seed, count in enumerate((8, 12))]
    data = toy.write_npz(tmp_path / "data.npz", *photos)
    drod.run("frozen", data=data, out=tmp_path / "run", overrides={"data.image_size": 224})
    assert_agrees(runtime, tmp_path / "run", tmp_path / "m.onnx")
