import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import toy_encoders as toy
from PIL import Image
from recorder import Recorder

import drod
from drod._utils.files import replacing


@pytest.fixture(scope="module")
def models(encoders, toy_photos, tmp_path_factory):
    """A run of six classes, its export, and the export of a run of two others."""
    folder = tmp_path_factory.mktemp("models")
    toy.run(encoders, toy_photos, folder / "run")
    other = toy.write_npz(folder / "two.npz", toy.photos(["x", "y"], 9), toy.photos(["x", "y"], 3, seed=1))
    toy.run(encoders, other, folder / "other")
    return folder / "run", *(
        drod.export(folder / name, out=folder / f"{name}.onnx").path for name in ("run", "other")
    )


@pytest.fixture
def cat(tmp_path):
    Image.fromarray(toy.photos(["cat"], 1)[0][0].repeat(2, axis=0).repeat(3, axis=1)).save(
        tmp_path / "cat.png"
    )
    return tmp_path / "cat.png"


def test_every_form_of_an_image_gives_the_answer_of_its_file(models, cat):
    predictor = drod.Predictor(models[0])
    (expected,) = drod.predict(models[0], cat)
    pixels = np.array(Image.open(cat))
    forms = [
        cat.read_bytes(),
        Image.open(cat),
        pixels,
        pixels / 255,
        torch.from_numpy(pixels).permute(2, 0, 1),
    ]
    assert predictor(str(cat)) == expected
    assert [*map(predictor, forms), *predictor(iter(forms))] == [replace(expected, path=None)] * 10
    assert (len(predictor.predict(np.stack([pixels] * 2))), predictor([])) == (2, [])


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (b"text", "The image is damaged"),
        ([None], "Image 0 is a NoneType"),
        (np.full((8, 8, 3), 200.0), "floats from 0 to 1"),
        (np.zeros((8, 8, 9), np.uint8), "shape"),
        ("absent.png", r"absent\.png is missing"),
    ],
)
def test_a_bad_image_is_named(models, image, cause):
    with pytest.raises(drod.DrodError, match=cause):
        drod.Predictor(models[1])(image)


@pytest.mark.parametrize("learner", ["frozen", "trained"])
def test_an_onnx_file_scores_as_its_run(learner, request, tmp_path):
    is_frozen = learner == "frozen"
    run = request.getfixturevalue("models")[0] if is_frozen else request.getfixturevalue("finished")
    data = request.getfixturevalue("toy_photos" if is_frozen else "colours")
    exported = drod.export(run, tier=1, out=tmp_path / "m.onnx").path
    scored = drod.evaluate(exported, data=data)
    assert (scored.first_tier, scored.tiers) == (1, drod.evaluate(run, data=data).tiers[1:2])


def test_a_new_version_is_taken_up_with_no_failed_call(models, cat, tmp_path):
    path = shutil.copy(models[1], tmp_path / "model.onnx")
    predictor = drod.Predictor(tmp_path, display=(display := Recorder()))
    path.write_bytes(models[2].read_bytes()[:500])
    assert [predictor(cat).label for _ in range(2)] == ["cat", "cat"]
    assert len(display.warnings) == 1
    path.unlink()
    assert predictor(cat).label == "cat"
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(predictor, cat) for _ in range(30)]
        with replacing(path) as partial:
            shutil.copy(models[2], partial)
    assert {call.result().label for call in calls} <= {"cat", "x", "y"}
    assert set(predictor.classes) == {"x", "y"}


def test_files_that_are_no_export_are_named(models, encoders, tmp_path):
    damaged = onnx.load(models[1])
    metadata = {entry.key: entry.value for entry in damaged.metadata_props}
    onnx.helper.set_model_props(damaged, metadata | {"classes": json.dumps(["one"])})
    onnx.save(damaged, tmp_path / "damaged.onnx")
    (tmp_path / "m.pt2").write_bytes(b"PK\x03\x04 and more")
    (tmp_path / "notes.txt").write_text("some words")
    causes = {
        "damaged.onnx": "does not fit",
        "m.pt2": "run code",
        "notes.txt": "not a model",
        encoders[0]: "not written",
    }
    for name, cause in causes.items():
        with pytest.raises(drod.DrodError, match=cause):
            drod.Predictor(tmp_path / name)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("classes", "cat"),
        ("classes", "[1]"),
        ("image_size", "9999"),
        ("resize", ""),
        ("tier", "-1"),
        ("intensity_range", "[0]"),
        ("version", "two"),
    ],
)
def test_damaged_metadata_is_named(models, tmp_path, field, value):
    damaged = onnx.load(models[1])
    onnx.helper.set_model_props(
        damaged, {one.key: one.value for one in damaged.metadata_props} | {field: value}
    )
    onnx.save(damaged, tmp_path / "damaged.onnx")
    with pytest.raises(drod.DrodError, match=f"The metadata {field} of .* is damaged"):
        drod.Predictor(tmp_path / "damaged.onnx")


def test_predicting_from_an_export_does_without_the_slow_imports(models, cat):
    blocked = dict.fromkeys(["pydantic", "torch", "scipy", "onnx", "drod.settings", "drod.data.formats"])
    program = f"import sys; sys.modules.update({blocked}); import drod.cli; drod.cli.main()"
    command = [sys.executable, "-c", program, "predict", models[1], cat, "--json"]
    printed = subprocess.run(command, capture_output=True, text=True, check=False)
    assert printed.returncode == 0, printed.stderr
    assert json.loads(printed.stdout)[0]["label"] == drod.predict(models[0], cat)[0].label


def test_the_metadata_lies_beside_an_export_and_the_order_is_printed(models, tmp_path, command):
    _, printed, _ = command("export", models[0], "--out", tmp_path / "m.onnx")
    beside = json.loads((tmp_path / "m.onnx.json").read_bytes())
    classes = drod.read_results(models[0]).classes
    assert (tuple(beside["classes"]), beside["image_size"], beside["resize"]) == (classes, 8, "crop")
    assert 0.5 < beside["threshold"] < 1
    assert ", ".join(f"{index} {name}" for index, name in enumerate(classes)) in printed
    assert json.loads(models[2].with_suffix(".onnx.json").read_bytes())["threshold"] == 2
