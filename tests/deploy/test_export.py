import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from months import train
from PIL import Image

import drod
from drod._utils.errors import DrodError
from drod.data.pixels import decode
from drod.trained import export as trained_export
from drod.trained.model import read_model, write_model


def inputs_and_names(colours):
    files = sorted((colours / "test").rglob("*.png"))
    pixels = np.stack([np.asarray(Image.open(file)) for file in files])
    return pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255, [file.parent.name for file in files]


def accuracy(logits, classes, names):
    return 100 * np.mean(np.array(classes)[logits.argmax(axis=1)] == names)


@pytest.fixture(scope="module")
def export(finished, tmp_path_factory):
    return drod.export(finished, tier=1, out=tmp_path_factory.mktemp("device") / "small.onnx")


@pytest.mark.parametrize("resize", ["crop", "pad", "stretch"])
@pytest.mark.parametrize("levels", [(), (100, 30_000)])
def test_the_tutorials_script_answers_as_predict_does(
    finished, export, resize, levels, tmp_path, monkeypatch, capsys
):
    tutorial = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path, replace(read_model(finished), resize=resize, intensity_range=levels))
    model = onnx.load(export.path)
    notes = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, notes | {"resize": resize, "intensity_range": json.dumps(levels)})
    onnx.save(model, "small.onnx")
    rng, photo, variables = np.random.default_rng(0), Path("photo.tif"), {}
    monkeypatch.setattr("sys.argv", ["classify.py", photo.name])
    colour = [rng.integers(0, 256, shape, np.uint8) for shape in [(11, 8, 3), (8, 16, 4), (3, 3, 3)]]
    for pixels in (*colour, rng.integers(0, 2**16, (7, 10), np.uint16), rng.random((7, 10), np.float32)):
        Image.fromarray(pixels).save(photo)
        exec(re.findall(r"```python\n(.*?)```", tutorial, re.S)[0], variables)
        np.testing.assert_array_equal(variables["image"], decode(photo, 4, resize, levels)[0])
        label = drod.predict(tmp_path, photo, tier=1)[0].label
        assert capsys.readouterr().out == f"photo.tif {label} (not sure)\n"  # the run is uncalibrated


def test_a_full_disk_gets_a_message_and_leaves_nothing(finished, tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(DrodError, match="Cannot write"):
            drod.export(finished, out=tmp_path / "small.pt2")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_an_onnx_file_scores_what_the_run_reported(finished, colours, export):
    assert (read_model(finished).model.tiers[1].correction[0] != 1).any()
    reported = drod.read_results(finished).tiers[1]
    session = onnxruntime.InferenceSession(export.path)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    inputs, names = inputs_and_names(colours)
    (logits,) = session.run(["logits"], {"images": inputs})
    assert accuracy(logits, classes, names) == pytest.approx(reported.accuracy_per_image)
    assert session.get_inputs()[0].shape == ["N", 3, 4, 4]
    assert export.file_bytes == export.path.stat().st_size <= reported.file_bytes
    assert b".py" not in export.path.read_bytes()
    onnx.checker.check_model(export.path)


def test_a_pt2_file_scores_what_the_run_reported(finished, colours, tmp_path):
    export, metadata = drod.export(finished, out=tmp_path / "large.pt2"), {"classes": ""}
    program = torch.export.load(export.path, extra_files=metadata)
    inputs, names = inputs_and_names(colours)
    logits = program.module()(torch.from_numpy(inputs)).numpy()
    reported = drod.read_results(finished).tiers[0]
    assert accuracy(logits, json.loads(metadata["classes"]), names) == pytest.approx(
        reported.accuracy_per_image
    )


def test_int8_reports_the_accuracy_of_the_file_itself(finished, colours, tmp_path):
    export = drod.export(finished, tier=1, out=tmp_path / "int8.onnx", int8=True)
    inputs, names = inputs_and_names(colours)
    (logits,) = onnxruntime.InferenceSession(export.path).run(None, {"images": inputs})
    results = drod.read_results(finished)
    assert export.accuracy == pytest.approx(accuracy(logits, results.classes, names))
    assert export.original_accuracy == pytest.approx(results.tiers[1].accuracy_per_image)
    filters = [tensor for tensor in onnx.load(export.path).graph.initializer if len(tensor.dims) == 4]
    assert {tensor.data_type for tensor in filters} == {onnx.TensorProto.INT8}


def test_a_file_that_answers_differently_is_not_kept(finished, tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    shutil.copy(finished / "model.safetensors", tmp_path / "run")
    opened = trained_export.open_pt2
    monkeypatch.setattr(trained_export, "open_pt2", lambda path: lambda inputs: opened(path)(inputs) * 1.01)
    with pytest.raises(DrodError, match=r"logits are up to .* off"):
        drod.export(tmp_path / "run", tier=1, out=tmp_path / "out" / "wrong.pt2")
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("taken.onnx", {}, "exists already"),
        ("new.pt2", {"int8": True}, "needs --format onnx"),
        ("new.pt2", {"format": "onnx"}, "ends in .pt2"),
        ("new", {"format": "tflite"}, "Choose from"),
    ],
)
def test_refusals(finished, tmp_path, name, options, cause):
    (tmp_path / "taken.onnx").write_text("mine")
    with pytest.raises(DrodError, match=cause):
        drod.export(finished, out=tmp_path / name, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["resnet34", "resnet50"])
def test_the_deeper_backbones_train_and_export(colours, tmp_path, backbone):
    network = {"model.backbone": backbone, "model.stem": "imagenet", "data.image_size": 32}
    results = train(colours, tmp_path / "run", network | {"train.lr": 0.01, "train.recalibrate": True})
    export = drod.export(tmp_path / "run", tier=1, out=tmp_path / "tier.onnx")
    assert export.accuracy == pytest.approx(results.tiers[1].accuracy_per_image)
    assert export.file_bytes <= results.tiers[1].file_bytes
