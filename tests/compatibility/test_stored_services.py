"""The folders of services from `9c9e643` open, and each service goes on learning from them."""

import numpy as np
import pytest
import toy_encoders as toy
from compatibility import services, stored
from compatibility.services import CLASSES, SITES
from fleet.service.conftest import no_export  # noqa: F401
from PIL import Image
from safetensors.numpy import load_file

import drod
import drod.fleet

pytestmark = pytest.mark.usefixtures("no_report", "no_export")

THIRD_DAY = [7, 8, 9]
"""The numbers of the batches that the rollback set aside."""


@pytest.fixture(params=services.SETTINGS)
def name(request):
    return request.param


@pytest.fixture
def fleet(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with services.restored(name) as restored:
        yield restored


def assert_each_photo_is_learnt_once(fleet):
    for site in SITES:
        on_disk = [(key, label) for key, (_, label) in services.photos_on_disk(fleet, site).items()]
        assert sorted((key, label) for key, label, _ in fleet.learnt(site)) == sorted(on_disk)


def test_the_status_and_the_models_open(fleet):
    status = drod.fleet.status("fleet")
    assert (status.version, status.kept) == (2, [1, 2])
    assert {device.name: device.version for device in status.devices} == dict.fromkeys(SITES, 2)
    assert [batch.state for batch in status.batches.values()] == ["learnt"] * 6 + ["set aside"] * 3

    Image.fromarray(toy.photos(["ant"], 1)[0][0]).save("ant.png")
    for device in status.devices:
        [ours] = drod.predict(fleet.folders[device.name], "ant.png")
        [servers] = drod.predict(fleet.version(), "ant.png", tier=device.tier)
        assert ours.label == servers.label
        assert ours.probability == pytest.approx(servers.probability, abs=1e-3)


def test_the_service_goes_on_and_learns_each_photo_once(fleet, name):
    services.switch_on(fleet, name)
    assert fleet.settle().version == 2  # the stored photos are not new, though their files are

    drod.fleet.retry(fleet.out, *THIRD_DAY)
    services.drop_day(fleet, 4, ["ant", "elk"], per_class=20)
    status = fleet.settle()
    assert status.version > 3
    assert {device.version for device in status.devices} == {status.version}
    assert {batch.state for batch in status.batches.values()} == {"learnt"}
    assert sorted(drod.read_results(fleet.version()).classes) == CLASSES
    assert_each_photo_is_learnt_once(fleet)
    if name in ("plain", "secure"):
        fleet.assert_totals_are_one_runs()


@pytest.mark.parametrize("name", ["epsilon"])
def test_a_retry_adds_the_stored_noisy_sums_and_draws_no_new_noise(fleet, name):
    services.switch_on(fleet, name)
    drod.fleet.retry(fleet.out, *THIRD_DAY)
    assert {batch.state for batch in fleet.settle().batches.values()} == {"learnt"}
    noisy = load_file(fleet.version() / stored.CHECKPOINT)["noisy"]
    np.testing.assert_array_equal(noisy, load_file("third-day.safetensors")["noisy"])


@pytest.mark.parametrize("name", ["plain"])
def test_a_stored_batch_can_be_removed(fleet, name):
    services.switch_on(fleet, name)
    drod.fleet.remove(fleet.out, 1)
    assert fleet.settle().version == 4
    assert len(fleet.learnt("hall")) == 12
    fleet.assert_totals_are_one_runs()


@pytest.mark.parametrize("name", ["plain", "secure", "trained"])
def test_stored_photos_and_classes_can_be_corrected_and_the_stored_client_restored(fleet, name):
    copy = fleet.back_up("hall")
    services.switch_on(fleet, name)
    fleet.settle()
    assert not any(reply.arrays for _, _, reply in fleet.traffic)  # nothing is sent again
    moved, forgotten = fleet.trained_files("hall")[:2]
    fleet.move(moved, "cat")
    drod.forget(fleet.folders["hall"], forgotten)
    drod.classes(fleet.out, rename={"bee": "wasp"})
    services.drop_day(fleet, 4, ["ant", "cat"], per_class=12)
    fleet.settle()
    fleet.restore(copy, "hall")
    status = fleet.settle()
    assert (status.classes, status.warnings) == (["ant", "cat", "wasp"], [])
    assert len(fleet.learnt("hall")) == 24 + 24 - 1
    if name != "trained":
        fleet.assert_totals_are_one_runs()
