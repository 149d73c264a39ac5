import numpy as np
import pytest
from data.samples import noise, write_images
from PIL import Image

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.data import load_dataset, make_scenario, suggest_settings
from drod.settings import load_settings


def suggest(source, overrides=None):
    return suggest_settings(str(source), overrides or {}, Display())


@pytest.fixture
def photos(tmp_path):
    np.savez(tmp_path / "photos.npz", x=noise(60, size=100), y=np.arange(60) % 6)
    return tmp_path / "photos.npz"


@pytest.fixture
def manifest(tmp_path):
    write_images(tmp_path, [f"{number}.png" for number in range(40)])
    clients = ["zoe"] * 20 + ["ann"] * 12 + ["bo.b"] * 8
    rows = [f"{n}.png,{n % 2},{client},{n // 2 % 3}\n" for n, client in enumerate(clients)]
    (tmp_path / "list.csv").write_text("path,label,client,task\n" + "".join(rows))
    return tmp_path / "list.csv"


def test_a_few_photos(photos):
    assert suggest(photos, {"model.pretrained": ""}) == {
        "continual.buffer": 24,
        "continual.buffer_cap": 10_000,
        "data.crop_padding": 8,
        "data.flip": True,
        "data.image_size": 64,
        "data.tasks": 3,
        "fleet.clients": [1, 1, 1],
        "model.stem": "imagenet",
        "model.width": 32,
        "train.batch": 16,
        "train.rounds": 40,
    }


@pytest.mark.filterwarnings("error")
def test_odd_metadata_is_sampled_in_silence(tmp_path):
    (tmp_path / "cat").mkdir()
    Image.fromarray(noise(1)[0]).save(tmp_path / "cat/a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x05\0abc")
    assert suggest(tmp_path)["data.image_size"] == 8


def test_digits_are_neither_flipped_nor_enlarged():
    chosen = suggest("digits")
    assert (chosen["data.flip"], chosen["data.image_size"], chosen["data.crop_padding"]) == (False, 8, 0)


def test_cifar100_gets_the_laptop_preset(cifar100):
    laptop = load_settings("laptop", {"continual.buffer_cap": 10_000})
    assert load_settings("paper", suggest(cifar100)) == laptop


def test_a_manifests_clients_and_tasks_are_used(manifest):
    chosen = suggest(manifest)
    assert chosen["fleet.roster"] == {"zoe": 0, "ann": 1, "bo.b": 2}
    assert (chosen["data.partition"], chosen["data.tasks"]) == ("natural", 3)
    assert "fleet.roster" not in suggest(manifest, {"data.partition": "iid"})


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"fleet.budgets": [1, 0.5]},
        {"fleet.budgets": [1, 0.5, 0.25, 0.1], "continual.buffer": [4, 3, 2, 1]},
        {"fleet.clients": [1, 0, 2]},
        {"fleet.roster.ann": 0},
        {"data.image_size": 4, "data.tasks": 1},
        {"data.crop_padding": 2, "data.partition": "dirichlet", "train.batch": 3},
    ],
)
def test_the_choices_go_with_the_users_own(photos, manifest, overrides):
    for source in (photos, manifest):
        chosen = suggest(source, overrides)
        assert chosen.keys().isdisjoint(overrides)
        settings = load_settings("paper", chosen | overrides | {"data.source": source})
        stream = make_scenario(load_dataset(settings.data, Display()), settings)
        assert len(stream.tasks) == (3 if source is manifest else settings.data.tasks)


def test_a_mistyped_override_is_named(photos):
    with pytest.raises(DrodError, match=r"Did you mean train\.rounds"):
        suggest(photos, {"train.round": 3})
