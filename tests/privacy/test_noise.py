import math

import numpy as np
import pytest
import toy_encoders as toy
from fleet.watched import whole_totals
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays
from onnx import helper, numpy_helper
from PIL import Image

import drod
from drod.data.per_photo import load_per_photo
from drod.frozen import noisy
from drod.frozen.checkpoint import read_checkpoint
from drod.frozen.features import STEPS
from drod.privacy.noise import noise_multiplier
from drod.settings.privacy import PrivacySettings

NAMES = ["ant", "bee", "cat", "dog", "elk", "fox"]
WIDTHS = (28, 22, 12)
NOISY = {"privacy.epsilon": 8, "privacy.classes": NAMES, "data.image_size": 8}
SECURE = {"privacy.secure_aggregation": True}


def gaussian_delta(epsilon, multiplier):
    """The exact curve of the Gaussian mechanism, by Balle and Wang (2018)."""

    def below(x):
        return math.erfc(-x / math.sqrt(2)) / 2

    half, shift = 1 / (2 * multiplier), epsilon * multiplier
    return below(half - shift) - math.exp(epsilon) * below(-half - shift)


@pytest.mark.parametrize("epsilon", [0.5, 2, 8])
def test_the_noise_is_enough_by_the_exact_curve_and_not_much_more(epsilon):
    multiplier = noise_multiplier(epsilon, 1e-5)
    assert gaussian_delta(epsilon, multiplier) < 1e-5 < gaussian_delta(epsilon, multiplier / 1.15)


@pytest.mark.parametrize("delta", [1e-12, 0.01])
def test_every_allowed_guarantee_has_its_noise(delta):
    assert 0.02 < noise_multiplier(1000, delta) < noise_multiplier(0.01, delta) < 1e4


@given(st.lists(st.integers(0, 2), min_size=3, max_size=12), st.integers(0, 4))
def test_the_fewest_contributors_that_may_be_opened_have_all_the_noise_without_any_one_share(tiers, dropouts):
    privacy = PrivacySettings(secure_aggregation=True, epsilon=8, dropouts=dropouts)
    blocks = noisy.plan_noise({str(name): tier for name, tier in enumerate(tiers)}, privacy, WIDTHS)
    spent = sum(STEPS**2 / ((block.quota.fewest - 1) * block.scale**2) for block in blocks)
    assert spent == pytest.approx(noise_multiplier(8, 1e-5) ** -2)
    assert all(3 <= block.quota.fewest <= len(block.quota.names) for block in blocks)


@given(arrays(np.int16, (1, WIDTHS[0])))
def test_no_features_can_move_a_block_by_more_than_one(features):
    sums = noisy.class_sums([(np.array([1]), features)], 2, WIDTHS)
    assert not sums[0].any()
    assert all((sums[1, part] ** 2).sum() <= STEPS**2 for part in noisy.columns(WIDTHS))


def test_a_rare_class_is_not_pushed_out_by_a_common_one():
    common, rare = np.array([3.0, 1, 0, -4]), np.array([3.0, 0, 1, -4])
    (head,) = noisy.nearest_mean_heads((np.stack([1000 * common, 10 * rare]) * 100).astype(np.int64), [4])
    photos = np.stack([0.6 * common + 0.4 * rare, 0.4 * common + 0.6 * rare]) * 1000
    assert head.logits(photos.astype(np.int16)).argmax(axis=1).tolist() == [0, 1]


def sums_of(folder):
    state = read_checkpoint(folder)
    return state.noisy[np.argsort(state.history.classes)]


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr("drod.frozen.noisy.with_noise", lambda values, scale: values)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("secure", "variance"), [(SECURE, 10 / 9), (SECURE | {"privacy.dropouts": 5}, 10 / 4), ({}, 10)]
)
def test_the_simulator_adds_the_noise_that_the_clients_would(
    encoders, toy_photos, tmp_path, secure, variance
):
    """Classes with no photo hold noise alone. Nothing can seed it, so the bounds are six deviations wide."""
    listed = {
        "privacy.classes": NAMES + [f"z{n}" for n in range(400)],
        "fleet.clients": [10],
        "data.tasks": 1,
    }
    results = toy.run(encoders[2:], toy_photos, tmp_path, NOISY | secure | listed)
    noise = sums_of(tmp_path)[len(NAMES) :] / (noise_multiplier(8, 1e-5) * STEPS * math.sqrt(variance))
    assert noise.std() == pytest.approx(1, abs=6 / math.sqrt(2 * noise.size))
    assert (results.privacy.epsilon, results.privacy.delta) == (8, 1e-5)


@pytest.mark.usefixtures("no_report")
def test_the_seed_does_not_decide_the_noise_and_tasks_add_none(encoders, toy_photos, tmp_path, monkeypatch):
    for name in "ab":
        toy.run(encoders, toy_photos, tmp_path / name, NOISY | SECURE)
    assert (sums_of(tmp_path / "a") != sums_of(tmp_path / "b")).mean() > 0.9
    monkeypatch.setattr("drod.frozen.noisy.with_noise", lambda values, scale: values)
    toy.run(encoders, toy_photos, tmp_path / "exact", NOISY | SECURE)
    exact = sums_of(tmp_path / "exact")
    monkeypatch.setattr("drod.frozen.noisy.with_noise", lambda values, scale: values + 1)
    toy.run(encoders, toy_photos, tmp_path / "tasks", NOISY | SECURE | {"data.tasks": 3})
    assert (sums_of(tmp_path / "tasks") == exact + 1).all()


def write_folder(folder, images, labels):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / label / f"{index}.png")
    return folder


@pytest.mark.usefixtures("no_report", "no_noise")
@pytest.mark.parametrize(
    "split", [{}, {"data.partition": "dirichlet", "data.validation": 0.2, "data.tasks": 2}]
)
def test_one_more_photo_in_a_folder_moves_one_row_by_at_most_one_for_each_encoder(encoders, tmp_path, split):
    images, labels = toy.photos(NAMES[:5], 15)
    own = NOISY | SECURE | split
    base = toy.run(encoders, write_folder(tmp_path / "photos", images, labels), tmp_path / "base", own)
    others, moved = toy.photos(["ant"], 4, seed=1)[0], 0
    # An ordinary one, the only one of its class, one under a spelling or a name of its own, and a near-copy.
    added = [*zip(others, ["ant", "fox", "Bee", "owl"], strict=True), (images[0] ^ 1, "ant")]
    for index, (image, label) in enumerate(added):
        folder = write_folder(tmp_path / f"photos{index}", [image, *images], [label, *labels])
        results = toy.run(encoders, folder, tmp_path / str(index), own)
        change = sums_of(tmp_path / str(index)) - sums_of(tmp_path / "base")
        assert change.any(axis=1).sum() <= 1
        assert all(np.linalg.norm(change[:, part]) <= STEPS for part in noisy.columns(WIDTHS))
        assert (results.classes, results.tasks) == (base.classes, base.tasks)
        assert drod.load_settings(results.config, {"data.source": base.config.data.source}) == base.config
        moved += change.any()
    assert moved


@pytest.mark.usefixtures("no_report", "no_noise")
def test_an_extension_spends_nothing_on_a_photo_again_even_under_another_class(encoders, tmp_path):
    images, labels = toy.photos(NAMES, 15)
    toy.run(encoders, write_folder(tmp_path / "photos", images, labels), tmp_path / "run", NOISY | SECURE)
    relabelled = write_folder(tmp_path / "relabelled", images, np.roll(labels, 15))
    assert drod.extend(tmp_path / "run", data=relabelled, out=tmp_path / "more").privacy.epsilon == 8
    np.testing.assert_equal(sums_of(tmp_path / "more"), sums_of(tmp_path / "run"))
    with pytest.raises(drod.DrodError, match=r"cannot change privacy.epsilon \(8"):
        drod.extend(tmp_path / "run", data=relabelled, out=tmp_path / "b", overrides={"privacy.epsilon": 9})


def test_a_private_model_learns_exports_and_says_what_it_protects(encoders, toy_photos, tmp_path):
    results = toy.run(encoders, toy_photos, tmp_path / "run", NOISY | SECURE)
    assert results.tiers[0].class_il > 40
    assert (
        drod.export(tmp_path / "run", out=tmp_path / "a.onnx").accuracy == results.tiers[0].accuracy_per_image
    )
    assert "from anyone who gets the model, at ε = 8" in (tmp_path / "run/report.html").read_text()


@pytest.mark.usefixtures("no_report")
def test_secure_frozen_totals_are_those_of_a_plain_run_to_the_last_bit(encoders, toy_photos, tmp_path):
    toy.run(encoders, toy_photos, tmp_path / "plain", {"data.tasks": 2, "fleet.clients": [3, 3, 3]})
    toy.run(encoders, toy_photos, tmp_path / "secure", {"data.tasks": 2} | SECURE)
    np.testing.assert_equal(whole_totals(tmp_path / "plain"), whole_totals(tmp_path / "secure"))


@pytest.mark.parametrize(
    ("layout", "added"),
    [
        ("train/{}", "test/ant"),
        ("pets/{}", "pets"),
        ("pets/{}", "ant"),
        ("{}/train", "ant"),
        ("{}", "ant/test"),
    ],
)
def test_no_added_photo_changes_how_the_others_are_read(tmp_path, layout, added):
    images, labels = toy.photos(NAMES[:3], 12)
    data = drod.load_settings("demo", {"data.source": tmp_path, "data.image_size": 8}).data

    def training_photos():
        dataset = load_per_photo(data, NAMES, drod.Display())
        return {
            (key, dataset.classes[label])
            for key, label in zip(dataset.train.keys, dataset.train.labels, strict=True)
        }

    write_folder(tmp_path, images, list(map(layout.format, labels)))
    before = training_photos()
    write_folder(tmp_path / added, toy.photos(["ant"], 1, seed=1)[0], [""])
    assert len(before) > 20
    assert len(before ^ training_photos()) <= 1


def test_arrays_whose_scale_would_be_guessed_are_refused(encoders, tmp_path):
    images, labels = toy.photos(NAMES, 5)
    with pytest.raises(drod.DrodError, match="would be guessed from their values"):
        toy.run(encoders, (images / 255, labels), tmp_path, NOISY)


@pytest.mark.usefixtures("no_report", "no_noise")
def test_an_encoder_that_mixes_its_batch_cannot_let_one_photo_move_others(tmp_path):
    model = toy.encoder(8, 12)
    model.graph.node[-1].output[0] = "own"
    model.graph.initializer.append(numpy_helper.from_array(np.array(0.02, np.float32), "share"))
    model.graph.node.extend(
        [
            helper.make_node("ReduceMean", ["own"], ["mean"], axes=[0]),
            helper.make_node("Mul", ["mean", "share"], ["some"]),
            helper.make_node("Add", ["own", "some"], ["y"]),
        ]
    )
    encoders = [toy.save(model, tmp_path / "mixing.onnx")]
    images, labels = toy.photos(NAMES, 15)
    for name, start in (("all", 0), ("fewer", 1)):
        folder = write_folder(tmp_path / f"{name}-photos/train", images[start:], labels[start:]).parent
        write_folder(folder / "test", *toy.photos(NAMES, 1, seed=1))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DROD_CACHE", str(tmp_path / f"{name}-cache"))
            toy.run(encoders, folder, tmp_path / name, NOISY | SECURE)
    assert (sums_of(tmp_path / "all") != sums_of(tmp_path / "fewer")).any(axis=1).sum() == 1
