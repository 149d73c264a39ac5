"""The services in `released/service-*.zip`: their settings and their photos.

Each has learnt two days of photos, as versions 1 and 2. A rollback has set the third day aside.
"""

import shutil
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import toy_encoders as toy
from compatibility import stored
from fleet.watched import WatchedFleet, key_of
from PIL import Image

SITES = ("hall", "porch", "shed")
CLASSES = ["ant", "bee", "cat", "dog", "elk"]
ENCODERS = ["large.onnx", "small.onnx"]
TWO_TIERS = {"hall": 0, "porch": 1, "shed": 1}

_FROZEN = {"model.encoders": ENCODERS, "data.image_size": 8, "fleet.roster": TWO_TIERS, "runtime.cores": 1}
SETTINGS = {
    "plain": _FROZEN,
    "secure": _FROZEN | {"privacy.secure_aggregation": True, "fleet.roster": dict.fromkeys(SITES, 0)},
    "epsilon": _FROZEN | {"privacy.epsilon": 8, "privacy.classes": CLASSES},
    "trained": {"model.width": 2, "fleet.roster": TWO_TIERS},
}
PUBLIC_PHOTOS = "public.npz"
"""What the server scores on under ε."""


def write_encoders():
    for name, size, features in zip(ENCODERS, (8, 4), (6, 10), strict=True):
        toy.save(toy.encoder(size, features), name)


def new_fleet(name):
    """In the working folder. Its gate lets every version through."""
    preset = "demo" if name == "trained" else "frozen"
    return closing(WatchedFleet(Path(), SETTINGS[name], preset, margin=100))


def switch_on(fleet, name):
    for site in SITES:
        fleet.switch_on(site)
    fleet.start(data=PUBLIC_PHOTOS if name == "epsilon" else None)


def drop_day(fleet, day, classes, per_class=6):
    """Each site gets photos that no other site and no other day has."""
    for index, site in enumerate(SITES):
        fleet.put(site, *toy.photos(classes, per_class, seed=100 * day + index, noise=60))


def photos_on_disk(fleet, site):
    """By key, each photo's pixels and class."""
    found = [(np.asarray(Image.open(file)), file.parent.name) for file in fleet.photos_of(site).glob("*/*")]
    return {key_of(image): (image, label) for image, label in found}


@contextmanager
def restored(name):
    """The stored fleet, with new keys and with nothing switched on."""
    stored.unpack(f"service-{name}")
    Path("fleet").rename("stored")
    with new_fleet(name) as fleet:
        shutil.copytree("stored", "fleet", dirs_exist_ok=True)
        stored.give_keys(Path("fleet"))
        Path("service/current").symlink_to("versions/2")  # a zip holds no links
        for site in SITES:
            fleet.images |= {key: image for key, (image, _) in photos_on_disk(fleet, site).items()}
        yield fleet
