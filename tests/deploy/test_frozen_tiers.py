import json
import shutil

import numpy as np
import onnxruntime
import pytest
import toy_encoders as toy
from PIL import Image
from recorder import Recorder

import drod
from drod.answers.evidence import SIZE


@pytest.fixture(scope="module")
def frozen_run(encoders, toy_photos, tmp_path_factory):
    toy.run(encoders, toy_photos, out := tmp_path_factory.mktemp("frozen"))
    return out


@pytest.fixture(scope="module")
def scored(toy_photos, tmp_path_factory):
    """The test images, their labels, and a folder of them."""
    folder = tmp_path_factory.mktemp("scored")
    with np.load(toy_photos) as data:
        for index, image in enumerate(data["x_test"]):
            Image.fromarray(image).save(folder / f"{index:03}.png")
        return data["x_test"], data["y_test"], folder


@pytest.mark.parametrize("tier", [0, 1, 2])
def test_the_export_the_results_evaluate_and_predict_all_agree(frozen_run, scored, tmp_path, tier):
    (images, labels, folder), reported = scored, drod.read_results(frozen_run).tiers[tier]
    export = drod.export(frozen_run, tier=tier, out=tmp_path / "tier.onnx")
    session = onnxruntime.InferenceSession(export.path)
    metadata = session.get_modelmeta().custom_metadata_map
    (logits,) = session.run(["logits"], {"images": images.transpose(0, 3, 1, 2).astype(np.float32) / 255})
    answers = np.array(json.loads(metadata["classes"]))[logits.argmax(axis=1)]
    right = answers == labels
    sure = np.exp(logits.max(axis=1)) / np.exp(logits).sum(axis=1) >= float(metadata["threshold"])
    unknown = logits.max(axis=1) < float(metadata["unknown_below"])
    top = np.e / np.exp(logits / logits.max(axis=1, keepdims=True)).sum(axis=1)

    assert (metadata["image_size"], metadata["resize"], metadata["tier"]) == ("8", "crop", str(tier))
    assert len(json.loads(metadata["encoders"])) == 3 - tier
    assert 100 * right.mean() == pytest.approx(reported.accuracy_per_image)
    evaluated = drod.evaluate(frozen_run).tiers[tier]
    assert evaluated.hits == reported.test_hits
    assert (evaluated.sure, evaluated.sure_hits) == (sure.sum(), (right & sure).sum())
    assert evaluated.unknown == reported.probabilities.unknown == unknown.sum()
    assert reported.probabilities.sure().model_dump() == {"images": sure.sum(), "hits": (right & sure).sum()}
    gaps = np.bincount(np.minimum(top * 10, 9).astype(int), right - top)
    assert reported.probabilities.calibration_error == pytest.approx(np.abs(gaps).sum() / len(top), abs=1e-4)
    for label, taken_for, count in (one.model_dump().values() for one in reported.confusions):
        assert ((labels == label) & (answers == taken_for)).sum() == count
    predictions = drod.predict(frozen_run, folder, tier=tier)
    assert [(one.label, one.sure, one.unknown) for one in predictions] == list(
        zip(answers, sure, unknown, strict=True)
    )
    np.testing.assert_allclose([one.probability for one in predictions], top, atol=1e-3)


def test_int8_is_smaller_and_pt2_is_refused(frozen_run, tmp_path):
    whole, small = (
        drod.export(frozen_run, out=tmp_path / f"{int8}.onnx", int8=int8) for int8 in (False, True)
    )
    assert small.file_bytes < 0.6 * whole.file_bytes
    assert small.agreement > 95
    with pytest.raises(drod.DrodError, match="cannot be exported as pt2"):
        drod.export(frozen_run, out=tmp_path / "tier.pt2")


def test_an_uncalibrated_model_is_never_sure(encoders, scored, tmp_path, command):
    data = toy.write_npz(tmp_path / "few.npz", toy.photos(["a", "b"], 5), toy.photos(["a", "b"], 2, seed=1))
    toy.run(encoders, data, tmp_path / "run")
    _, printed, _ = command("predict", tmp_path / "run", scored[2] / "000.png", "--json")
    assert json.loads(printed)[0]["sure"] is None
    session = onnxruntime.InferenceSession(drod.export(tmp_path / "run", out=tmp_path / "m.onnx").path)
    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["calibrated"], metadata["threshold"]) == ("false", "inf")


def test_a_changed_encoder_in_a_run_is_refused(frozen_run, scored, tmp_path):
    copy = shutil.copytree(frozen_run, tmp_path / "copy")
    next((copy / "encoders").iterdir()).write_bytes(b"other")
    with pytest.raises(drod.DrodError, match=r"is not the file of .* that this run began with"):
        drod.predict(copy, scored[2])


def test_a_plan_gives_the_runs_costs_and_says_what_it_cannot_know(frozen_run, encoders, toy_photos, command):
    planned = drod.plan("frozen", data=toy_photos, overrides={"model.encoders": encoders}, latency=True)
    for plan, result in zip(planned, drod.read_results(frozen_run).tiers, strict=True):
        assert (plan.params, plan.macs) == (result.params, result.macs)
        assert (
            result.bytes_sent == plan.bytes_per_round + 2 * 8 * 3 * 2 * SIZE
        )  # and two looks at the evidence
        assert plan.latency_ms > 0
    assert planned[2].macs == 48 * 12 + 12 * 6

    said, mixed = Recorder(), [encoders[0], "resnet18.a1_in1k@64", encoders[2]]
    partial = drod.plan("frozen", data=toy_photos, overrides={"model.encoders": mixed}, display=said)
    assert [tier.macs for tier in partial] == [None, None, planned[2].macs]
    assert "Not downloaded yet: resnet18.a1_in1k@64." in said.notes[-1]
    status, printed, _ = command("plan", "frozen", "--latency")
    assert (status, "mobilenetv3_small_100" in printed) == (0, True)
