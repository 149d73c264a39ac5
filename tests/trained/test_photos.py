"""The settings for photos, with everything else that a user may turn on."""

from contextlib import closing

import numpy as np
import pytest
import toy_mobilenet
from fleet.in_memory import MemoryFleet
from fleet.sites import SETTINGS, Sites, largest_difference, write_classes
from fleet.watched import WatchedFleet

import drod
from drod.trained.checkpoint import read_checkpoint
from drod.trained.model import read_model

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return toy_mobilenet.as_for_photos(toy_mobilenet.write_weights(tmp_path_factory.mktemp("weights")))


def run(data, out, settings):
    return drod.run("demo", data=data, out=out, overrides=SETTINGS | settings)


@pytest.mark.parametrize("more", [{}, {"fleet.compression": True}], ids=["plain", "compressed"])
def test_a_fleet_equals_the_simulator(photos, patterns, tmp_path, more):
    sites = Sites(patterns, tmp_path)
    with closing(MemoryFleet(tmp_path, sites.files, photos | more)) as real:
        real.run()
    assert largest_difference(real.out, sites.simulated(photos | more)) == 0
    assert read_model(real.folders["shed"]).model.ladder.shapes[0].side == 12


def test_secure_totals_give_the_plain_classifier(photos, tmp_path):
    data = write_classes(tmp_path / "data.npz", list("abc"), per_class=24)
    # With the features held still, so that training cannot magnify the rounding.
    still = photos | {"fleet.roster": dict.fromkeys("xyz", 0), "data.tasks": 1, "method.server": "mean"}
    still |= {"train.lr": 1e-30, "model.reorder": False, "options.er_lda.blend": 1}
    answers = []
    for is_secure in (False, True):
        run(data, tmp_path / str(is_secure), still | {"privacy.secure_aggregation": is_secure})
        weight = read_model(tmp_path / str(is_secure)).model.tiers[0].classifier["exit16.weight"].numpy()
        answers.append(weight / np.abs(weight).max())
    np.testing.assert_allclose(*answers, atol=0.05)


def test_the_teacher_stays_the_pretrained_network_through_tasks_and_extensions(photos, tmp_path):
    data = write_classes(tmp_path / "first.npz", list("abcd"))
    run(data, tmp_path / "first", photos | {"data.tasks": 2})
    run(data, tmp_path / "still", photos | {"data.tasks": 2, "train.lr": 1e-30, "method.server": "mean"})
    drod.extend(tmp_path / "first", data=write_classes(tmp_path / "e.npz", list("e")), out=tmp_path / "more")
    still, more = (read_checkpoint(tmp_path / name).server for name in ("still", "more"))
    name = "block3.expand.weight"
    np.testing.assert_allclose(more.previous.weights[name], still.model.weights[name], atol=1e-5)
    assert not np.allclose(more.previous.weights[name], more.model.weights[name], atol=1e-4)


def test_an_extension_keeps_the_shapes_that_met_the_limits(photos, tmp_path):
    limited = {key: value for key, value in photos.items() if key != "fleet.budgets"}
    first = run(
        write_classes(tmp_path / "first.npz", list("abcd")),
        tmp_path / "first",
        limited | {"fleet.limits": ["1", "20k macs"]},
    )
    assert 15_000 < first.tiers[1].macs <= 20_000
    later = drod.extend(
        tmp_path / "first", data=write_classes(tmp_path / "later.npz", list("e")), out=tmp_path / "more"
    )
    assert len(later.classes) == 5
    assert [(tier.side, tier.hidden) for tier in later.tiers] == [
        (tier.side, tier.hidden) for tier in first.tiers
    ]


@pytest.mark.slow
def test_a_service_delivers_a_tier_that_shrinks_its_images(photos, tmp_path):
    import onnxruntime

    with closing(WatchedFleet(tmp_path, photos, "demo", margin=100)) as watched:
        for name in watched.folders:
            watched.switch_on(name)
            watched.drop(name, ["ant", "bee"], 10)
        assert watched.start().settle().version == 1
        watched.drop("shed", ["cat"], 10)
        assert watched.settle().version == 2
    session = onnxruntime.InferenceSession(watched.folders["shed"] / "model.onnx")
    assert session.run(None, {"images": np.zeros((2, 3, 16, 16), np.float32)})[0].shape == (2, 3)
    exported = drod.export(
        watched.version(), tier=1, out=tmp_path / "small.onnx", data=watched.photos_of("shed")
    )
    assert exported.agreement == 100
