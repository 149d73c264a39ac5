"""A finished run of the frozen learner from `9c9e643` opens, predicts, exports and extends."""

import numpy as np
import pytest
import toy_encoders as toy
from compatibility import stored
from PIL import Image
from recorder import Recorder

import drod

CLASSES = ["ant", "bee", "cat", "dog"]


@pytest.fixture(autouse=True)
def _among_the_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored.unpack("frozen")


def test_the_model_scores_its_held_out_photos_as_it_did():
    results = drod.read_results("run")
    assert results.config == drod.load_settings("run/config.toml")
    assert [tier.hits for tier in drod.evaluate("run").tiers] == [tier.test_hits for tier in results.tiers]


def test_the_model_names_clean_photos():
    for image, name in zip(*toy.photos(CLASSES, 1, noise=1), strict=True):
        Image.fromarray(image).save(f"{name}.png")
    assert [found.label for found in drod.predict("run", [f"{name}.png" for name in CLASSES])] == CLASSES


@pytest.mark.usefixtures("no_report")
def test_it_is_sure_of_nothing_until_it_is_calibrated():
    Image.fromarray(toy.photos(CLASSES, 1, noise=20)[0][0]).save("ant.png")
    said = Recorder()
    assert drod.predict("run", "ant.png", display=said)[0].sure is None
    assert "drod calibrate" in said.warnings[0]
    assert drod.export("run", out="tier.onnx").threshold is None
    drod.calibrate("run/model.safetensors", data=toy.photos(CLASSES, 40, seed=7, noise=40), out="new")
    assert [(one.label, one.sure) for one in drod.predict("new", "ant.png")] == [("ant", True)]


@pytest.mark.parametrize("tier", [0, 1])
def test_an_exported_tier_agrees_with_the_model(tier):
    exported = drod.export("run", out="tier.onnx", tier=tier)
    assert (exported.images, exported.agreement) == (20, 100)


@pytest.mark.usefixtures("no_report")
def test_an_extension_gives_the_released_totals():
    drod.extend("run", data="later.npz", out="again")
    ours, released = stored.totals("again"), stored.totals("extended")
    assert ours.keys() == released.keys()
    for name, total in released.items():
        # Another processor may round a feature to the next integer. One photo is over 1% of a total.
        np.testing.assert_allclose(ours[name], total, rtol=0, atol=1e-3 * np.abs(total).max(), err_msg=name)


@pytest.mark.usefixtures("no_report")
def test_the_photos_of_the_run_are_not_counted_again():
    with np.load("first.npz") as first, np.load("later.npz") as later:
        both = {name: np.concatenate([first[name], later[name]]) for name in first}
    np.savez("both.npz", **both)
    drod.extend("run", data="both.npz", out="both")
    assert stored.photos_counted("both") == stored.photos_counted("extended") > stored.photos_counted("run")


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("run", ["plain", "secure"])
def test_a_stopped_run_counts_each_photo_once(run):
    stored.unpack("frozen-stopped")
    assert stored.photos_counted(run) == 30
    results = drod.run(f"{run}/config.toml", out=run)
    assert stored.photos_counted(run) == 60
    assert not any("counts once" in warning for warning in results.warnings)
