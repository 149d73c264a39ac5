"""Copies must not flatter a score in silence."""

import dhash
import numpy as np
import pytest
from data.samples import data_settings, load, save, scene, write_bursts, write_scenes
from hypothesis import given, settings, strategies as st
from PIL import Image

import drod
from drod._utils.display import Display
from drod.data import thumbnails
from drod.data.checks import copies, leaks
from drod.data.holdout import hold_out
from drod.data.load import load_and_check


def test_hashing_all_at_once_gives_the_librarys_hash_of_each():
    small = np.stack([scene(seed, (16, 16)) for seed in range(3)])
    keys, labels = np.arange(3, dtype=np.uint64), np.zeros(3, np.int64)
    hashes = copies.find_copies(keys, small.__getitem__, labels, ["a"], labels == 0, 2).signatures["hash"]
    for pixels, found in zip(small, hashes, strict=True):
        cells = (pixels @ [3, 6, 1]).repeat(9, 0).repeat(9, 1).reshape(9, 16, 9, 16).sum(axis=(1, 3))
        assert tuple(found.tolist()) == dhash.dhash_row_col((cells // 2560).ravel().tolist())


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=15))
def test_components_are_named_by_their_lowest_node(edges):
    expected = list(range(12))
    for one, other in edges:
        low, high = sorted((expected[one], expected[other]))
        expected = [low if root == high else root for root in expected]
    first, second = np.array(edges, np.int64).reshape(-1, 2).T
    assert copies.components(12, first, second).tolist() == expected


def test_exact_reencoded_and_resized_copies_across_splits_are_counted(tmp_path):
    write_scenes(tmp_path / "train", range(40))
    write_scenes(tmp_path / "test", range(40, 50))
    save(tmp_path / "test/cat/exact.png", scene(0))
    save(tmp_path / "test/cat/lossy.jpg", scene(2), quality=70)
    Image.fromarray(scene(4)).resize((31, 31)).save(tmp_path / "test/cat/small.png")
    (warning,) = load(tmp_path).warnings
    assert warning.startswith("3 of the 13 test images (23.08%) are copies")
    assert "test/cat/lossy.jpg and train/cat/2.png" in warning


def test_one_picture_under_two_labels_is_named(tmp_path):
    write_scenes(tmp_path, range(60))
    save(tmp_path / "dog/again.jpg", scene(0), quality=95)
    assert "cat/0.png (cat) and dog/again.jpg (dog)" in load(tmp_path).warnings[0]


@pytest.mark.parametrize("size", [4, 32])
def test_a_burst_stays_on_one_side(tmp_path, size):
    write_bursts(tmp_path, 20)
    dataset, decoded, _, is_test = load_and_check(data_settings(tmp_path, image_size=size), Display())
    bursts = np.array([decoded.name(image).partition("-")[0] for image in range(80)])
    assert set(bursts[is_test]).isdisjoint(bursts[~is_test])
    assert dataset.warnings[0].startswith("80 images are copies or near-copies of each other, in 20 sets")


def test_a_burst_stays_out_of_the_validation_images_too(tmp_path):
    write_bursts(tmp_path / "train", 20)
    write_scenes(tmp_path / "test", range(20, 24))
    held = hold_out(load(tmp_path, validation=0.3).train, 0.3, "validation")
    assert held.any()
    assert set(held.reshape(20, 4).sum(axis=1)) == {0, 4}


def test_ignoring_near_copies_still_warns(tmp_path):
    write_bursts(tmp_path, 20)
    assert "are copies or near-copies of training images" in load(tmp_path, near_copies="ignore").warnings[0]


@pytest.mark.parametrize("frames", [3, 12])
def test_a_class_of_one_scene_is_split_with_a_warning(tmp_path, frames):
    write_bursts(tmp_path, 2, frames)
    dataset = load(tmp_path)
    assert set(dataset.test.labels) == {0, 1}
    assert "no split can keep them apart: cat, dog" in dataset.warnings[0]


def test_different_pictures_and_recoloured_ones_are_no_copies(tmp_path):
    write_scenes(tmp_path, range(200))
    save(tmp_path / "dog/recoloured.png", scene(0)[..., ::-1])
    assert drod.inspect(tmp_path).copies == ()


def test_the_digits_get_no_alarm():
    found = drod.inspect("digits")
    assert (found.warnings, found.copies) == ((), ())


def test_thumbnails_made_together_equal_those_made_alone():
    sizes = [(32, 32), (28, 28), (8, 16), (16, 40), (131, 97)] * 3 + [(300, 201)]
    images = [Image.fromarray(scene(seed, size)) for seed, size in enumerate(sizes)]
    reduced = [thumbnails.reduce(image, image.tobytes()) for image in images]
    together = thumbnails.of_reduced(reduced)
    assert np.array_equal(together, [thumbnails.of_reduced([one])[0] for one in reduced])
    assert np.array_equal(together[0], images[0].resize((16, 16), Image.Resampling.BILINEAR))


def test_the_copies_found_are_remembered_until_the_data_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(leaks, "_FEWEST_CACHED", 1)
    write_bursts(tmp_path, 12)
    first = load(tmp_path)
    monkeypatch.setattr(leaks, "find_copies", lambda *_: 1 / 0)
    again = load(tmp_path)
    assert (again.fingerprint, again.warnings) == (first.fingerprint, first.warnings)
    assert np.array_equal(again.train.signatures, first.train.signatures)
    (tmp_path / "cat/0-0.png").rename(tmp_path / "dog/0-0.png")
    with pytest.raises(ZeroDivisionError):
        load(tmp_path)


TURNS = {
    "flip": np.fliplr,
    "upside down": np.flipud,
    "quarter": np.rot90,
    "half": lambda one: np.rot90(one, 2),
}


def test_flipped_and_turned_copies_are_one_set_and_are_known_later(tmp_path):
    for seed in range(8):
        for name, turn in {"plain": np.array, **TURNS}.items():
            save(tmp_path / "ab"[seed % 2] / f"{seed} {name}.png", np.array(turn(scene(seed, (64, 48)))))
    loaded = load_and_check(data_settings(tmp_path), Display())
    assert sorted(np.unique(loaded.copies.clusters, return_counts=True)[1]) == [5] * 8
    signatures = loaded.copies.signatures
    assert copies.is_among(signatures, signatures[:1]).tolist() == [True] * 5 + [False] * 35
    assert not leaks.has_copy(
        load_and_check(data_settings(tmp_path, reader=1), Display()).copies.clusters
    ).any()


def test_a_mirror_image_in_another_class_is_no_copy(tmp_path):
    for seed in range(12):
        save(tmp_path / f"in/{seed}.png", scene(seed))
        save(tmp_path / f"out/{seed}.png", scene(seed)[:, ::-1])
    assert drod.inspect(tmp_path).copies == ()


def test_aligned_parts_are_copies_only_if_they_share_a_defect(tmp_path):
    for number in range(30):
        rng = np.random.default_rng(number)
        part = scene(0, (96, 96)) * 0.7 + 40 + rng.normal(0, 2, (96, 96, 3))
        if number % 2:
            part[6 * (number // 2) :][:3, 3 * number :][:, :14] -= 40
        save(tmp_path / ("good", "scratched")[number % 2] / f"{number}.png", part.astype(np.uint8))
    save(tmp_path / "scratched/again.jpg", np.asarray(Image.open(tmp_path / "scratched/9.png")), quality=95)
    assert len(drod.inspect(tmp_path, overrides={"data.reader": 1}).copies[0]) > 15
    assert drod.inspect(tmp_path).copies == (("scratched/9.png", "scratched/again.jpg"),)


def test_the_page_names_each_file_and_shows_copies_under_two_labels_first(tmp_path):
    write_bursts(tmp_path / "x", 30, frames=2)
    write_scenes(tmp_path / "x", [98])
    save(tmp_path / "x/dog/again.png", scene(98))
    drod.inspect(tmp_path / "x", page=tmp_path / "page.html")
    classes, sets = (tmp_path / "page.html").read_text(encoding="utf-8").split('<div class="set">')[:2]
    assert classes.count(".png</figcaption>") == 20
    assert "cat/98.png" in sets
    assert "dog/again.png" in sets
