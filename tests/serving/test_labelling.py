import io
import os
import time
from collections import Counter

import numpy as np
import pytest
import toy_encoders as toy
from hypothesis import given, strategies as st
from PIL import Image

import drod
from drod.deploy.predictor import LoadedTier
from drod.serving.asking import questions
from drod.serving.decisions import Decisions
from drod.serving.folder import list_photos
from drod.serving.likeness import group_by_likeness, likeness_to_classes


def put(folder, kind, count, seed=5, noise=60):
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(toy.photos([kind], count, seed, noise)[0]):
        Image.fromarray(image).save(folder / f"{kind}{number}.png")


def files_in(root):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*.png")}


def screen(client, queue, **more):
    while client.get("/labelling/progress").json()["waiting"]:
        time.sleep(0.02)
    return client.get("/labelling/screen", params={"queue": queue, **more}).json()


def decide(client, photos, label):
    return client.post(
        "/labelling/decide", json={"photos": [photo["id"] for photo in photos], "label": label}
    )


def names(shown):
    return [photo["name"] for photo in shown["photos"]]


def test_without_a_model_photos_stand_in_file_order_and_a_decision_can_be_undone(serve, tmp_path):
    put(tmp_path / "unsorted", "ant", 2)
    put(tmp_path, "bee", 1)
    before = files_in(tmp_path)
    client = serve(tmp_path / "no model", photos=tmp_path)
    shown = screen(client, "label")
    assert names(shown) == ["bee0.png", "unsorted/ant0.png", "unsorted/ant1.png"]
    assert decide(client, shown["photos"][1:], " Ant ").json() == {"photos": 2, "label": "Ant"}
    assert files_in(tmp_path).keys() == {"bee0.png", "Ant/ant0.png", "Ant/ant1.png"}
    assert decide(client, shown["photos"], "Ant").status_code == 409
    assert decide(client, screen(client, "label")["photos"], "ant").json()["label"] == "Ant"
    assert [client.post("/labelling/undo").status_code for _ in range(3)] == [200, 200, 409]
    assert (files_in(tmp_path), screen(client, "label")["classes"]) == (before, [])


def test_the_three_queues(serve, exported, strangers, tmp_path):
    put(tmp_path, "ant", 6)
    put(tmp_path, "bee", 6)
    put(tmp_path / "cat", "cat", 5)
    put(tmp_path / "cat", "dog", 2)
    Image.fromarray(strangers[0]).save(tmp_path / "stranger.png")
    (tmp_path / "broken.png").write_bytes(b"?")
    client = serve(photos=tmp_path)

    shown = screen(client, "label", group="class/bee")
    assert shown["progress"]["sizes"] == {"label": 12, "unknown": 1, "suspect": 2}
    assert shown["progress"]["unreadable"] == 1
    answers = drod.Predictor(exported)([tmp_path / name for name in names(shown)])
    odds = [answer.probability / answer.likeliest[1].probability for answer in answers]
    assert ([answer.label for answer in answers], odds) == (["bee"] * 6, sorted(odds))
    assert names(screen(client, "unknown")) == ["stranger.png"]

    shown = screen(client, "suspect")
    assert [group["title"] for group in shown["groups"]] == ["In cat, looks like dog"]
    decide(client, shown["photos"][:1], None)
    decide(client, shown["photos"][1:], "dog")
    assert names(screen(client, "suspect")) == []
    assert Counter(name.split("/")[0] for name in files_in(tmp_path) if "/dog" in name) == {
        "cat": 1,
        "dog": 1,
    }


def test_the_photos_of_a_held_batch_are_suspect(serve, tmp_path):
    put(photos := tmp_path / "photos" / "cat", "cat", 3)
    (review := tmp_path / "client" / "review").mkdir(parents=True)
    (review / "batch-7.txt").write_text("../photos/cat/cat1.png\n")
    shown = screen(serve(review.parent, photos=photos.parent), "suspect")
    assert (shown["groups"][0]["title"], names(shown)) == ("In cat, of the held batch 7", ["cat/cat1.png"])


@pytest.mark.parametrize(
    "name",
    ["..", "../out", "/tmp", "a\\b", ".hidden", "", "unsorted", "test", "2024-05", "a\0b", "x" * 300, "link"],
)
def test_a_name_that_is_no_class_folder_inside_moves_nothing(serve, tmp_path, name):
    put(root := tmp_path / "photos", "ant", 1)
    put(tmp_path / "outside", "bee", 1)
    (root / "link").symlink_to(tmp_path / "outside")
    (root / "linked.png").symlink_to(tmp_path / "outside" / "bee0.png")
    before = files_in(tmp_path)
    client = serve(tmp_path / "no model", photos=root)
    shown = screen(client, "label")
    assert names(shown) == ["ant0.png"]
    assert decide(client, shown["photos"], name).is_client_error
    assert files_in(tmp_path) == before


def test_a_photo_is_served_as_a_new_jpeg_whatever_its_name(serve, tmp_path):
    Image.new("RGB", (640, 320)).save(tmp_path / os.fsdecode(b"<b>\xff.png"))
    client = serve(tmp_path / "no model", photos=tmp_path)
    (photo,) = screen(client, "label")["photos"]
    assert photo["name"] == "<b>\\xff.png"
    assert client.get(f"/labelling/photos/{photo['id']}").content.startswith(b"\xff\xd8")
    assert client.get("/labelling/photos/..%2Fsecret").status_code == 404
    assert decide(client, [photo], "cat").is_success
    assert Decisions(tmp_path).undo() == 1


def test_a_deep_photo_is_shown_in_the_range_that_it_fills(serve, tmp_path):
    Image.fromarray(np.tile(np.repeat(np.uint16([900, 1000]), 16), (32, 1))).save(tmp_path / "thermal.png")
    client = serve(tmp_path / "no model", photos=tmp_path)
    (photo,) = screen(client, "label")["photos"]
    shown = Image.open(io.BytesIO(client.get(f"/labelling/photos/{photo['id']}").content))
    assert np.ptp(np.asarray(shown)) > 240


def test_a_photo_on_which_the_model_fails_holds_up_no_other(serve, tmp_path, monkeypatch):
    def examine(tier, path, usual=LoadedTier.examine):
        if path.name == "ant0.png":
            raise RuntimeError
        return usual(tier, path)

    put(tmp_path, "ant", 3)
    client = serve(photos=tmp_path)
    monkeypatch.setattr(LoadedTier, "examine", examine)
    progress = screen(client, "label")["progress"]
    assert (progress["unreadable"], progress["sizes"]["label"]) == (1, 2)


def test_undoing_leaves_a_class_folder_that_the_user_made(tmp_path):
    put(tmp_path, "ant", 1)
    (tmp_path / "ant").mkdir()
    listing = list_photos(tmp_path)
    Decisions(tmp_path).decide(listing, list(listing.photos.values()), "ant")
    Decisions(tmp_path).undo()
    assert list_photos(tmp_path).classes() == {"ant"}


def test_a_photo_keeps_its_split(tmp_path):
    put(tmp_path / "train" / "cat", "cat", 1)
    put(tmp_path / "test" / "cat", "dog", 1)
    put(tmp_path, "elk", 1)
    listing = list_photos(tmp_path)
    Decisions(tmp_path).decide(listing, list(listing.photos.values()), "fox")
    assert files_in(tmp_path).keys() == {"train/fox/cat0.png", "test/fox/dog0.png", "train/fox/elk0.png"}


@given(
    st.lists(st.tuples(st.sets(st.integers(0, 3), min_size=1), st.sampled_from(["ant", "bee"])), max_size=5)
)
def test_no_file_is_lost_though_all_share_a_name_and_undoing_restores_them(tmp_path_factory, choices):
    root = tmp_path_factory.mktemp("photos")
    for seed, folder in enumerate([".", "unsorted", "ant", "bee"]):
        put(root / folder, "cat", 1, seed)
    before = files_in(root)
    for places, label in choices:
        listing = list_photos(root)
        photos = list(listing.photos.values())
        Decisions(root).decide(listing, [photos[place] for place in places], label)
        assert sorted(files_in(root).values()) == sorted(before.values())
        assert listing.photos == list_photos(root).photos
    for _ in choices:
        Decisions(root).undo()
    assert files_in(root) == before


def test_undoing_overwrites_no_newer_file(tmp_path):
    put(tmp_path, "ant", 1)
    listing = list_photos(tmp_path)
    Decisions(tmp_path).decide(listing, list(listing.photos.values()), "ant")
    put(tmp_path, "ant", 1, seed=6)
    newer, older = (files_in(tmp_path)[name] for name in ("ant0.png", "ant/ant0.png"))
    Decisions(tmp_path).undo()
    assert files_in(tmp_path) == {"ant0.png": newer, "ant0 (2).png": older}


def test_the_least_certain_of_every_class_come_before_the_rest():
    margins = np.arange(104, 0, -1, dtype=np.float32)
    logits = np.where(np.arange(104)[:, None] % 2 == np.arange(2), margins[:, None], 0)
    assert [(label, first, rows.tolist()) for label, first, rows in questions(logits)] == [
        (1, True, list(range(103, 4, -2))),
        (0, True, list(range(102, 3, -2))),
        (1, False, [3, 1]),
        (0, False, [2, 0]),
    ]


def test_a_photo_is_compared_with_the_other_photos_of_its_class():
    sketches = np.array([[2, 0], [3, 0], [0, 1], [0, 5]], np.float32)
    cosines = likeness_to_classes(sketches, np.array([0, 0, 0, 1]), np.zeros(2, np.float32))
    np.testing.assert_allclose(cosines, [[0.5**0.5, 0], [0.5**0.5, 0], [0, 1], [0.2**0.5, 1]], atol=1e-6)


def test_photos_of_a_kind_form_one_group():
    rng = np.random.default_rng(0)
    kinds = np.array([0, 1, 0, 2, 1, 0])
    shared = 10 * rng.normal(size=256)
    sketches = shared + rng.normal(size=(3, 256))[kinds] + 0.3 * rng.normal(size=(6, 256))
    assert [sorted(rows) for rows in group_by_likeness(sketches, shared)] == [[0, 2, 5], [1, 4]]
