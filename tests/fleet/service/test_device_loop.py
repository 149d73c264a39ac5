"""From unlabelled photos to the device's own answers: the page, the fleet, and the published model."""

import json
import os
import shutil
import socket
import stat
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import toy_encoders as toy
import uvicorn
from recorder import Recorder

import drod
from drod.frozen.encoders import is_at_hand
from drod.serving.start import open_app

PRODUCE = ("Avocado", "Banana", "Kiwi", "Lemon", "Pineapple")


def test_a_client_publishes_each_version_apart_from_its_key(frozen, tmp_path):
    mask = os.umask(0o077)
    try:
        frozen.switch_on("shed", publish=(public := tmp_path / "public" / "drod"))
        predictors = [drod.Predictor(folder) for folder in (public, frozen.folders["shed"])]
        frozen.drop("shed", ["elk"], 30)
        frozen.settle()
    finally:
        os.umask(mask)
    modes = {
        path.name: stat.S_IMODE(path.stat().st_mode) for path in (public.parent, public, *public.iterdir())
    }
    assert modes == {"public": 0o755, "drod": 0o755, "model.onnx": 0o644, "model.onnx.json": 0o644}
    assert json.loads((public / "model.onnx.json").read_bytes())["version"] == 2
    elk = toy.photos(["elk"], 1, seed=99, noise=30)[0][0]
    assert [(predictor(elk).label, predictor.version) for predictor in predictors] == [("elk", 2)] * 2


@contextmanager
def served(model, photos):
    with (
        open_app(model, 0, None, photos, 0, Recorder()) as app,
        socket.create_server(("127.0.0.1", 0)) as port,
    ):
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
        (thread := threading.Thread(target=server.run, args=([port],))).start()
        try:
            yield f"http://127.0.0.1:{port.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        playwright.expect.set_options(timeout=120_000)
        yield browser.new_page()
        browser.close()


@pytest.fixture
def grocery(monkeypatch):
    if not (folder := os.environ.get("DROD_TEST_GROCERY")):
        pytest.skip("DROD_TEST_GROCERY does not name the training photos of the Grocery Store Dataset")
    monkeypatch.delenv("DROD_CACHE")
    if not is_at_hand(encoder := drod.load_settings("frozen").model.encoders[-1]):
        pytest.skip("The smallest default encoder is not in the cache. drod run frozen puts it there.")
    return encoder, {name: sorted(Path(folder).rglob(f"{name}_*.jpg")) for name in PRODUCE}


@pytest.mark.slow
def test_labelling_by_keyboard_teaches_the_device(grocery, page, make_fleet):
    from playwright.sync_api import expect

    def press(*keys):
        for key in keys:
            expect(page.locator("body")).to_have_attribute("aria-busy", "false")
            page.keyboard.press(key)

    def name_class(name):
        press("c")
        page.keyboard.type(name)
        press("Enter")
        expect(page.get_by_role("status")).to_contain_text(f"to {name}.")

    encoder, files = grocery
    settings = {"model.encoders": [encoder], "data.image_size": 128, "fleet.roster": {"till": 0}}
    fleet = make_fleet("frozen", settings)
    photos = fleet.photos_of("till")
    misplaced = files["Banana"][-1]
    for name in PRODUCE:  # a screenful of each, and a banana among the lemons
        for place, file in enumerate(files[name][:24]):
            shutil.copy(
                misplaced if (name, place) == ("Lemon", 5) else file, photos / f"{name}{place:02}.jpg"
            )
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))

    with served(fleet.folders["till"], photos) as address:

        def answer(file):
            return httpx.post(f"{address}/predict", content=file.read_bytes(), timeout=60)

        assert answer(misplaced).status_code == 503
        page.goto(address)
        expect(page.locator("#progress")).to_have_text("No model yet.")
        for name in PRODUCE:
            press("a")
            name_class(name)
        assert fleet.settle().version == 1
        unseen = [(name, file) for name in PRODUCE for file in files[name][24:28]]
        assert sum(answer(file).json()["label"] == name for name, file in unseen) >= 0.8 * len(unseen) > 10

        expect(page.locator("#progress")).to_have_text("Version 1.")
        press("3")
        page.get_by_label("Group").select_option(label="In Lemon, looks like Banana (1)")
        press("Space", "Enter")
        expect(page.get_by_role("status")).to_have_text("Moved 1 photo to Banana.")
        press("u")
        expect(page.get_by_role("status")).to_have_text("Took 1 photo back from Banana.")
        assert (photos / "Lemon" / "Lemon05.jpg").read_bytes() == misplaced.read_bytes()
        page.get_by_label("Group").select_option(label="In Lemon, looks like Banana (1)")
        press("Space")
        name_class("Banana")
        assert fleet.settle().version == 2
        assert (answer(misplaced).json()["label"], httpx.get(f"{address}/healthz").json()["version"]) == (
            "Banana",
            2,
        )
    assert (errors, [url for url in requests if not url.startswith(address)]) == ([], [])
