"""Runs of the trained learner under `model.calibrate`."""

import numpy as np
import onnxruntime
import pytest
import tiny
import torch
from PIL import Image

import drod
from drod.answers.output import read_output
from drod.learners import open_model
from drod.runs.model import as_input

pytestmark = pytest.mark.usefixtures("no_report")

LEARNS = {
    "data.tasks": 1,
    "train.rounds": 12,
    "train.recalibrate": True,
    "model.width": 8,
    "data.flip": False,
    "data.crop_padding": 0,
}
CALIBRATED = LEARNS | {"model.calibrate": True, "model.sure_accuracy": 0.9}


@pytest.fixture(scope="module")
def run(patterns, tmp_path_factory):
    tiny.run(patterns, folder := tmp_path_factory.mktemp("calibrated"), CALIBRATED)
    return folder


@pytest.fixture(scope="module")
def images(patterns):
    """Sixty known images, and three blank frames."""
    with np.load(patterns) as data:
        return np.concatenate(
            [data["x_test"], np.uint8([np.full((8, 8, 3), level) for level in (0, 128, 255)])]
        )


def test_calibrating_changes_no_weight(run, patterns, tmp_path):
    assert tiny.run(patterns, tmp_path, LEARNS).tiers[0].probabilities is None
    assert tiny.same_tensors(tiny.final_tensors(run), tiny.final_tensors(tmp_path))


def test_known_images_are_sure_and_blank_frames_unknown(run, images, tmp_path):
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index:02}.png")
    *known, black, grey, white = drod.predict(run, tmp_path)
    assert sum(one.sure for one in known) == drod.read_results(run).tiers[0].probabilities.sure().images > 45
    assert [(one.unknown, one.sure) for one in (black, grey, white)] == [(True, False)] * 3
    first, second, third = known[0].likeliest
    assert (first.label, first.probability) == (known[0].label, known[0].probability)
    assert first.probability > second.probability >= third.probability


@pytest.mark.parametrize("name", ["tier.pt2", pytest.param("tier.onnx", marks=pytest.mark.slow), "int8.onnx"])
def test_an_export_tells_unknown_images_in_its_one_output(run, images, tmp_path, name):
    export = drod.export(run, out=tmp_path / name, int8=name == "int8.onnx")
    if name.endswith("pt2"):
        metadata = {"threshold": "", "unknown_below": ""}
        output = (
            torch.export.load(export.path, extra_files=metadata)
            .module()(torch.tensor(as_input(images)))
            .numpy()
        )
    else:
        session = onnxruntime.InferenceSession(export.path)
        metadata = session.get_modelmeta().custom_metadata_map
        (output,) = session.run(None, {"images": as_input(images)})
        assert export.file_bytes <= drod.read_results(run).tiers[0].file_bytes
    is_sure = 1 / np.exp(output - output.max(axis=1, keepdims=True)).sum(axis=1) >= float(
        metadata["threshold"]
    )
    assert (is_sure[:60].sum() > 45, is_sure[60:].any()) == (True, False)
    assert read_output(output, metadata).unknown[60:].all()
    assert float(metadata["threshold"]) == export.threshold


def test_a_tier_that_is_clearly_worse_gives_way_to_a_smaller_one(patterns, images, tmp_path):
    results = tiny.run(
        patterns, tmp_path, CALIBRATED | {"fleet.clients": [0, 2, 0], "method.geometry": "depth"}
    )
    assert results.tiers[0].stand_in in (1, 2)
    used = results.tiers[0].stand_in
    assert any(f"tier {used}'s model stands in" in warning for warning in results.warnings)
    assert (
        drod.evaluate(tmp_path).tiers[0].hits == results.tiers[0].test_hits == results.tiers[used].test_hits
    )
    model = open_model(tmp_path)
    np.testing.assert_equal(model.tier(0).outputs(images), model.tier(used).outputs(images))


def test_an_extension_keeps_the_means_of_old_classes_and_can_begin_to_calibrate(patterns, tmp_path):
    tiny.run(patterns, tmp_path / "first", LEARNS | {"continual.buffer": 90, "train.rounds": 1})
    with np.load(patterns) as data:
        np.savez(
            tmp_path / "more.npz",
            x_train=255 - data["x_train"][:24],
            y_train=[7] * 24,
            x_test=255 - data["x_test"][:10],
            y_test=[7] * 10,
        )
    drod.extend(
        tmp_path / "first",
        data=tmp_path / "more.npz",
        out=tmp_path / "more",
        overrides={"model.calibrate": True},
    )
    rule = open_model(tmp_path / "more").tier(2).rule
    assert rule.checks
    assert rule.means.any(axis=0).tolist() == [True] * 7
