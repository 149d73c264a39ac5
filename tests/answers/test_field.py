"""Photos of another day: the held-out images that refute a threshold, and `drod calibrate`."""

import json

import numpy as np
import onnxruntime
import pytest
import toy_encoders as toy
from months import contents
from PIL import Image
from recorder import Recorder

import drod
from drod.answers.output import read_output
from drod.runs.model import as_input

pytestmark = pytest.mark.usefixtures("no_report")

NAMES = ["ant", "bee", "cat", "dog", "elk", "fox"]
SMALLEST = {"fleet.clients": [1, 0, 0]}


def field(count, seed):
    """Half of the elks and foxes look like each other."""
    images, labels = toy.photos(NAMES, count, seed, noise=60)
    labels[4 * count :: 2] = np.where(labels[4 * count :: 2] == "elk", "fox", "elk")
    return images, labels


@pytest.fixture(scope="module")
def learnt():
    return toy.photos(NAMES, 60, noise=60)


@pytest.fixture(scope="module")
def run(encoders, learnt, tmp_path_factory):
    folder = tmp_path_factory.mktemp("field")
    data = toy.write_npz(folder / "easy.npz", learnt, toy.photos(NAMES, 10, seed=1, noise=60))
    toy.run(encoders, data, folder / "run", SMALLEST)
    return folder / "run"


def sure_share_and_accuracy(model, data):
    tier = drod.evaluate(model, data=data).tiers[0]
    return tier.sure / len(data[1]), tier.sure_hits / max(1, tier.sure)


def test_easy_classes_do_not_make_it_sure_of_everything(run, tmp_path):
    flat = [np.full((8, 8, 3), level) for level in (0, 128, 255)]
    others = np.uint8([*flat, *toy.photos([f"other {n}" for n in range(40)], 1, noise=60)[0]])
    for index, image in enumerate(others):
        Image.fromarray(image).save(tmp_path / f"{index:02}.png")
    found = drod.predict(run, tmp_path)
    assert drod.read_results(run).tiers[0].probabilities.threshold > 0.5
    assert [one.unknown for one in found[:3]] == [True] * 3
    assert sum(one.sure for one in found) <= 6


def test_a_threshold_that_misses_its_aim_on_held_out_images_is_not_shipped(encoders, learnt, tmp_path):
    results = toy.run(encoders, toy.write_npz(tmp_path / "day.npz", learnt, field(60, 1)), tmp_path / "run")
    assert "miss their aim" in " ".join(results.warnings)
    for tier in results.tiers:
        sure = tier.probabilities.sure()
        assert (tier.probabilities.fitted_on, sure.hits >= 0.95 * sure.images) == ("half", True)


def test_calibrating_keeps_the_promise_on_other_photos_of_the_field(run, command, tmp_path):
    before, later = contents(run), field(100, 3)
    assert sure_share_and_accuracy(run, later)[1] < 0.88
    data = toy.write_npz(tmp_path / "field.npz", field(1, 4), field(100, 2))
    status, printed, _ = command("calibrate", run, "--data", data, "--out", out := tmp_path / "out", "--json")
    assert (status, contents(run)) == (0, before)
    share, accuracy = sure_share_and_accuracy(out, later)
    assert (share > 0.55, accuracy > 0.93) == (True, True)
    stored = drod.read_results(out).tiers[0].probabilities
    assert (stored.fitted_on, stored.threshold) == ("field", json.loads(printed)[0]["threshold"])
    assert drod.evaluate(out).tiers[0].hits == drod.evaluate(run).tiers[0].hits

    session = onnxruntime.InferenceSession(drod.export(out, out=tmp_path / "tier.onnx").path)
    (output,) = session.run(None, {"images": as_input(later[0])})
    sure = read_output(output, session.get_modelmeta().custom_metadata_map).sure
    assert sure.mean() == pytest.approx(share, abs=0.005)

    said = Recorder()
    drod.extend(out, data=toy.photos(["gnu"], 20), out=tmp_path / "more", display=said)
    assert "Repeat drod calibrate" in said.warnings[0]


def test_it_says_when_the_aim_is_out_of_reach(run, tmp_path):
    images, labels = toy.photos(NAMES, 40, seed=2, noise=60)
    labels[::4] = labels[::-4]
    said, model = Recorder(), run / "model.safetensors"
    assert drod.calibrate(model, data=(images, labels), out=tmp_path / "a", display=said)[0].threshold is None
    assert "out of reach" in said.warnings[0]
    assert drod.calibrate(model, data=(images, labels), out=tmp_path / "b", sure_accuracy=0.6)[0].threshold


def test_refusals_leave_nothing(run, learnt, tmp_path):
    for arguments, cause in [
        ({"data": learnt}, "has not learnt from"),
        ({"out": run / "inner"}, "outside it"),
        ({"out": tmp_path}, "exists already"),
        ({"sure_accuracy": 95}, "share above 0"),
    ]:
        with pytest.raises(drod.DrodError, match=cause):
            drod.calibrate(run, **{"data": field(10, 2), "out": tmp_path / "out"} | arguments)
    assert not list(tmp_path.iterdir())


def test_under_epsilon_the_means_are_kept_and_calibrating_needs_only_public_photos(
    encoders, learnt, tmp_path
):
    private = SMALLEST | {"privacy.epsilon": 50, "privacy.classes": NAMES, "data.image_size": 8}
    data = toy.write_npz(tmp_path / "private.npz", learnt, toy.photos(NAMES, 10, seed=1, noise=60))
    results = toy.run(encoders, data, tmp_path / "run", private)
    assert (results.tiers[0].probabilities.images, results.tiers[0].probabilities.calibrated) == (0, False)
    assert (tmp_path / "run" / "suspects.csv").exists()
    public = toy.photos(NAMES, 30, seed=2, noise=60)
    drod.calibrate(tmp_path / "run" / "model.safetensors", data=public, out=tmp_path / "out")
    assert sure_share_and_accuracy(tmp_path / "out", toy.photos(NAMES, 30, seed=3, noise=60))[0] > 0.8
